"""The demo's data: five shapes, drawn in several styles that play the sites."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from farfield.core.random import stream
from farfield.storage.files import replacing

SIDE, CANVAS = 32, 96
DOMAINS = ("faded", "grainy", "poster", "striped")
TRAINING_SITES, NEW_SITE, NEW_SITE_LABELLED = "my-data", "new-site", "new-site-labelled"  # the tour's folders
# Each shape is a polygon around the centre: the radii of its corners, in turn.
SHAPES = {
    "circle": [0.85] * 24,
    "square": [1.0] * 4,
    "star": [1.1, 0.45] * 5,
    "triangle": [1.1] * 3,
    "cross": [1.1, 0.35] * 4,
}


def write_drawings(folder: Path, *, per_class: int = 50) -> None:
    with replacing(folder) as partial:
        for domain in DOMAINS:
            _write_classes(partial / domain, domain, range(per_class))


def write_tour(folder: Path, *, per_class: int = 30) -> None:
    """Draw three labelled sites, and a new one twice: without labels to adapt to, and with labels to score on."""
    with replacing(folder) as partial:
        for domain in ("grainy", "poster", "striped"):
            _write_classes(partial / TRAINING_SITES / domain, domain, range(per_class))
        (partial / NEW_SITE).mkdir()
        for number, shape in enumerate([*SHAPES] * per_class):
            draw("dark", shape, stream("unlabelled", number)).save(partial / NEW_SITE / f"{number}.png")
        _write_classes(partial / NEW_SITE_LABELLED, "dark", range(per_class))


def _write_classes(folder: Path, domain: str, numbers: range) -> None:
    for shape in SHAPES:
        (folder / shape).mkdir(parents=True)
        for number in numbers:
            draw(domain, shape, stream(domain, shape, number)).save(folder / shape / f"{number}.png")


def draw(domain: str, shape: str, random: np.random.Generator) -> Image.Image:
    radii = np.array(SHAPES[shape]) * CANVAS * random.uniform(0.26, 0.38)
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False) + random.uniform(-0.4, 0.4) - np.pi / 2
    corners = CANVAS * random.uniform(0.42, 0.58, 2) + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    stencil = Image.new("L", (CANVAS, CANVAS))
    ImageDraw.Draw(stencil).polygon(corners.flatten().tolist(), fill=255)
    stencil = stencil.filter(ImageFilter.GaussianBlur(3 if domain == "faded" else 0)).resize((SIDE, SIDE))
    inside = np.asarray(stencil)[..., None] / 255

    ink, paper = random.uniform(0, 0.4, 3), random.uniform(0.6, 1, 3)
    pixels = inside * ink + (1 - inside) * paper
    if domain == "faded":
        pixels = 0.35 + 0.6 * pixels
    elif domain == "dark":
        pixels = pixels * [0.3, 0.35, 0.5] + random.normal(0, 0.015, pixels.shape)
    elif domain == "grainy":
        pixels = 0.7 * pixels + random.normal(0, 0.07, pixels.shape)
    elif domain == "striped":
        slope = np.tensordot(random.uniform(0.8, 1.6, 2) * random.choice([-1, 1], 2), np.indices((SIDE, SIDE)), 1)
        pixels = pixels + 0.15 * np.sin(slope)[..., None]
    return Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8))
