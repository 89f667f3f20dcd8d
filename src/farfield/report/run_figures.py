"""Figures of what the models see and get wrong. A run's file that cannot be read costs a figure, never the report."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from PIL import Image
from safetensors import SafetensorError, safe_open
from sklearn.manifold import TSNE

from farfield.core.names import natural_order
from farfield.display.figures import Figure, Panel, colour, legend, panel
from farfield.pipeline.run_files import VIEWS_FILE
from farfield.report.results import Results
from farfield.storage.files import read_csv
from farfield.study.comparison import Row
from farfield.study.records import RunResult
from farfield.tasks.classification.output import CONFUSION_FILE

MOST_NAMED_CLASSES = 20
SHOWN_MAPS = 4


class UnreadableError(Exception):
    """Its text is the note that stands in for the figure."""


def run_figures(results: Results) -> list[Figure]:
    # One row of each method is enough to look at, and t-SNE takes a second for each.
    rows = list({row.method: row for row in reversed(results.trained_rows)}.values())
    rows.sort(key=results.rows.index)
    first_runs = {row.label: next(iter(row.runs.values())) for row in rows}
    counted = any((results.folder / run.spec.folder / CONFUSION_FILE).exists() for run in results.runs)
    return [
        _figure(
            "Confusion matrices",
            "Held-out samples of all sites and seeds, as percent of each true class.",
            [partial(panel, row.label, partial(_confusion, results, row), (3.8, 3.4)) for row in rows if counted],
        ),
        _figure(
            "Overlays",
            "Each site's worst, middle and best case.",
            [
                partial(_overlay, results, row, run, file.name)
                for row in rows
                for target in results.targets
                for run in row.at(target)[:1]
                for file in sorted((results.folder / run.spec.folder).glob("overlay-*.png"))
            ],
        ),
        _figure(
            "Features (t-SNE)",
            "Dots are source validation samples and crosses are held out. Distances between clusters mean little.",
            [
                partial(panel, f"{label}, {run.spec.target_name} held out", partial(_embedding, results, run))
                for label, run in first_runs.items()
            ],
        ),
        _figure(
            "Amplitude and phase",
            "A held-out input and some of its early feature maps, rebuilt from each half of their Fourier transform. "
            "The phase keeps the content.",
            [partial(_amplitude_and_phase, results, next(iter(first_runs.values())))],
            wide=True,
        ),
    ]


def _figure(title: str, caption: str, makers: Iterable[Callable[[], Panel | None]], wide: bool = False) -> Figure:
    panels, notes = [], []
    for make in makers:
        try:
            panels.append(make())
        except UnreadableError as error:
            notes.append(str(error))
    return Figure(title, caption, list(filter(None, panels)), wide, notes)


@contextmanager
def _reading(results: Results, run: RunResult, name: str) -> Iterator[Path]:
    try:
        yield results.folder / run.spec.folder / name
    except (OSError, ValueError, KeyError, TypeError, SyntaxError, csv.Error, SafetensorError) as error:
        file = (run.spec.folder / name).as_posix()
        raise UnreadableError(f"Left out: {file} is missing, damaged or was saved by another program.") from error


def _read_views(results: Results, run: RunResult) -> dict[str, np.ndarray]:
    """`features` with their `domains` and `labels`; unless the backbone is frozen, an `image` with its `maps`."""
    with _reading(results, run, VIEWS_FILE) as path, safe_open(path, "numpy") as file:
        views = {name: file.get_tensor(name) for name in list(file.keys())}
        views |= {key: np.array(file.metadata()[key].split("\n")) for key in ("domains", "labels")}
        if not len(views["features"]) == len(views["domains"]) == len(views["labels"]):
            raise ValueError("not one name for each point")
        return views


def _overlay(results: Results, row: Row, run: RunResult, name: str) -> Panel:
    with _reading(results, run, name) as path, Image.open(path) as picture:
        picture.verify()
        return Panel(f"{row.label}, {run.spec.target_name}", path.read_bytes())


def _confusion(results: Results, row: Row, axes: Axes) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for run in row.runs.values():
        with _reading(results, run, CONFUSION_FILE) as path:
            (_, *names), *lines = read_csv(path)
            if not lines or [line[0] for line in lines] != names:
                raise ValueError("not a confusion matrix")
            for true, *cells in lines:
                counts.update({(true, said): int(cell) for said, cell in zip(names, cells, strict=True)})
    names = natural_order(true for true, _ in counts)
    matrix = np.array([[counts[true, said] for said in names] for true in names])
    shares = 100 * matrix / matrix.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= MOST_NAMED_CLASSES:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
    for (true, said), share in np.ndenumerate(shares) if len(names) <= MOST_NAMED_CLASSES / 2 else ():
        axes.text(said, true, f"{share:.0f}", ha="center", va="center", fontsize=7, color="w" if share > 55 else "k")


def _embedding(results: Results, run: RunResult, axes: Axes) -> None:
    arrays = _read_views(results, run)
    features = np.nan_to_num(arrays["features"].astype(np.float32))
    domains, labels = arrays["domains"], arrays["labels"]
    groups = labels if labels[0] else domains
    points = np.zeros((len(features), 2))
    if len(features) > 3 and np.ptp(features, axis=0).any():
        points = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=400, random_state=0).fit_transform(features)
    held_out, names = np.isin(domains, run.spec.target), natural_order(groups.tolist())
    for number, name in enumerate(names):
        axes.plot(*points[(groups == name) & ~held_out].T, "o", markersize=3, color=colour(number), label=name)
        axes.plot(*points[(groups == name) & held_out].T, "x", markersize=4, color=colour(number))
    axes.set_axis_off()
    if len(names) <= MOST_NAMED_CLASSES:
        legend(axes, columns=4, above=True)


def _amplitude_and_phase(results: Results, run: RunResult) -> Panel | None:
    arrays = _read_views(results, run)
    if "maps" not in arrays:
        return None
    maps, image = arrays["maps"][:SHOWN_MAPS], arrays["image"]
    spectrum = np.fft.fft2(maps)
    versions = {
        "feature map": maps,
        "amplitude only": np.fft.fftshift(np.fft.ifft2(abs(spectrum)).real, axes=(1, 2)),
        "phase only": np.fft.ifft2(spectrum / abs(spectrum).clip(1e-12)).real,
    }
    is_picture = len(image) == 3 and image.min() >= 0 and image.max() <= 1

    def draw(axes: Axes) -> None:
        axes.set_axis_off()
        shown = axes.inset_axes((0, 0.25, 0.26, 0.5), xticks=[], yticks=[], title="input")
        shown.imshow(image.transpose(1, 2, 0) if is_picture else np.rot90(image[0]), cmap="gray")
        for line, (name, version) in enumerate(versions.items()):
            for column, each in enumerate(version):
                cell = axes.inset_axes((0.34 + 0.165 * column, 0.67 - 0.335 * line, 0.16, 0.32), xticks=[], yticks=[])
                cell.imshow(each if is_picture else np.rot90(each), cmap="magma", vmax=np.percentile(each, 99))
                cell.set_ylabel("" if column else name, fontsize=8)

    return panel("", draw, (7.5, 3.8))
