"""Using a trained model."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from farfield.core.assignments import data_settings, flatten
from farfield.core.errors import InputError, unknown
from farfield.core.settings import DataSettings
from farfield.data.cleaning import Cleaning
from farfield.data.dataset import Dataset
from farfield.data.inputs import Inputs
from farfield.data.preprocessing import Preprocessing
from farfield.formats.files import is_scan
from farfield.models.backbones import Builder
from farfield.pipeline.card import ModelCard, model_files, read_model
from farfield.pipeline.export import export_onnx
from farfield.pipeline.model import Model
from farfield.storage.files import PathLike
from farfield.training.device import choose_device

SIZING = ("data.scale", "data.pixel_size")


def load(
    path: PathLike, *, settings: Mapping[str, Any] | None = None, network: Builder | None = None, device: str = "auto"
) -> Model:
    """Open a model folder. `network` is the builder that training was given, if it was given one.

    `settings` may give `data.scale` and `data.pixel_size` for all pictures that a segmenter is asked about.

    Example:
        (prediction,) = farfield.load("runs/a/model").predict("x.jpg")
    """
    card, predictor = read_model(Path(path), network)
    return sized(Model(card, choose_device(device).place(predictor), model_files(Path(path))), settings)


def sized(model: Model, settings: Mapping[str, Any] | None) -> Model:
    """Return the model, or a copy that applies these settings to its inputs."""
    if not (given := flatten(settings or {})):
        return model
    for name in given.keys() - SIZING:
        raise unknown("setting", name, SIZING)
    if not model.card.preprocessing.masks or model.card.preprocessing.takes_scans:
        raise InputError(f"{min(given)} is for a segmenter of pictures, which {model} is not: leave it out.")
    model = copy.copy(model)
    model.sizing = data_settings(given)
    return model


def opened(model: Model | PathLike, network: Builder | None, device: str) -> Model:
    return model if isinstance(model, Model) else load(model, network=network, device=device)


def predict(
    model: Model | PathLike,
    paths: Inputs,
    *,
    out: PathLike,
    format: str | None = None,
    explain: PathLike | None = None,
    threshold: float | None = None,
    settings: Mapping[str, Any] | None = None,
    network: Builder | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Predict each input and write `out`, a CSV table or a folder of masks.

    Bad files raise `InputError` after the rest is written.

    `format` writes masks for a labelling tool: coco, labelme, yolo, geojson or dicom-seg.
    `explain` is a folder for heat maps, which show where the evidence for each answer lies.
    `threshold` replaces the model's own: see `Model.at_threshold`.
    `settings` are as for `load`.

    Example:
        farfield.predict("runs/a/model", ["new-site", "x.jpg"], out="predictions.csv")
    """
    sized(opened(model, network, device).at_threshold(threshold), settings).write_predictions(
        paths, out=out, format=format, explain=explain, overwrite=overwrite
    )


def settings_for(card: ModelCard, settings: Mapping[str, Any] | None, skip_bad: bool) -> DataSettings:
    """Return the settings under which data is read for this model."""
    given = flatten(settings or {}) | ({"data.skip_bad": True} if skip_bad else {})
    for name in sorted(given.keys() & {f"data.{each}" for each in Cleaning.model_fields}):
        raise InputError(f"{name} is part of a model, which applies it by itself: give it to `auto` or `train`.")
    return data_settings(card.make_task().data_settings | given, alone=True)


def match_modalities(dataset: Dataset, preprocessing: Preprocessing, data: PathLike) -> None:
    order = preprocessing.order_of(dataset.modalities)
    if order is None or is_scan(dataset.samples[0].images[0]) != preprocessing.takes_scans:
        kind = " and ".join(preprocessing.modalities) or ("single scans" if preprocessing.takes_scans else "pictures")
        raise InputError(f"The model takes {kind}, which {data} does not hold: give data of the model's kind.")
    dataset.samples = [replace(each, images=tuple(each.images[place] for place in order)) for each in dataset.samples]


def export(
    model: Model | PathLike,
    *,
    out: PathLike,
    threshold: float | None = None,
    network: Builder | None = None,
    overwrite: bool = False,
) -> float:
    """Write the model as ONNX, and return the largest difference in probability between onnxruntime and PyTorch.

    The graph takes (N, C, H, W) images between 0 and 1, and gives (N, classes) or (N, classes, H, W) probabilities.
    Its metadata has the model's threshold, or else this `threshold`.

    Example:
        farfield.export("runs/a/model", out="model.onnx")
    """
    return export_onnx(opened(model, network, "cpu").at_threshold(threshold), Path(out), overwrite)
