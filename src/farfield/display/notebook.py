"""Results as a notebook shows them. Jupyter calls `_repr_html_` or `_repr_png_` on the last value of a cell."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from PIL import Image

from farfield.display.figures import colour
from farfield.display.html import render
from farfield.display.tables import Table

SHOWN_ROWS, SHOWN_PICTURES, PICTURE_SIDE = 20, 6, 256


def as_html(
    sentences: Sequence[str] = (), tables: Sequence[Table] = (), pictures: Sequence[tuple[str, bytes]] = ()
) -> str:
    return str(render("display/notebook.html", sentences=sentences, tables=tables, pictures=pictures))


class Result(dict[str, Any]):
    """A command's dictionary. A notebook shows its `verdict`, and then these tables."""

    def __init__(self, values: Mapping[str, Any], tables: Sequence[Table] = ()) -> None:
        super().__init__(values)
        self._tables = tables

    def _repr_html_(self) -> str:
        return as_html(self["verdict"], self._tables)


class PredictionList(list[Any]):
    """A list of predictions. A notebook shows the first ones as a table, and masks as pictures too."""

    def _repr_html_(self) -> str:
        if not self:
            return as_html(["There are no predictions."])
        rows = [
            {field.name: _cell(getattr(each, field.name)) for field in fields(each) if field.repr}
            for each in self[:SHOWN_ROWS]
        ]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        notes = [f"These are the first {len(rows)} of {len(self):,}."] if len(self) > len(rows) else []
        table = Table("predictions", "Predictions", header, [[row[name] for name in header] for row in rows], notes)
        pictures = [(each.path, each._repr_png_()) for each in self[:SHOWN_PICTURES] if hasattr(each, "_repr_png_")]
        return as_html(tables=[table], pictures=pictures)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, np.ndarray):
        return ""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_cell(each)}" for name, each in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) > 1 else f"{value:.3g}"
    return str(value)


def mask_picture(mask: np.ndarray) -> bytes:
    """Draw a mask as a PNG, with its lowest value in black. Of a volume, draw the fullest slice."""
    values = np.unique(mask)
    if mask.ndim == 3:
        slices = np.moveaxis(mask, int(np.argmin(mask.shape)), 0)
        mask = slices[(slices != values[0]).sum(axis=(1, 2)).argmax()]
    colours = np.array([(0, 0, 0), *(colour(number)[:3] for number in range(len(values) - 1))])
    picture = Image.fromarray((255 * colours).astype(np.uint8)[np.searchsorted(values, mask)])
    width, height = (max(1, side * PICTURE_SIDE // max(picture.size)) for side in picture.size)
    content = io.BytesIO()
    picture.resize((width, height), Image.Resampling.NEAREST).save(content, "PNG")
    return content.getvalue()
