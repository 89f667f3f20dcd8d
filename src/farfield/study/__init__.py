"""Settings to a list of runs; running them here or on Ray; collecting results."""
