"""CT measures in the same units everywhere, so a model sees all scans through one window of them."""

from collections.abc import Mapping, Sequence

import numpy as np

AIR = -1000  # anything lower is noise, or pads the scanner's round field
REACH = 2  # the window's ends become minus and plus this, about as z-scores run
LEAST_WIDTH = 100
BULK = (0.5, 99.5)  # percentiles of a class's voxels in one scan
MOST_SCANS = (10, 90)  # percentiles over the scans, so that one with metal or a stray outline does not count
Range = tuple[float, float]
WHOLE_BODY = (-1000.0, 400.0)  # air, lung, soft tissue and contrast agent, with bone as white


def shows_air(stack: np.ndarray) -> bool:
    """Whether values crowd around that of air, as they do not in signed maps that merely reach so low."""
    some = stack[:, ::4, ::4]
    air, above = ((abs(some - centre) < 60).mean() for centre in (AIR, AIR / 2))
    return bool(air > 0.01 and air > 3 * above)


def window_around(classes: Mapping[int, Sequence[Range]], whole: float) -> Range:
    """From each foreground class's range in each scan. `whole` is the width of a scan's values."""
    low = min(np.percentile([low for low, _ in ranges], MOST_SCANS[0]) for ranges in classes.values())
    high = max(np.percentile([high for _, high in ranges], MOST_SCANS[1]) for ranges in classes.values())
    margin = max(0, min(LEAST_WIDTH, whole or 1) - (high - low)) / 2
    return round(float(low - margin), 3), round(float(high + margin), 3)


def through(window: Range, values: np.ndarray) -> np.ndarray:
    low, high = window
    return (values.clip(max(low, AIR) if high > AIR else low, high) - (low + high) / 2) * (2 * REACH / (high - low))


def notices(windows: Sequence[Range | None]) -> list[str]:
    return [
        f"CT is seen through the window from {low:g} to {high:g} HU "
        "(--set data.ct_window=LOW,HIGH or data.ct=false changes that)."
        for low, high in filter(None, windows)
    ]


def describe(window: Range) -> str:
    low, high = window
    return (
        f"Hounsfield units, raised to at least {AIR} and clipped to the window from {low:g} to {high:g}, "
        f"which is mapped linearly to -{REACH} to {REACH}"
    )
