"""Scores from predictions and references, as NumPy arrays."""

from farfield.metrics.classification import classification_scores
from farfield.metrics.segmentation import dice, wmh_scores

__all__ = ["classification_scores", "dice", "wmh_scores"]
