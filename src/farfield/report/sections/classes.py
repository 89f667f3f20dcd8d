"""A classifier's part of its page, for a person who must trust it and need not know machine learning."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter

from farfield.data.dataset import ONLY_DOMAIN
from farfield.display.figures import legend, panel
from farfield.display.html import render
from farfield.metrics.intervals import wilson_interval
from farfield.metrics.metric import percent
from farfield.tasks.classification.counts import Counts
from farfield.tasks.steps import Review, Thresholds

BLUE, ORANGE, GREY = "#2a6fb0", "#d9661f", "#7a8594"
MOST_NAMED_CLASSES = 24
CLOSE = 0.05  # confidence and accuracy that differ by less are said to agree


def sections(
    counts: Counts,
    review: Review | None,
    thresholds: Thresholds | None,
    thumbnails: Mapping[str, bytes],
    *,
    graded: bool,
) -> list[str]:
    many_classes = len(counts.names) > MOST_NAMED_CLASSES
    mistakes = [place for place in counts.surest_mistakes(len(counts.true)) if counts.samples[place].name in thumbnails]
    html = render(
        "report/sections/classes.html",
        counts=counts,
        classes=counts.by_class(),
        means=_means(counts),
        flagged=_flagged(thresholds) if thresholds and not thresholds.decides else None,
        graded=graded,
        matrix_plot=panel("", partial(_draw_matrix, counts), (4.6, 4.6)).png if many_classes else None,
        mix_ups=counts.mix_ups(6),
        reliability=_reliability(counts),
        reliability_plot=panel("", partial(_draw_reliability, counts)).png,
        review=_review(counts, review),
        review_plot=panel("", partial(_draw_review, counts, review)).png,
        mistakes=[(counts.samples[at], counts.names[counts.said[at]], counts.confidence[at]) for at in mistakes],
        thumbnails=thumbnails,
        unnamed_site=ONLY_DOMAIN,
    )
    return [html]


def _means(counts: Counts) -> str:
    """Say how the table's sensitivities come to a score, since their plain mean can lie far from the accuracy."""
    balanced = float(np.mean([each.sensitivity[0] for each in counts.by_class() if each.count]))
    return (
        f"With the pictures of all sites pooled, these sensitivities average {percent(balanced)}, which is the "
        f"balanced accuracy. In the accuracy, {percent(counts.correct.mean())}, a common class counts more."
    )


def _flagged(thresholds: Thresholds) -> str:
    ((name, threshold),) = thresholds.values.items()
    return (
        "From here on, and in the accuracy, the answer is the likelier class, as in the column 'label'. The "
        f"sensitivity further up is that of the column 'flagged', which finds {name} from a probability of "
        f"{threshold:.3g} on. That is why the two differ."
    )


def _reliability(counts: Counts) -> str:
    sure, (right, low, high) = counts.confidence.mean(), counts.share(counts.correct)
    said = f"On average the model is {percent(sure)} sure, and it is right on {percent(right)} of all pictures"
    if abs(sure - right) < CLOSE:
        return f"{said}: the two agree."
    if low <= sure <= high:
        return f"{said}. With so few pictures, that gap may be chance."
    return f"{said}: it is {'too sure of itself' if sure > right else 'right more often than it claims'}."


def _review(counts: Counts, review: Review | None) -> str:
    if review is None:
        return "This model has no threshold for review, so it marks no picture. The curve shows what one would gain."
    threshold, goal = review.below, f"{100 * review.accuracy:g}%"
    if threshold > 1:
        return f"Every picture is marked for review: no level of confidence gave a dependable {goal} of right answers."
    kept = counts.confidence >= threshold
    rule = f"A picture is marked for review when the model is less than {100 * threshold:.3g}% sure."
    if not kept.any():
        return f"{rule} Here that marks every picture."
    right, low, high = map(percent, counts.share(counts.correct, kept))
    aim = f"; the aim is {goal}" if review.accuracy else ""
    rest = f"Of the other {kept.sum():,}, it gets {right} right ({low} to {high}){aim}."
    return f"{rule} Here that marks {percent(1 - kept.mean())} of them. {rest}"


def _in_percent(axes: Axes, across: str, up: str, lowest: float = 0) -> None:
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(lowest - 0.02 * (1 - lowest), 1.02 - 0.02 * lowest))
    axes.locator_params(steps=[1, 2, 5, 10], nbins=6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(color="0.93")
    legend(axes, columns=3, above=True)


def _draw_reliability(counts: Counts, axes: Axes) -> None:
    sure, right, low, high = counts.reliability().T
    axes.plot(sure, right, "o", color=BLUE, zorder=3, label="this model")
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="as often right as it claims")
    axes.vlines(sure, low, high, color=BLUE, alpha=0.4, linewidth=2.5)
    _in_percent(axes, "how sure the model is", "right answers")


def _draw_review(counts: Counts, review: Review | None, axes: Axes) -> None:
    sent, right = counts.review_curve()
    axes.plot(sent, right, color=BLUE, marker="o" if len(sent) < 3 else "", label="this model")
    axes.fill_between(sent, *wilson_interval(right, (1 - sent) * len(counts.true)), color=BLUE, alpha=0.15, linewidth=0)
    if review:
        axes.axhline(review.accuracy, linestyle="--", color=GREY, linewidth=1, label="the aim")
        kept = counts.confidence >= review.below
        axes.axvline(1 - kept.mean(), color=ORANGE, linewidth=1.5, label="its threshold")
        if kept.any():
            axes.plot(1 - kept.mean(), counts.correct[kept].mean(), "o", color=ORANGE)
    lowest = np.floor(10 * min(right.min(), review.accuracy if review else 1, 0.9)) / 10
    _in_percent(axes, "pictures sent to review", "right answers among the rest", lowest)


def _draw_matrix(counts: Counts, axes: Axes) -> None:
    shares = counts.confusion / counts.confusion.sum(1, keepdims=True).clip(1)
    signed = np.where(np.eye(len(shares)), 1, -1) * np.sqrt(shares)
    colours = LinearSegmentedColormap.from_list("", [ORANGE, "white", BLUE], N=255)
    axes.imshow(signed, cmap=colours, vmin=-1, vmax=1, interpolation="nearest")
    axes.set(xlabel="the model's answer", ylabel=f"true class ({len(shares)})", xticks=[], yticks=[])
