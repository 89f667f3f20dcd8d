"""Results show as tables and pictures in a notebook, and stay the dictionaries and lists that they were."""

import io
import json
import pickle

import numpy as np
from made_up import TINY, write_pictures
from PIL import Image

import farfield
from farfield.display.notebook import PredictionList


def test_scores_predictions_and_the_model_show_as_tables(tmp_path):
    write_pictures(tmp_path / "data", ("a", "r&d"), count=3)
    model = farfield.load(farfield.train(tmp_path / "data", out=tmp_path / "run", target="r&d", **TINY))
    scores = farfield.evaluate(model, tmp_path / "data", target="r&d")
    page = scores._repr_html_()
    assert "<td>r&amp;d</td>" in page and "r&d" not in page and f">{scores['macro_f1']:.0%}<" in page
    assert json.loads(json.dumps(scores))["n"] == scores["n"] and pickle.loads(pickle.dumps(scores)) == scores

    predictions = model.predict(np.zeros((21, 32, 32, 3), np.uint8))
    page = predictions._repr_html_()
    assert page.count("<tr>") == 1 + 20 and "first 20 of 21" in page and f">{predictions[0].label}</td>" in page
    assert "tiny at 32 pixels" in model._repr_html_()
    assert "<p>" in farfield.check(model, tmp_path / "data/a")._repr_html_()


def test_a_mask_shows_as_a_picture_of_its_fullest_slice():
    mask = np.zeros((8, 16, 3), int)
    mask[0, 0, 0], mask[:, 8:, 2] = 7, 7
    prediction = farfield.MaskPrediction("scan.nii", mask, volumes={"7": 1234.5})
    pixels = np.asarray(Image.open(io.BytesIO(prediction._repr_png_())))
    assert pixels.shape == (128, 256, 3) and not pixels[:, :128].any() and pixels[:, 128:].any(axis=-1).all()
    page = PredictionList([prediction])._repr_html_()
    assert "7 1234.5" in page and "data:image/png" in page
