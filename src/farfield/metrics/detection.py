"""Scores of finding one thing at one threshold. A result says if it was found, and a reference if it is there."""

import numpy as np

from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import Estimate, Metric, weighted_mean

SHARES = ("sensitivity", "specificity", "ppv", "npv")


class Sensitivity(Metric):
    """The share of right answers among some of the samples, of which there may be none."""

    name, title, in_percent = "sensitivity", "sensitivity", True

    def among(self, results: np.ndarray, references: np.ndarray) -> np.ndarray:
        return references

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(self.weighted(results, references, np.ones((1, len(results))))[0])

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weighted_mean(results == references, weights * self.among(results, references))

    def guessing(self, references: np.ndarray) -> float:
        """Always giving one answer reaches it, so this score says nothing without its counterpart."""
        return 1

    def estimate(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> Estimate:
        rows = self.among(results, references)
        value, low, high = score_interval((results == references)[rows], None, patients[rows])
        counts = {"n": int(rows.sum()), "patients": len(set(patients[rows].tolist()))}
        return Estimate(metric=self.name, value=value, low=low, high=high, guessing=self.guessing(references), **counts)


class Specificity(Sensitivity):
    name, title = "specificity", "specificity"

    def among(self, results: np.ndarray, references: np.ndarray) -> np.ndarray:
        return ~references


class PositivePredictiveValue(Sensitivity):
    name, title = "ppv", "positive predictive value"

    def among(self, results: np.ndarray, references: np.ndarray) -> np.ndarray:
        return results

    def guessing(self, references: np.ndarray) -> float:
        return float(references.mean()) if len(references) else np.nan


class NegativePredictiveValue(PositivePredictiveValue):
    name, title = "npv", "negative predictive value"

    def among(self, results: np.ndarray, references: np.ndarray) -> np.ndarray:
        return ~results

    def guessing(self, references: np.ndarray) -> float:
        return super().guessing(~references)
