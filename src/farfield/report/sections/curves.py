"""The part of a page that shows how well each label is found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_curve

from farfield.display.figures import Figure, colour, legend, panel
from farfield.display.tables import Table
from farfield.geometry.base import chunks
from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS, percent
from farfield.metrics.multilabel import known_parts

LINES = 6  # of one plot


@dataclass(frozen=True)
class Curve:
    name: str
    threshold: float
    said: np.ndarray
    true: np.ndarray
    patients: np.ndarray

    def share(self, among: np.ndarray) -> tuple[float, float, float]:
        """Of right answers at the threshold."""
        return score_interval(((self.said >= self.threshold) == self.true)[among], None, self.patients[among])

    @property
    def is_defined(self) -> bool:
        return bool(self.true.any() and not self.true.all())

    def row(self) -> list[str]:
        auc = (
            METRICS["auc"].estimate(self.said[:, None], self.true[:, None], self.patients) if self.is_defined else None
        )
        shares = [self.share(among) if among.any() else None for among in (self.true, ~self.true)]
        return [
            self.name,
            f"{self.true.sum():,} of {len(self.true):,}",
            f"{auc.value:.2f} ({auc.low:.2f} to {auc.high:.2f})" if auc else "–",
            f"{self.threshold:.3g}",
            *("{} ({} to {})".format(*map(percent, each)) if each else "–" for each in shares),
        ]


def sections(
    thresholds: Mapping[str, float], results: np.ndarray, references: np.ndarray, patients: np.ndarray
) -> list[Table | Figure]:
    """The arrays have a column for each of the `thresholds`."""
    parts = zip(thresholds.items(), known_parts(results, references), strict=True)
    curves = [Curve(name, threshold, said, true, patients[rows]) for (name, threshold), (rows, said, true) in parts]
    note = (
        "A label counts as found from its threshold of probability on. Sensitivity is the share that is found of the "
        "samples with it, and specificity the share that is passed over of those without it. Samples for which it is "
        "unknown are left out. The ranges are 95% intervals."
    )
    header = ["Label", "Samples with it", "AUC", "Threshold", "Sensitivity", "Specificity"]
    table = Table("labels", "How well is each label found?", header, [each.row() for each in curves], [note])
    plots: dict[str, Callable[[Sequence[Curve], Axes], None]] = {"ROC": _draw_roc, "Precision and recall": _draw_recall}
    groups = chunks((each for each in curves if each.is_defined), LINES)
    panels = [panel(title, partial(draw, group)) for group in groups for title, draw in plots.items()]
    caption = "A curve runs through all thresholds, and its dot is the model's. Precision falls where a label is rare."
    return [table, Figure("What would another threshold give?", caption, panels)] if panels else [table]


def _draw_roc(curves: Sequence[Curve], axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], "--", color="0.7", linewidth=1)
    for number, each in enumerate(curves):
        axes.plot(*roc_curve(each.true, each.said)[:2], color=colour(number), label=each.name)
        axes.plot(1 - each.share(~each.true)[0], each.share(each.true)[0], "o", color=colour(number))
    _finish(axes, "1 − specificity", "sensitivity")


def _draw_recall(curves: Sequence[Curve], axes: Axes) -> None:
    for number, each in enumerate(curves):
        precision, recall, _ = precision_recall_curve(each.true, each.said)
        axes.plot(recall, precision, drawstyle="steps-post", color=colour(number), label=each.name)
        axes.plot(each.share(each.true)[0], each.share(each.said >= each.threshold)[0], "o", color=colour(number))
    _finish(axes, "sensitivity (recall)", "precision")


def _finish(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid(color="0.93")
    legend(axes, columns=3, above=True)
