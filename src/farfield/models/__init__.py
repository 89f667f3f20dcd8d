"""Backbones and the U-Net behind one contract: named stages, features, head."""
