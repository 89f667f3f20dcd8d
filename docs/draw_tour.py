"""Draw tour.png and model-page.png from what `farfield demo --tour` left: python docs/draw_tour.py [runs/demo/tour]."""

import shutil
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

import farfield
from farfield.data.drawings import NEW_SITE_LABELLED, SHAPES, TRAINING_SITES

RIGHT, WRONG = "#17692f", "#b3261e"


def draw(tour: Path) -> Figure:
    data, new = tour / "data" / TRAINING_SITES, tour / "data" / NEW_SITE_LABELLED
    figure = Figure((10, 3.3), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3), wspace=0.05)
    left.suptitle("Train on labelled pictures from three sites")
    for row, site in zip(left.subplots(3, len(SHAPES)), sorted(data.iterdir()), strict=True):
        for axes, shape in zip(row, SHAPES, strict=True):
            show(axes, site / shape / "0.png")
        row[0].set_ylabel(site.name)

    right.suptitle("Five mistakes at a darker new site, before and after adapting")
    answers = farfield.load(tour / "best/model").predict(new)
    files = [Path(each.path) for each in answers if each.label != Path(each.path).parent.name]
    files = [files[place * len(files) // len(SHAPES)] for place in range(len(SHAPES))]
    rows = right.subplots(2, len(SHAPES) + 1, width_ratios=[1] * len(SHAPES) + [1.7])
    titles = {"best": "As trained", "adapted": "After adapt,\nwith no labels"}
    for (*row, last), (name, title) in zip(rows, titles.items(), strict=True):
        model = farfield.load(tour / name / "model")
        for axes, file, prediction in zip(row, files, model.predict(files), strict=True):
            show(axes, file)
            is_right = prediction.label == file.parent.name
            axes.set_xlabel(f"{'✓' if is_right else '✗'} {prediction.label}", color=RIGHT if is_right else WRONG)
        scores = farfield.evaluate(model, new)
        last.axis("off")
        last.text(0.08, 0.68, title, va="bottom")
        last.text(0.08, 0.42, f"{scores['accuracy']:.0%}", va="center", size=24, weight="bold")
        last.text(0.08, 0.2, f"of {scores['n']} are right", va="top")
    return figure


def show(axes, file: Path) -> None:
    with Image.open(file) as picture:
        axes.imshow(picture)
    axes.set(xticks=[], yticks=[], frame_on=False)


def photograph(report: Path, out: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1024, "height": 660})
        page.goto(report.resolve().as_uri())
        page.screenshot(path=out)


if __name__ == "__main__":
    tour = Path(sys.argv[1] if sys.argv[1:] else "runs/demo/tour")
    draw(tour).savefig(Path(__file__).with_name("tour.png"), dpi=110)
    photograph(tour / "best/report.html", Path(__file__).with_name("model-page.png"))
