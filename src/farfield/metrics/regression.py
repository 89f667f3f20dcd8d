"""Scores of predicted numbers."""

import math

import numpy as np

from farfield.metrics.metric import Metric, weighted_mean


def figure(value: float) -> str:
    """Three significant digits or more, and no exponent for a large number."""
    return "–" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


class MeanAbsoluteError(Metric):
    name, title, sign, perfect = "mae", "mean absolute error", -1, 0
    meaning = "The mean absolute error is how far a prediction lies from the true value, on average. Lower is better."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(np.abs(results - references).mean())

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weighted_mean(np.abs(results - references).reshape(len(results), -1).mean(1), weights)

    def guessing(self, references: np.ndarray) -> float:
        return self.score(np.median(references, keepdims=True), references)

    def text(self, value: float) -> str:
        return figure(value)


class RSquared(Metric):
    name, title = "r2", "R²"
    meaning = "R² is the share of the values' variance that the predictions explain."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(1 - np.square(results - references).mean() / references.var()) if np.ptp(references) else math.nan

    def guessing(self, references: np.ndarray) -> float:
        return 0
