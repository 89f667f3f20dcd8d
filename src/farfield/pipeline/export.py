"""A model as one ONNX file, which is kept only if onnxruntime agrees with PyTorch on it."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from farfield.core.errors import InputError, RunError, import_extra
from farfield.data.decoder import SampleInfo
from farfield.functional.random import seeded
from farfield.geometry.base import Image
from farfield.models.predictor import Predictor
from farfield.pipeline.card import ModelCard
from farfield.pipeline.model import Model
from farfield.storage.files import make_output_folder, write_output
from farfield.storage.outputs import Guard
from farfield.tasks.steps import CloserLook, DropUnsure, RemoveSmall

OPSET = 18
MOST_BYTES = 2_100_000_000  # protobuf's limit is 2**31, and the graph takes some
TOLERANCE = 1e-3  # in probability


def export_onnx(model: Model, out: Path, overwrite: bool) -> float:
    """Returns the largest difference in probability that the check found."""
    if out.is_dir():
        raise InputError(f"{out} is a folder: give a file name such as --out model.onnx.")
    import_extra("onnxscript", "onnx")
    runtime, card = import_extra("onnxruntime", "onnx"), model.card
    if (size := sum(each.nbytes for each in model.module.state_dict().values())) > MOST_BYTES:
        raise InputError(f"{model} has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2: deploy its folder.")
    Guard(model.files, overwrite).claim([out], ours=_is_ours)
    make_output_folder(out.parent)
    predictor = model.module if model.module.device.type == "cpu" else copy.deepcopy(model.module).cpu()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's notes on its own internals
        program = torch.onnx.export(
            predictor,
            (_probes(card, 2),),
            input_names=["images"],
            output_names=[model.task.output.graph_name],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they name this machine's source files
    program.model.graph.metadata_props.clear()
    program.model.metadata_props.update(_metadata(model))
    # Steps that decide by objects can turn a rounding error into a large one, so the strict check leaves them out.
    uncleaned = card.model_copy(update={"preprocessing": card.preprocessing.model_copy(update={"cleaning": None})})
    smooth = _without(uncleaned, CloserLook, RemoveSmall, DropUnsure)
    content = _content(program.model_proto, smooth)
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    counts = (1, 3 if card.architecture.slices else 7)
    difference = float(np.max([_difference(session, predictor, _probes(card, count)) for count in counts]))
    if smooth.steps != card.steps and not card.preprocessing.takes_scans:
        content = _content(program.model_proto, uncleaned)
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        difference = float(np.max([difference, _difference_with_steps(session, Model(card, predictor))]))
    if card.preprocessing.cleaning:
        content = _content(program.model_proto, card)
        whole = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        difference = float(np.max([difference, _difference_with_cleaning(whole, session, card)]))
    if not difference <= TOLERANCE:
        raise RunError(
            f"onnxruntime differs from PyTorch by {difference:.2g} in probability, so {out} was not written: "
            "upgrade onnxruntime and onnxscript, or deploy the model folder."
        )
    write_output(out, content)
    return difference


def _content(networks: Any, card: ModelCard) -> bytes:
    """Serialized here, as `save` would put large weights in a second file."""
    from farfield.pipeline.picture_graph import for_any_picture  # it needs the extra

    return (networks if card.preprocessing.takes_scans else for_any_picture(networks, card)).SerializeToString()


def _without(card: ModelCard, *kinds: type) -> ModelCard:
    return card.model_copy(update={"steps": [step for step in card.steps if not isinstance(step, kinds)]})


def _is_ours(path: Path) -> bool:
    onnx = import_extra("onnx", "onnx")
    try:
        keys = {each.key for each in onnx.load(path, format="protobuf", load_external_data=False).metadata_props}
    except Exception:  # protobuf has errors of its own for a file of another kind
        return False
    return {"format_version", "classes", "preprocessing", "resize"} <= keys


def _probes(card: ModelCard, count: int, margin: int = 0) -> torch.Tensor:
    """Smooth colour fields with some grain, which are more like pictures than white noise is."""
    channels, *sides = card.architecture.input_shape
    sides = [side + margin for side in sides]
    mode = "bilinear" if len(sides) == 2 else "trilinear"
    with seeded("export", count):
        smooth = torch.nn.functional.interpolate(torch.rand(count, channels, *[6] * len(sides)), sides, mode=mode)
        return 0.85 * smooth + 0.15 * torch.rand_like(smooth)


def _difference(session: Any, predictor: Predictor, images: torch.Tensor) -> float:
    with torch.no_grad():
        ours = predictor(images).numpy()
    return np.abs(session.run(None, {"images": images.numpy()})[0] - ours).max() / max(1, np.abs(ours).max())


def _difference_with_steps(session: Any, model: Model) -> float:
    """How far a segmenter's whole graph is from `predict`, with the closer look and the removal of small objects.

    A pixel at a tie may rightly change an object or the crop, so a few pixels and a minority of pictures may differ.
    """
    differences = []
    for probe in (_probes(model.card, 5, margin=7) * 255).to(torch.uint8).numpy():  # no window's size, so it is scaled
        image = Image("probe", SampleInfo(digest="", shape=(1, *probe.shape)), probe.transpose(1, 2, 0)[None])
        for (output,) in model.task.geometry.apply(model.module, [image]):
            ours = output.probabilities[: len(model.classes)].numpy()
            removed = model.task.answer([output]).values[0] != ours.argmax(0)
            ours = np.where(removed, np.eye(len(ours))[0, :, None, None], ours)
            theirs = session.run(None, {"images": probe[None] / np.float32(255)})[0]
            differences.append(np.quantile(np.abs(theirs - ours), 0.999))
    return float(np.median(differences))


def _difference_with_cleaning(whole: Any, uncleaned: Any, card: ModelCard) -> float:
    """How far the graph that cleans its pictures is from the one that is given them as `predict` cleans them."""
    assert card.preprocessing.cleaning
    differences = []
    for probe in (_probes(card, 5, margin=7) * 255).to(torch.uint8).numpy():
        modalities = np.split(probe.transpose(1, 2, 0), len(probe) // 3, axis=2)
        cleaned = np.dstack([card.preprocessing.cleaning.apply(each) for each in modalities]).transpose(2, 0, 1)
        ours = uncleaned.run(None, {"images": cleaned[None] / np.float32(255)})[0]
        theirs = whole.run(None, {"images": probe[None] / np.float32(255)})[0]
        differences.append(np.quantile(np.abs(theirs - ours), 0.999) / max(1, np.abs(ours).max()))
    return float(np.median(differences))


def _metadata(model: Model) -> dict[str, str]:
    card, preprocessing = model.card, model.card.preprocessing
    if preprocessing.takes_scans:
        values, (before, after) = preprocessing.describe_voxels(), model.task.geometry.steps_in_words()
        after = [*after, *model.task.output.steps_after()]
    else:
        values, before = preprocessing.describe_pixels(), ["Give the picture at its own size."]
        if sources := preprocessing.sources:
            usual = "×".join(f"{side:.0f}" for side in sources.sides[::-1])
            before.append(f"The sources were about {usual} pixels: first tile or shrink one that is far larger.")
        after = _without(card, RemoveSmall, DropUnsure).make_task().output.steps_after()
    return {
        "format_version": "1",
        "task": card.task,
        "classes": json.dumps(card.classes),
        "size": str(preprocessing.size),
        "input": values,
        "resize": " ".join(before),
        "input_shape": json.dumps(["batch", *card.architecture.input_shape]),
        "steps_before": json.dumps([values, *before]),  # these two name all that the graph lacks
        "steps_after": json.dumps(after),
        "steps": json.dumps([step.model_dump() for step in card.steps]),
        "preprocessing": preprocessing.model_dump_json(),
        "temperature": str(model.task.temperature),  # it is inside the graph
        **model.task.output.metadata(),
        **({"mirrored": "inside the graph"} if model.module.mirror_axis else {}),
        **({"review_below": str(card.review.below)} if card.review else {}),
        **({"verdict": str(card.verdict), "works": json.dumps(card.verdict.score.works)} if card.verdict else {}),
    }
