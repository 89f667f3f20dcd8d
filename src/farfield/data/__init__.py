"""Layouts to a table of samples; decoding; the cache; splits; batches and their augmentation."""
