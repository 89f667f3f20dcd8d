"""A segmenter's part of its page, for the clinician who must trust it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from farfield.core.errors import abridge
from farfield.core.random import stream
from farfield.data.dataset import ONLY_DOMAIN
from farfield.data.preprocessing import Counting
from farfield.display.figures import Figure, Panel, colour, legend, panel
from farfield.display.tables import Table
from farfield.metrics.metric import METRICS, Estimate
from farfield.metrics.objects import OBJECT_METRICS, as_columns
from farfield.report.mask_words import DETAILS, MEANINGS
from farfield.tasks.outcomes import Outcome, by_domain
from farfield.tasks.segmentation.scoring import dice_of

MISCOUNTED = 0.25  # the mean error of a count, as a share of the true one
MOST_PLOTTED = 6
FROM_BOXES = "The model learned from boxes, each taken as the ellipse that fills it. Outlines and areas are estimates."


def sections(
    classes: Sequence[str], cases: Sequence[Outcome], overlays: Sequence[bytes], counting: Counting | None = None
) -> list[Table | Figure]:
    """`classes` are those of the foreground. Objects lead the page if the model counts and the labels hold them."""
    sites, objects = by_domain(cases), all(f"matched_objects/{classes[0]}" in each.details for each in cases)
    plot = panel("", partial(_draw_cases, sites), (6, 1 + 0.5 * len(sites)))
    caption = "A dot is one case, and the bar is its site's mean."
    figures = [Figure("Each case, by site", caption, [plot], wide=True)]
    if overlays:
        caption = "The worst, the middle and the best case. They are part of this file: share it as you would the data."
        figures.append(Figure("What the masks look like", caption, [Panel("", each) for each in overlays]))
    tables: list[Table | Figure] = [_classes(sites, classes)]
    if all(f"objects/{name}" in each.details for each in cases for name in classes):  # stored cases may lack them
        tables += [_measurements(sites, classes, objects), _agreement(sites, classes, objects)]
    if counting and counting.boxes:
        tables = [replace(each, notes=[*each.notes, FROM_BOXES]) for each in tables]
    if objects:
        tables.insert(0 if counting else 1, _objects(sites, classes, bool(counting)))
    return [*tables, *figures, _cases(cases, classes, objects)]


def _objects(sites: Mapping[str, Sequence[Outcome]], classes: Sequence[str], separates: bool) -> Table:
    rows = []
    for name, (site, cases) in product(classes, sites.items()):
        found, true = _measured(cases, "objects", name)
        matched, errors = np.array([each.details[f"matched_objects/{name}"] for each in cases]), abs(found - true)
        arrays = *as_columns(matched, found, errors, true), np.array([each.patient for each in cases])
        scores = [_with_range(METRICS[metric].estimate(*arrays)) if true.any() else "–" for metric in OBJECT_METRICS]
        rows.append(
            [
                name,
                site,
                f"{found.sum():,.0f}",
                f"{true.sum():,.0f}",
                *scores,
                f"{(found == true).sum()} of {len(cases)}",
            ]
        )
    notes = _on_miscounts(sites, classes)
    notes.append(" ".join([*(METRICS[metric].meaning for metric in OBJECT_METRICS), "Ranges are 95% intervals."]))
    if not separates:
        notes.append("This model did not learn to separate objects, so two that touch are found as one.")
    header = ["Class", "Site", "Found", "Labelled", "Object F1", "Count error", "Counted right"]
    return Table("objects", "Objects found and counted", header, rows, notes, text_columns=2)


def _on_miscounts(sites: Mapping[str, Sequence[Outcome]], classes: Sequence[str]) -> list[str]:
    miscounted = []
    for name, (site, cases) in product(classes, sites.items()):
        found, true = _measured(cases, "objects", name)
        if abs(found - true).sum() > MISCOUNTED * max(true.sum(), len(cases)):
            where = "" if site == ONLY_DOMAIN else f" at {site}"
            miscounted.append(f"{name}{where} ({found.mean():.1f} a case, for {true.mean():.1f} in the reference)")
    return [f"Do not rely on its counts of {abridge(miscounted, 6)}."] if miscounted else []


def _with_range(score: Estimate) -> str:
    return METRICS[score.metric].with_interval(score.value, score.low, score.high)


def _classes(sites: Mapping[str, Sequence[Outcome]], classes: Sequence[str]) -> Table:
    scans = f"ml/{classes[0]}" in next(iter(sites.values()))[0].details
    unit = "mm" if scans else "pixels"
    columns = {"dice": "Dice"} | {name: DETAILS[name].format(unit=unit) for name in ("surface_dice", "h95")}

    def cell(cases: Sequence[Outcome], metric: str) -> str:
        defined = [value for each in cases if not np.isnan(value := each.details.get(metric, np.nan))]
        mean = _number(metric, float(np.mean(defined)) if defined else np.nan)
        return mean + (f" ({len(cases) - len(defined)} undefined)" if len(defined) < len(cases) else "")

    rows = [
        [name, site, *(cell(cases, f"{metric}/{name}") for metric in columns)]
        for name in classes
        for site, cases in sites.items()
    ]
    note = f"Means over cases. {MEANINGS['surface_dice']} {MEANINGS['h95']}".format(unit=unit)
    return Table("classes", "Each class", ["Class", "Site", *columns.values()], rows, [note], text_columns=2)


def _unit(sites: Mapping[str, Sequence[Outcome]], name: str) -> str:
    return "ml" if f"ml/{name}" in next(iter(sites.values()))[0].details else "pixels"


def _measured(cases: Sequence[Outcome], what: str, name: str) -> np.ndarray:
    """(2, cases): as predicted, and as in the reference."""
    return np.array([[each.details[f"{kind}{what}/{name}"] for each in cases] for kind in ("", "reference_")])


def _measurements(sites: Mapping[str, Sequence[Outcome]], classes: Sequence[str], objects: bool) -> Table:
    unit, rows = _unit(sites, classes[0]), []
    for name, (site, cases) in product(classes, sites.items()):
        size, true_size = _measured(cases, unit, name)
        error = f"{abs(size - true_size).sum() / true_size.sum():.0%}" if true_size.any() else "–"
        regions = [] if objects else [_number("", each.mean()) for each in _measured(cases, "objects", name)]
        rows.append([name, site, _number("", size.mean()), _number("", true_size.mean()), error, *regions])
    header = ["Class", "Site", f"Size ({unit})", "True size", "Size error"]
    notes = ["Means over cases. The size error is the mean absolute error, as a share of the mean true size."]
    if not objects:
        header += ["Regions", "Regions in the reference"]
        notes.append("Regions are no count of objects: these masks do not tell apart two things that touch.")
        notes += _on_miscounts(sites, classes)
    return Table("measurements", "Measured against true", header, rows, notes, text_columns=2)


def _agreement(sites: Mapping[str, Sequence[Outcome]], classes: Sequence[str], objects: bool) -> Figure:
    panels = [
        panel(f"{name}: {what}", partial(_draw_agreement, sites, what, name))
        for name, what in product(classes[:MOST_PLOTTED], ["objects"] * objects + [_unit(sites, classes[0])])
    ]
    notes = [f"Only the first {MOST_PLOTTED} classes are drawn."] if len(classes) > MOST_PLOTTED else []
    return Figure(
        f"Each case's {'count and ' * objects}size", "A dot on the line was measured right.", panels, notes=notes
    )


def _draw_agreement(sites: Mapping[str, Sequence[Outcome]], what: str, name: str, axes: Axes) -> None:
    for place, (site, cases) in enumerate(sites.items()):
        found, true = _measured(cases, what, name)
        axes.plot(true, found, "o", markersize=4, alpha=0.6, color=colour(place), label=site)
    top = 1.05 * max(*axes.dataLim.max, 1e-9 if what == "ml" else 1)
    axes.plot([0, top], [0, top], color="black", linewidth=0.8, zorder=0)
    axes.locator_params(integer=what != "ml", nbins=5)
    axes.set(xlabel=f"True {what}", ylabel=f"Measured {what}")
    if len(sites) > 1:
        legend(axes, 3)


def _cases(cases: Sequence[Outcome], classes: Sequence[str], objects: bool) -> Table:
    columns = {f"dice/{name}": f"Dice, {name}" for name in classes if len(classes) > 1}
    for name in classes:
        if f"ml/{name}" in cases[0].details:
            columns |= {f"ml/{name}": f"{name} (ml)", f"reference_ml/{name}": "Reference (ml)"}
        if f"objects/{name}" in cases[0].details:
            columns |= {
                f"objects/{name}": f"{'Objects' if objects else 'Regions'}, {name}",
                f"reference_objects/{name}": "True",
            }
    rows = [
        [
            each.sample.name,
            each.sample.domain,
            f"{dice_of(each):.3f}",
            *(_number(key, each.details.get(key, np.nan)) for key in columns),
        ]
        for each in sorted(cases, key=dice_of)
    ]
    return Table(
        "cases", "Every case, the worst first", ["File", "Site", "Dice", *columns.values()], rows, text_columns=2
    )


def _number(metric: str, value: float) -> str:
    if "objects/" in metric or value >= 1000:
        return f"{value:,.0f}"
    return "–" if np.isnan(value) else f"{value:.{3 if 'dice' in metric.partition('/')[0] else 1 + (value < 10)}f}"


def _draw_cases(sites: Mapping[str, Sequence[Outcome]], axes: Axes) -> None:
    for place, cases in enumerate(sites.values()):
        dices = list(map(dice_of, cases))
        heights = place + stream("cases").uniform(-0.25, 0.25, len(dices))
        axes.plot(dices, heights, "o", markersize=4, alpha=0.6, color=colour(place))
        axes.vlines(np.mean(dices), place - 0.38, place + 0.38, color="black")
    axes.set_yticks(range(len(sites)), list(sites))
    axes.set(xlim=(-0.02, 1.02), ylim=(len(sites) - 0.5, -0.5), xlabel="Dice")
