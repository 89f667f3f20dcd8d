"""Whether a picture that is far larger than the sources shows a wider field, or the same one more finely."""

from collections.abc import Callable

import numpy as np
import torch

from farfield.data.decoder import SampleInfo
from farfield.data.preprocessing import Preprocessing
from farfield.geometry.base import Distance, as_input
from farfield.geometry.sizes import pad_to, resize
from farfield.models.predictor import Predictor

PLACES = np.array([(0.5, 0.5), (0.2, 0.3), (0.8, 0.7), (0.3, 0.9), (0.7, 0.1)])  # of the windows that are looked at
DOUBT = 1.15  # without the model's word, so much better must another reading fit than its usual one
FAR_LARGER, LEAST_FAR = 6, 1024  # times the window, and pixels: beyond what a model of whole pictures will have seen
LARGER = "is far larger than the sources and looks like"
WIDER = f"{LARGER} a wider field, so it was cut into tiles; --set data.scale=finer shrinks it instead"
FINER = f"{LARGER} a finer photograph, so it was shrunk; --set data.scale=wider cuts it into tiles instead"
BY_PIXEL_SIZE = "was brought to the sources' scale by its pixel size"
UNKNOWN = (
    "was shrunk whole, since this older model does not know the scale at which it learned. If that is right, add "
    "--set data.scale=finer; if the picture shows a wider field than the sources, add --set data.scale=wider"
)


def settled(
    model: Preprocessing,
    predictor: Predictor,
    name: str,
    info: SampleInfo,
    read: Callable[[], np.ndarray],
    distance: Distance | None,
) -> SampleInfo:
    """Return the picture's info with its scale decided, and a note that says how.

    Each reading is held against the sources by its texture and, given a `distance`, by the style that the model sees.
    """
    sources, whole = model.sources, model.windows.whole
    if info.spacing or info.scale != "auto":
        return info
    if not sources:
        return (
            _noted(info, UNKNOWN) if whole and max(info.shape[2:]) > max(LEAST_FAR, FAR_LARGER * model.size) else info
        )
    if not sources.is_in_doubt(info, whole):
        ratio = model.fineness(info, name)
        return _noted(info, f"{BY_PIXEL_SIZE}: scaled by {1 / ratio:.3g}", scale=ratio) if ratio else info
    readings = _noted(info, WIDER, scale="wider"), _noted(info, FINER, scale="finer")
    pixels = read()
    unlike = np.sqrt(sources.unlikeness(pixels[0], (1, max(1, sources.by_size(info)))))
    if distance:
        styles = [_styles(model, predictor, pixels, model.zoom(each, name)) for each in readings]
        unlike *= [distance(each).mean() for each in styles]
    else:
        unlike[int(whole)] /= DOUBT
    return readings[unlike.argmin()]


def _noted(info: SampleInfo, note: str, **changes: object) -> SampleInfo:
    return info.model_copy(update={"notes": tuple(dict.fromkeys([*info.notes, note])), **changes})


def _styles(model: Preprocessing, predictor: Predictor, pixels: np.ndarray, zoom: np.ndarray) -> np.ndarray:
    """Of a few windows at this zoom."""
    extent = np.array(pixels.shape[1:3])
    span = np.clip(np.rint(model.window / zoom), 1, extent).astype(int)
    shape, windows = np.clip(np.rint(span * zoom), 1, model.window).astype(int).tolist(), []
    for top, left in np.unique((PLACES * (extent - span)).astype(int), axis=0):
        windows.append(
            pad_to(resize(as_input(pixels[:, top : top + span[0], left : left + span[1]]), shape), model.window)
        )
    return predictor.read(torch.cat(windows)).style.numpy()
