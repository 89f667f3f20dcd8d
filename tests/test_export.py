import csv
import io
import json
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import tifffile
import torch
from made_up import ROOT, TINY_UNET, blobs, pixels, random_for, save
from PIL import Image
from scipy import ndimage

import farfield
from farfield.data.inputs import find_samples
from farfield.models.predictor import PredictorOutput
from farfield.pipeline import export
from farfield.pipeline.card import ModelCard
from farfield.pipeline.model import Model
from farfield.tasks.steps import CloserLook, DropUnsure, Mirror, RemoveSmall


def example(*arguments):
    with patch.object(sys, "argv", ["", *map(str, arguments)]), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples/onnx_predict.py"))
    return printed.getvalue().splitlines()


def changed(model, file, out, **preprocessing):
    """The model and a copy of its file, under other rules that lie outside the graph."""
    rules = model.card.preprocessing.model_copy(update=preprocessing)
    model, content = Model(model.card.model_copy(update={"preprocessing": rules}), model.module), onnx.load(file)
    onnx.helper.set_model_props(content, export._metadata(model))
    onnx.save(content, out)
    return model


def around_colours(model, steps, windows):
    """The segmenter's rules around a network whose answer depends on a pixel's colour and its place in the window."""
    rules = model.card.preprocessing
    rules = rules.model_copy(update={"windows": rules.windows.model_copy(update=windows), "sources": None})
    card = model.card.model_copy(update={"preprocessing": rules, "steps": steps, "classes": list("abc")})
    slope = np.linspace(0, 1, 3 * 22 * 22, dtype=np.float32).reshape(3, 22, 22) ** 2
    networks = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[n, 3, 22, 22] images) => (float[n, 3, 22, 22] probabilities) <float steep = {9}>
        { a = Mul(images, steep)  b = Add(a, slope)  probabilities = Softmax<axis = 1>(b) }""")
    networks.graph.initializer.append(onnx.numpy_helper.from_array(slope, "slope"))

    def read(images):
        return PredictorOutput((9 * images + torch.from_numpy(slope)).softmax(1), *[images[:, 0, 0]] * 2)

    predictor = SimpleNamespace(read=read, first=SimpleNamespace(architecture=SimpleNamespace(classes=3, outputs=3)))
    return Model(card, predictor), onnxruntime.InferenceSession(export._content(networks, card))


@pytest.fixture(scope="module")
def exported(classifier, tmp_path_factory):
    """Its weights count as so large that torch would save them in a second file."""
    file = tmp_path_factory.mktemp("exported") / "model.onnx"
    with patch("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1):
        farfield.export(classifier, out=file)
    return file


@pytest.fixture(scope="module")
def segmenter(masked_pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    model = farfield.load(farfield.train(masked_pictures, out=folder, **TINY_UNET | {"steps": 40, "size": 22}))
    card = model.card.model_copy(update={"steps": [Mirror(), RemoveSmall()]})
    model = Model(card, card.make_task().predictor(list(model.module.networks)).eval())
    farfield.export(model, out=folder / "model.onnx")
    return model, folder / "model.onnx"


def test_the_export_is_one_file_with_the_verdict_and_no_path(exported, classifier, segmenter):
    assert {file.name for file in exported.parent.iterdir()} == {"model.onnx", ".farfield-written"}
    content = onnx.load(exported, load_external_data=False)
    assert content.graph.initializer and not any(each.external_data for each in content.graph.initializer)
    assert not {"DFT", "Cos", "Sin"} & {node.op_type for node in content.graph.node}
    metadata, verdict = (
        {each.key: each.value for each in content.metadata_props},
        farfield.load(classifier).card.verdict,
    )
    assert (metadata["verdict"], json.loads(metadata["works"])) == (str(verdict), verdict.score.works)
    places = [Path(farfield.__file__).parent, Path(torch.__file__).parent, classifier.parent.parent, ".py"]
    for file in (exported, segmenter[1]):
        assert [place for place in places if str(place).encode() in file.read_bytes()] == []


def test_weights_that_no_onnx_file_holds_are_refused(classifier, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(export, "MOST_BYTES", 1000)
    done = cli("export", classifier, "--out", tmp_path / "model.onnx")
    assert done.status == 2 and "deploy its folder" in done.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("rules", [{}, {"white": 4095}, {"white": 4095, "own_scale": True}])
def test_the_example_classifies_as_predict_does(rules, exported, classifier, tmp_path):
    model = changed(farfield.load(classifier), exported, tmp_path / "model.onnx", **rules)
    picture = pixels("c", 1, 0, size=50)
    grey = picture[..., 0]
    forms = [picture, picture[:32, :32], picture[:20], picture[..., [0, 1, 2, 0]], grey]
    forms += [grey * np.uint16(factor) for factor in (16, 24, 257)]
    paths = [save(tmp_path / f"{n}.png", form) for n, form in enumerate(forms)] + [save(tmp_path / "a.jpg", picture)]
    paths += [save(tmp_path / f"{n}.tif", (grey * n).astype(np.float32)) for n in (1 / 255, 1.0, 9.0)]
    rows = csv.reader(example(tmp_path / "model.onnx", *paths))
    for (_, label, confidence), ours in zip(rows, model.predict(paths), strict=True):
        assert (label, float(confidence)) == (ours.label, pytest.approx(ours.confidence, abs=1e-3)), ours.path


def test_the_example_segments_as_predict_does(segmenter, tmp_path):
    images = [blobs("new", shape=shape)[0] for shape in ((22, 22), (17, 40), (45, 31))]
    paths = [save(tmp_path / f"{number}.png", image) for number, image in enumerate(images)]
    for file, ours in zip(example(segmenter[1], *paths), segmenter[0].predict(paths), strict=True):
        assert ours.mask.any() and np.array_equal(Image.open(file), ours.mask)


@pytest.mark.parametrize(
    ("windows", "steps"),
    [
        ({}, []),
        ({"scale": 0.7}, [RemoveSmall(share=0.3)]),
        ({"scale": 1.5}, [RemoveSmall(share=0.3, across_classes=True)]),
        ({"whole": True}, []),
        ({"whole": True}, [CloserLook(), RemoveSmall(), DropUnsure(confidence=0.1)]),
        ({"whole": True}, [DropUnsure(confidence=1.1)]),
    ],
)
def test_the_graph_cuts_blends_and_cleans_as_predict_does(windows, steps, segmenter):
    model, session = around_colours(segmenter[0], steps, windows)
    for shape in ((1, 1), (9, 70), (23, 22), (55, 38), (96, 120), (150, 41)):
        random = random_for(shape)
        batch = ndimage.gaussian_filter(random.normal(size=(3, *shape, 3)), (0, 2, 2, 0)) * 300 + 100
        batch[0, shape[0] // 4 :, :, 0] = batch[0, :, shape[1] // 3 :, 0] = batch[1, ..., 0] = 255  # little; nothing
        batch = batch.clip(0, 255).astype(np.uint8)
        (theirs,) = session.run(None, {"images": batch.transpose(0, 3, 1, 2) / np.float32(255)})
        samples, _ = find_samples(batch, model.card.preprocessing)
        for (_, _, ours), probabilities in zip(model.answers(samples, []), theirs, strict=True):
            assert np.array_equal(probabilities.argmax(0), ours.values[0]), shape
            np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)


def test_a_window_that_the_caller_cut_is_not_scaled_again(segmenter):
    model, session = around_colours(segmenter[0], [], {"scale": 0.5})
    windows = torch.rand(2, 3, 22, 22)
    expected = model.module.read(windows).probabilities
    np.testing.assert_allclose(session.run(None, {"images": windows.numpy()})[0], expected, atol=1e-6)


def test_the_example_refuses_what_it_would_read_otherwise(segmenter, tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", blobs("new")[0] * np.uint16(16))
    with pytest.raises(SystemExit, match="deep colour"):
        example(segmenter[1], tmp_path / "deep.tif")
    changed(*segmenter, tmp_path / "scans.onnx", spacing=(1, 1))
    with pytest.raises(SystemExit, match="takes scans"):
        example(tmp_path / "scans.onnx", tmp_path / "deep.tif")


def test_a_file_that_disagrees_is_not_written(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda self, names, feed: [np.zeros(1)])
    with pytest.raises(farfield.RunError, match="differs from PyTorch"):
        farfield.export(segmenter[0], out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [[CloserLook()], [RemoveSmall(share=0.5)]])
def test_the_check_notices_a_graph_that_lacks_a_step(steps, segmenter, monkeypatch):
    def probes(card, count, margin):
        """A green and a smaller one on red."""
        images = torch.zeros(count, 3, 22 + margin, 22 + margin)
        images[:, 1, 4:10, 4:10] = images[:, 1, 20:22, 20:22] = 1
        images[:, 0] = 1 - images[:, 1]
        return images

    monkeypatch.setattr(export, "_probes", probes)
    model, right = around_colours(segmenter[0], steps, {"whole": True})
    wrong = around_colours(segmenter[0], [], {"whole": True})[1]
    assert export._difference_with_steps(right, model) < export.TOLERANCE < export._difference_with_steps(wrong, model)


@pytest.mark.parametrize("shape", [(1, 1), (32, 77), (20, 32), (64, 64), (50, 50), (301, 17), (480, 640)])
def test_the_graph_resizes_as_pillow_does_within_a_grey_level(shape, classifier):
    networks = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[n, 3, 32, 32] images) => (float[n, k] pixels) { pixels = Flatten(images) }""")
    session = onnxruntime.InferenceSession(export._content(networks, ModelCard.read(classifier / "model.json")))
    picture = random_for(shape).integers(256, size=(*shape, 3), dtype=np.uint8)
    ((ours,),) = session.run(None, {"images": picture.transpose(2, 0, 1)[None] / np.float32(255)})
    pillows = np.asarray(Image.fromarray(picture).resize((32, 32), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    differences = np.abs(np.rint(255 * ours) - pillows.ravel())
    tall = shape[0] > 2 * shape[1]  # some versions of Pillow then take their two passes in the other order
    assert differences.max() <= 1 and (tall or differences.mean() < 0.03)
