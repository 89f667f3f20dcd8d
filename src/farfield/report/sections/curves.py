"""The part of a page that shows how well each label is found."""

from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_curve

from farfield.display.figures import Figure, colour, legend, panel
from farfield.display.tables import Table
from farfield.geometry.base import chunks
from farfield.tasks.thresholds import Detection

LINES, MOST_CURVES = 6, 18  # of one plot, and of a page


def _row(detection: Detection, graded: bool) -> list[str]:
    return [
        detection.name,
        f"{detection.true.sum():,} of {len(detection.true):,}",
        detection.area().brief if detection.is_defined and graded else "–",
        "its own" if detection.threshold is None else f"{detection.threshold:.3g}",
        *(detection.share(name).brief for name in ("sensitivity", "specificity")),
    ]


def sections(detections: Sequence[Detection], *, graded: bool) -> list[Table | Figure]:
    """Unless the answers are `graded` by probabilities, there are no curves."""
    note = (
        "A label counts as found when its probability reaches its threshold. Sensitivity is the share of the samples "
        "with the label in which it is found. Specificity is the share of the samples without the label in which it is "
        "rightly not found. Samples for which the label is unknown are left out. The ranges are 95% intervals."
    )
    header = ["Label", "Samples with it", "AUC", "Threshold", "Sensitivity", "Specificity"]
    table = Table(
        "labels", "How well is each label found?", header, [_row(each, graded) for each in detections], [note]
    )
    plots: dict[str, Callable[[Sequence[Detection], Axes], None]] = {
        "ROC": _draw_roc,
        "Precision and recall": _draw_recall,
    }
    curves = [each for each in detections if each.is_defined and graded]
    notes = [f"Only the {MOST_CURVES} commonest labels are drawn."] if len(curves) > MOST_CURVES else []
    groups = chunks(sorted(curves, key=lambda each: -each.true.sum())[:MOST_CURVES], LINES)
    panels = [panel(title, partial(draw, group)) for group in groups for title, draw in plots.items()]
    caption = "A curve runs through all thresholds, and its dot is the model's. Precision falls where a label is rare."
    return [table, Figure("What would another threshold give?", caption, panels, notes=notes)] if panels else [table]


def _draw_roc(curves: Sequence[Detection], axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], "--", color="0.7", linewidth=1)
    for number, each in enumerate(curves):
        axes.plot(*roc_curve(each.true, each.probabilities)[:2], color=colour(number), label=each.name)
        axes.plot(1 - each.share("specificity").value, each.share("sensitivity").value, "o", color=colour(number))
    _finish(axes, "1 − specificity", "sensitivity")


def _draw_recall(curves: Sequence[Detection], axes: Axes) -> None:
    for number, each in enumerate(curves):
        precision, recall, _ = precision_recall_curve(each.true, each.probabilities)
        axes.plot(recall, precision, drawstyle="steps-post", color=colour(number), label=each.name)
        axes.plot(each.share("sensitivity").value, each.share("ppv").value, "o", color=colour(number))
    _finish(axes, "sensitivity (recall)", "precision")


def _finish(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid(color="0.93")
    legend(axes, columns=3, above=True)
