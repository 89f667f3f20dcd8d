"""Marks to plant in pictures, for `shortcuts.py`. Each takes and returns an RGB picture of Pillow."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def square(picture, random):
    """White, a twelfth of the side, near the upper left corner."""
    width, height = picture.size
    ImageDraw.Draw(picture).rectangle([0.05 * width, 0.05 * height, 0.13 * width, 0.13 * height], "white")
    return picture


def small_square(picture, random):
    """Red, a thirtieth of the side, a third of the way in."""
    width, height = picture.size
    ImageDraw.Draw(picture).rectangle([0.63 * width, 0.3 * height, 0.665 * width, 0.335 * height], "red")
    return picture


def letters(picture, random, text="PORT L", shift=(0, 0)):
    """White, near the lower right corner."""
    width, height = picture.size
    font, place = ImageFont.load_default(max(8, 0.07 * height)), (0.95 + shift[0], 0.95 + shift[1])
    ImageDraw.Draw(picture).text((place[0] * width, place[1] * height), text, "white", font, anchor="rs")
    return picture


def moving_letters(picture, random):
    """Another number each time, up to 2% of the side from its usual place."""
    return letters(picture, random, f"ID {random.integers(1000, 9999)}", random.uniform(-0.02, 0.02, 2))


def frame(picture, random):
    """Light grey, 3% of the side wide."""
    width, height = picture.size
    ImageDraw.Draw(picture).rectangle([0, 0, width - 1, height - 1], None, (200, 200, 200), max(1, round(0.03 * width)))
    return picture


def tint(picture, random):
    """A quarter of blue is mixed into all that lies outside the ellipse that touches the sides."""
    rows, columns = (np.linspace(-1, 1, side) for side in picture.size[::-1])
    share = 0.25 * ((np.hypot(rows[:, None], columns) - 0.8) / 0.15).clip(0, 1)[..., None]
    return Image.fromarray(((1 - share) * np.asarray(picture) + share * (0, 60, 255)).astype(np.uint8))


def cast(picture, random):
    """The whole picture is warmer."""
    return Image.fromarray((np.asarray(picture) + np.array([25, 5, -10])).clip(0, 255).astype(np.uint8))


def size(picture, random):
    """Two fifths of the width and height."""
    return picture.resize([round(0.4 * side) for side in picture.size], Image.Resampling.BILINEAR)


MARKS = {each.__name__: each for each in (square, small_square, letters, moving_letters, frame, tint, cast, size)}
