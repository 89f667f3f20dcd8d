import csv
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from made_up import ROOT, TINY_UNET, blobs, pixels, save

import farfield


def test_pillow_and_onnxruntime_alone_reproduce_predict(classifier, tmp_path, cli):
    assert cli("export", classifier, "--out", tmp_path / "model.onnx").status == 0
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert not {"DFT", "Cos", "Sin"} & {node.op_type for node in graph.node}
    picture = pixels("c", 1, 0, size=50)
    forms = [
        picture,
        picture[:32, :32],
        picture[:20],
        picture[..., 0],
        picture[..., 0] * np.uint16(257),
        picture[..., [0, 1, 2, 0]],
    ]
    paths = [save(tmp_path / f"{n}.png", form) for n, form in enumerate(forms)] + [save(tmp_path / "6.jpg", picture)]
    for some in (paths[:1], paths):
        command = [sys.executable, ROOT / "examples/onnx_predict.py", tmp_path / "model.onnx", *some]
        rows = csv.reader(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines())
        for (_, label, confidence), ours in zip(rows, farfield.load(classifier).predict(some), strict=True):
            assert (label, float(confidence)) == (ours.label, pytest.approx(ours.confidence, abs=1e-4))


def test_a_segmenter_exports_and_a_file_that_disagrees_is_not_left(masked_pictures, tmp_path, monkeypatch):
    model = farfield.train(masked_pictures, out=tmp_path / "run", **TINY_UNET | {"steps": 40, "size": 22})
    farfield.export(model, out=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["0", "255"]
    image = blobs("new", shape=(22, 22))[0]
    probabilities = session.run(None, {"images": image.transpose(2, 0, 1)[None] / np.float32(255)})[0]
    mask = farfield.load(model).predict(save(tmp_path / "a.png", image))[0].mask
    assert mask.any() and np.array_equal(probabilities[0].argmax(0) * 255, mask)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda self, names, feed: [np.zeros(1)])
    with pytest.raises(farfield.RunError, match="differs from PyTorch"):
        farfield.export(model, out=tmp_path / "bad/model.onnx")
    assert not list((tmp_path / "bad").iterdir())
