"""Modules that work in anyone's model."""

from farfield.nn.feature_norm import Bottleneck, FeatureNormLoss
from farfield.nn.tafcal import TAFCal

__all__ = ["Bottleneck", "FeatureNormLoss", "TAFCal"]
