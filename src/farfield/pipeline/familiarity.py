"""Telling when the style of an input, or of a whole site, lies far from the sources'."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import optimize, special

from farfield.storage.records import Stored
from farfield.tasks.outcomes import Outcome, by_domain

FAMILIAR_SHARE = 0.99
LEAST_SHIFT = 0.15  # in the sources' deviations; enough samples would make any smaller one significant
LEAST_FOR_SPREAD = 3
LEAST_PATIENTS = 20  # a threshold that rests on n of them flags one familiar patient in n + 1


class SourceStyle(Stored):
    """One source's styles, in the deviations of all sources."""

    centre: list[float]
    samples: int
    variance: float  # around the centre, as a mean over the style's numbers
    freedom: float  # those numbers move together, and count as so many independent ones

    @classmethod
    def of(cls, styles: np.ndarray, others: np.ndarray) -> Self:
        """The spread of the `others` stands in where there are too few `styles` to have one."""
        spread = styles if len(styles) >= LEAST_FOR_SPREAD else others
        centred = spread - spread.mean(0)
        powers = np.linalg.svd(centred, compute_uv=False) ** 2 / max(1, len(spread) - 1) + 1e-12
        return cls(
            centre=styles.mean(0).round(4).tolist(),
            samples=len(styles),
            variance=float(powers.sum() / styles.shape[1]),
            freedom=float(powers.sum() ** 2 / (powers**2).sum()),  # Satterthwaite's approximation
        )

    def reach(self, count: int) -> float:
        """The distance from the centre that the mean of `count` new samples keeps in 99 of 100 cases."""
        quantile = special.fdtri(self.freedom, self.freedom * max(2, self.samples - 1), FAMILIAR_SHARE)
        return float(np.sqrt(self.variance * (1 / count + 1 / self.samples) * quantile))


class Familiarity(Stored):
    """The spread of early amplitudes over the sources, and the distance that 99% of their validation data keeps."""

    mean: list[float]
    deviation: list[float]
    threshold: float | None  # None if too few patients were there to set one
    sources: list[SourceStyle] = []  # the first release did not store them

    @classmethod
    def fit(cls, train: Sequence[Outcome], val: Sequence[Outcome]) -> Self:
        """Where the validation patients are too few to set the threshold, the training patients join them."""
        both, styles = [*train, *val], _styles(train)
        fitted = cls.of(styles, _styles(val), [_styles(each) for each in by_domain(both).values()])
        if len({each.patient for each in val}) < LEAST_PATIENTS:
            patients, distances = np.array([each.patient for each in train]), [fitted.distances(_styles(val))]
            for own in (patients == patient for patient in np.unique(patients)):
                if not own.all():  # each is measured against the others, as a new patient would be
                    distances.append(cls._around(styles[~own]).distances(styles[own]))
            fitted.threshold = _threshold(np.concatenate(distances), len({each.patient for each in both}))
        return fitted

    @classmethod
    def of(cls, train: np.ndarray, val: np.ndarray, sources: Sequence[np.ndarray]) -> Self:
        """Each array is (N, k) styles."""
        fitted = cls._around(train)
        fitted.threshold = _threshold(fitted.distances(val), len(val))
        together = fitted._standardized(np.concatenate(sources))
        fitted.sources = [SourceStyle.of(fitted._standardized(each), together) for each in sources]
        return fitted

    @classmethod
    def _around(cls, styles: np.ndarray) -> Self:
        spread = styles.std(0, dtype=np.float64)
        # The floor keeps a channel that never fired in training from deciding alone.
        deviation = spread + 0.1 * spread.mean() + 1e-6
        mean = styles.mean(0, dtype=np.float64)
        return cls(mean=mean.round(7).tolist(), deviation=deviation.round(7).tolist(), threshold=None)

    def _standardized(self, styles: np.ndarray) -> np.ndarray:
        return (styles - self.mean) / self.deviation

    def distances(self, styles: np.ndarray) -> np.ndarray:
        return np.sqrt(np.mean(self._standardized(styles) ** 2, axis=-1))

    def distance(self, style: np.ndarray) -> float:
        return float(self.distances(style))

    def is_unfamiliar(self, style: np.ndarray) -> bool | None:
        """None where that is not known."""
        return None if self.threshold is None else self.distance(style) > self.threshold

    def site_shift(self, styles: np.ndarray, fitted_on: int) -> float:
        """How far the mean of (N, k) styles lies from every mixture of the sources. Chance stays below 1.

        A model without `sources` has only their joint mean, of about `fitted_on` samples.
        """
        site = self._standardized(styles)
        freedom = SourceStyle.of(site, site).freedom if len(site) >= LEAST_FOR_SPREAD else 1
        joint = SourceStyle(centre=[0] * len(self.mean), samples=fitted_on, variance=1, freedom=freedom)
        sources = self.sources or [joint]
        offsets = (np.array([each.centre for each in sources]) - site.mean(0)).T
        # Scaled to a sum of one, these weights give the point of the centres' convex hull that is nearest to the site.
        weights = optimize.nnls(np.vstack([offsets, np.ones(len(sources))]), np.r_[np.zeros(len(offsets)), 1])[0]
        distance = np.sqrt(np.mean((offsets @ weights / weights.sum()) ** 2))
        # A source of a few samples is known so poorly that it would excuse any site, unless it counts only where near.
        reach = np.sqrt(weights @ np.square([each.reach(len(site)) for each in sources]) / weights.sum())
        return float(distance / max(LEAST_SHIFT, reach))


def _threshold(distances: np.ndarray, patients: int) -> float | None:
    if patients < LEAST_PATIENTS:
        return None
    return 1.001 * float(np.quantile(distances, FAMILIAR_SHARE, method="higher"))  # above rounding


def _styles(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.stack([outcome.style for outcome in outcomes])
