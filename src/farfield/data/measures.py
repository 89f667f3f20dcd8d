"""How sites differ in what can be measured: spacing, shape, intensities and the sizes of objects."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from farfield.core.names import natural_order
from farfield.data.cache import CachedSample
from farfield.formats.mask_values import MaskCoding


def site_measures(entries: Sequence[CachedSample], coding: MaskCoding | None) -> dict[str, dict[str, Any]]:
    sites = defaultdict(list)
    for entry in entries:
        sites[entry.sample.domain].append(entry)
    return {site: _measures(sites[site], coding) for site in natural_order(sites)}


def _measures(entries: Sequence[CachedSample], coding: MaskCoding | None) -> dict[str, Any]:
    """Axes are a picture's width and height, or a scan's two within a slice and then the one across."""
    infos = [entry.info for entry in entries]
    spacings = [(*info.spacing[1:], info.spacing[0]) for info in infos if info.spacing]
    shapes = [(*info.shape[2:], info.shape[0]) if spacings else info.shape[:1:-1] for info in infos]
    channels = zip(*(info.intensities for info in infos), strict=False)
    sizes: dict[int, list[float]] = defaultdict(list)
    for info in infos:
        voxel = float(np.prod(info.spacing)) / 1000 if info.spacing else 1
        for index, objects in zip(coding.classes_of(info.mask_values) if coding else (), info.objects, strict=False):
            sizes[index] += [count * voxel for count in objects]
    classes = list(enumerate(coding.names))[1:] if coding else []
    declared: Sequence[Any] = spacings or [info.pixel_size[::-1] for info in infos if info.pixel_size]
    return {
        "spacing": _spread(declared) if declared else None,
        "shape": _spread(shapes),
        "intensities": [[min(low for low, _ in each), max(high for _, high in each)] for each in channels],
        "ct": [2 * sum(each) > len(each) for each in zip(*(info.ct for info in infos), strict=False)],
        "object_unit": "ml" if spacings else "pixels",
        "objects": {name: {"count": len(sizes[i])} | _spread(sizes[i]) for i, name in classes if sizes[i]},
    }


def _spread(values: Sequence[Any]) -> dict[str, Any]:
    figures = np.percentile(values, (0, 50, 100), axis=0, method="lower").tolist()
    return dict(zip(("least", "median", "most"), figures, strict=True))
