"""Errors, settings, atomic files and random streams."""
