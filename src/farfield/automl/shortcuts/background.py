"""Whether the colour of the pictures' border tells a label, and which cleaning ends that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farfield.automl.shortcuts.comparison import Clue, Comparison
from farfield.automl.shortcuts.marks import depths_of, find_marks
from farfield.data.cleaning import Cleaning, background

SIDE, BAND = 56, 3  # pixels of the pictures that are searched, and of their border
LEAST_GAP = 0.65
LEAST_LEVELS = 4  # by which the two sides' colours differ; less is the rounding of a file's format
SETS_OFF = 0.9  # the share of pictures whose middle differs from their border in the same way, if they have a subject
# How red, green and blue make each measure, and the words for its low and its high end.
MEASURES = {
    ("darker", "brighter"): (1 / 3, 1 / 3, 1 / 3),
    ("bluer", "less blue"): (1, 0, -1),
    ("less red", "redder"): (1, -1, 0),
    ("less green", "greener"): (0, 1, -1),
}
MIX = np.array(list(MEASURES.values())).T
MIDDLE = depths_of(SIDE) >= SIDE // 3
WIDTHS = (0.05, 0.1, 0.15, 0.2, 0.25)
CAST, FADED = 0.6, 0.1  # of the border's difference in colour: more in the middle is a cast, and less is none
MOST = 0.8


@dataclass(frozen=True, eq=False)
class Background:
    clue: Clue
    looks: str  # the borders that have the cue, such as "darker"
    remedy: Cleaning
    is_cured: bool  # or else the remedy only weakens it


def find_background(thumbnails: np.ndarray, comparisons: Sequence[Comparison], hidden: float = 0) -> Background | None:
    """Search (samples, side, side, 3) pictures, of whose sides the share `hidden` is blank already.

    A scene, such as a forest from above, fills its frame, and its border rightly tells what it is. So a border counts
    only where pictures have a subject that is set off from it.
    """
    pictures = _coarser(thumbnails)
    border, middle = np.median(pictures[:, _band(hidden)], axis=1) @ MIX, pictures[:, MIDDLE].mean(1) @ MIX
    found = []
    for comparison in (_from_the_coloured_side(each, border) for each in comparisons):
        for words, values in zip(MEASURES, border.T, strict=True):
            cue, _, thresholds = comparison.best_split(values)
            if abs(comparison.gap(cue)) < LEAST_GAP or abs(comparison.gap(values)) < LEAST_LEVELS:
                continue
            is_high = bool(comparison.gap(cue) > 0)
            clue = Clue(
                comparison, cue == is_high, len(comparisons) * len(MEASURES) * thresholds * comparison.p_value(cue)
            )
            set_off = comparison.shares(np.hstack([middle - border > LEAST_LEVELS, border - middle > LEAST_LEVELS]))
            if clue.holds(LEAST_GAP) and set_off.max() >= SETS_OFF:
                found.append((clue, words[is_high]))
    if not found:
        return None
    clue, looks = max(found, key=lambda each: each[0].rank)
    return Background(clue, looks, *_remedy(thumbnails, clue.comparison, hidden))


def _from_the_coloured_side(comparison: Comparison, border: np.ndarray) -> Comparison:
    """Turn a comparison of two classes so that it names the one whose border is further from grey."""
    return comparison.mirrored() if comparison.rest and comparison.gap(abs(border[:, 1:]).sum(1)) < 0 else comparison


def _band(depth: float) -> np.ndarray:
    """Return the pixels that would be the border if this share were cut from each side."""
    depths = depths_of(SIDE) - np.ceil(depth * SIDE)
    return (depths >= 0) & (depths < BAND)


def _coarser(thumbnails: np.ndarray) -> np.ndarray:
    step = thumbnails.shape[1] // SIDE
    return np.ascontiguousarray(thumbnails[:, ::step, ::step])


def _remedy(thumbnails: np.ndarray, comparison: Comparison, hidden: float) -> tuple[Cleaning, bool]:
    """Choose a cleaning by how far into the pictures the border's colour reaches, and say if it removes all of it."""
    pictures = _coarser(thumbnails)
    difference = comparison.gap(pictures)
    colour, middle = (np.median(difference[part], axis=0) for part in (_band(hidden), MIDDLE))
    hue = colour - colour.mean()
    if middle @ colour >= CAST * colour @ colour and (
        abs(hue).max() < LEAST_LEVELS or middle @ hue >= CAST * hue @ hue
    ):
        return Cleaning(even_colours=True), True
    strength = difference @ colour / max(1, colour @ colour)  # of each pixel; about 1 in the border
    within = np.clip(np.median(strength[MIDDLE]), 0, 1)
    is_plain = comparison.shares(np.array([background(each).any() for each in pictures])).min() >= MOST
    widths = [width for width in WIDTHS if width > hidden and strength[_band(width)].mean() - within < FADED]
    marks = len(find_marks(thumbnails, [comparison]))
    for option in [Cleaning(hide_background=True)] * int(is_plain) + [
        Cleaning(hide_border=each) for each in widths[:2]
    ]:
        # What a cleaning leaves of the colour ends in an edge, which a model would learn in its place.
        if len(find_marks(np.stack([option.apply(each) for each in thumbnails]), [comparison])) <= marks:
            return option, True
    if np.ptp(comparison.shares(np.ptp(pictures, axis=3).mean((1, 2)) < 2)) >= LEAST_GAP:  # only one side has colour
        return Cleaning(grey=True), False
    return Cleaning(hide_border=WIDTHS[-1]), False
