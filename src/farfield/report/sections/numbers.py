"""The part of a page that shows how predicted numbers agree with the true ones."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from farfield.display.figures import Figure, colour, legend, panel
from farfield.display.tables import Table
from farfield.metrics.intervals import mean_margin
from farfield.metrics.metric import METRICS, percent
from farfield.metrics.regression import figure
from farfield.tasks.outcomes import Outcome, by_domain
from farfield.tasks.steps import Margin

LIMIT = 1.96  # deviations of the differences
Pairs = Mapping[str, np.ndarray]  # by site, the (2, N) predicted and true values


def sections(outcomes: Sequence[Outcome], margin: Margin | None) -> list[Table | Figure]:
    sites = by_domain(outcomes)
    pairs = {site: np.hstack([[each.result, each.reference] for each in part]) for site, part in sites.items()}
    rows = []
    for site, (said, true) in pairs.items():
        errors = said - true
        bias, doubt = errors.mean(), mean_margin(errors, np.array([each.patient for each in sites[site]]))
        ends = f" ({figure(bias - doubt)} to {figure(bias + doubt)})" if np.isfinite(doubt) else ""
        held = percent((abs(errors) <= margin.width).mean()) if margin else "–"
        rows.append([site, figure(bias) + ends, METRICS["r2"].text(METRICS["r2"].score(said, true)), held])
    note = (
        "The bias is the mean of predicted less true values, with its 95% interval. "
        "Adapting the model to a few of a site's true values corrects it."
    )
    header = ["Site", "Bias", "R²", "True values within the interval"]
    caption = (
        "A dot is one sample. In the Bland-Altman plot the solid line is the bias, and the dashed ones are the limits "
        "of agreement, between which about 95% of the differences lie."
    )
    plots = [
        panel("Bland-Altman", partial(_draw_differences, pairs)),
        panel("Each value", partial(_draw_values, pairs)),
    ]
    return [
        Table("bias", "Is it too high or too low at a site?", header, rows, [note]),
        Figure("How do predicted and true values agree?", caption, plots),
    ]


def _draw_differences(pairs: Pairs, axes: Axes) -> None:
    errors = np.concatenate([said - true for said, true in pairs.values()])
    for deviations, style in ((0, "-"), (-LIMIT, "--"), (LIMIT, "--")):
        axes.axhline(errors.mean() + deviations * errors.std(), linestyle=style, color="0.3", linewidth=1)
    points = {site: np.stack([(said + true) / 2, said - true]) for site, (said, true) in pairs.items()}
    _dots(axes, points, "mean of predicted and true", "predicted less true")


def _draw_values(pairs: Pairs, axes: Axes) -> None:
    ends = np.quantile(np.hstack(list(pairs.values())), [0, 1])
    axes.plot(ends, ends, color="0.3", linewidth=1)
    _dots(axes, {site: each[::-1] for site, each in pairs.items()}, "true", "predicted")


def _dots(axes: Axes, points: Pairs, across: str, up: str) -> None:
    for number, (site, each) in enumerate(points.items()):
        axes.plot(*each, "o", markersize=3, alpha=0.6, color=colour(number), label=site)
    axes.set(xlabel=across, ylabel=up)
    legend(axes, columns=4, above=True)
