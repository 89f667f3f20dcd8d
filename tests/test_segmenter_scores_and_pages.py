"""What a clinician reads: each class's scores, volumes, overlays and the page."""

import io

import numpy as np
import pytest
import torch
from made_up import random_for, read_json, read_rows, scan
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from PIL import Image
from scipy import ndimage

import farfield
from farfield.automl import portfolio
from farfield.automl.final_model import steps_that_gain
from farfield.data.preprocessing import Preprocessing
from farfield.display.outlines import Outlines
from farfield.display.pictures import PREDICTION, REFERENCE, SIDE, overlay
from farfield.formats.mask_values import MaskCoding
from farfield.metrics.segmentation import class_scores
from farfield.models.predictor import PredictorOutput
from farfield.tasks import Segmentation
from farfield.tasks.segmentation.task import without_small_objects
from farfield.tasks.steps import CloserLook, DropUnsure, Mirror, RemoveSmall


@pytest.mark.parametrize(("shape", "spacing"), [((12, 20, 18), (3.0, 0.7, 1.1)), ((1, 40, 30), (1.0, 1.0, 1.0))])
def test_surface_scores_agree_with_monai(shape, spacing):
    found, true = (ndimage.gaussian_filter(random_for(name).normal(size=shape), 2) > 0.02 for name in "ab")
    ours, given = (
        class_scores(found, true, spacing),
        [torch.from_numpy(each.squeeze())[None, None] for each in (found, true)],
    )
    options = {"include_background": True, "spacing": list(spacing[shape[0] == 1 :])}
    assert ours["h95"] == pytest.approx(compute_hausdorff_distance(*given, percentile=95, **options).item(), rel=1e-4)
    assert ours["surface_dice"] == pytest.approx(compute_surface_dice(*given, [2.0], **options).item(), rel=1e-4)


def test_a_missed_class_scores_zero_and_an_absent_one_is_undefined():
    empty, full = np.zeros((2, 3, 3), bool), np.ones((2, 3, 3), bool)
    assert class_scores(empty, full, (1, 1, 1)) == pytest.approx(
        {"dice": 0, "surface_dice": 0, "h95": np.nan}, nan_ok=True
    )
    assert np.isnan(list(class_scores(empty, empty, (1, 1, 1)).values())).all()


def test_an_overlay_has_outlines_and_leaves_the_inside_visible():
    reference, prediction = np.zeros((2, 8, 8), int)
    reference[1:4, 1:4], prediction[4:7, 4:7] = 1, 1
    outlines = (Outlines(each[None], ["", "a"]) for each in (prediction, reference))
    drawn = Image.open(io.BytesIO(overlay(np.full((8, 8, 3), 90, np.uint8), *outlines, ["x" * 200])))
    pixels, cell = np.asarray(drawn)[-SIDE:], SIDE // 8
    assert [tuple(pixels[row, row]) for row in (cell, 2 * cell, 4 * cell, 5 * cell)] == [
        REFERENCE,
        (90,) * 3,
        PREDICTION,
        (90,) * 3,
    ]


def test_volumes_are_in_millilitres_and_the_page_lists_every_case(scans, scan_segmenter, tmp_path, cli):
    subject = scans / "training/Utrecht/0"
    farfield.predict(scan_segmenter, subject, out=tmp_path / "masks")
    (prediction,) = farfield.load(scan_segmenter).predict(subject)
    (row,) = read_rows(tmp_path / "masks/volumes.csv")
    assert (
        float(row["ml"]) == pytest.approx(prediction.mask.sum() * 3 / 1000) == prediction.volumes["1"]
        and prediction.mask.any()
    )

    shown = cli("evaluate", scan_segmenter, scans, "--target", "Utrecht", "--out", tmp_path / "scores").out
    first = read_rows(tmp_path / "scores/samples.csv")[0]
    assert float(first["reference_ml/1"]) == pytest.approx((scan("Utrecht", 0)[1] == 1).sum() * 3 / 1000)
    page = (tmp_path / "scores/report.html").read_text("utf-8")
    assert all(title in shown for title in ("Surface Dice", "H95 (mm)", "True (ml)", "Lesion F1", "AVD is the error"))
    assert all(f"training/Utrecht/{number}<" in page for number in range(3))
    assert farfield.load(scan_segmenter).task.output.in_words(prediction).startswith("foreground: ")


def test_objects_far_smaller_than_the_largest_are_removed():
    mask = np.zeros((1, 12, 12), np.int16)
    mask[0, :5, :4], mask[0, 5, 4], mask[0, 8, :3], mask[0, 11, 10:] = 1, 2, 1, 2  # 21 joined at a corner, 3 and 2
    expected = mask.copy()
    expected[0, 11] = 0
    assert np.array_equal(without_small_objects(mask, RemoveSmall(across_classes=True)), expected)
    assert np.array_equal(without_small_objects(mask, RemoveSmall()), mask)  # the small class has objects of 1 and 2
    mask[0, 8, 1:3] = 0
    assert without_small_objects(mask, RemoveSmall()).sum() == mask.sum() - 1


@pytest.mark.parametrize(("foreground", "kept"), [([0.6, 0.9], 0), ([0.7, 0.95], 2)])
def test_a_mask_is_emptied_if_its_foreground_is_unsure_on_average(foreground, kept):
    found = torch.tensor([[*foreground, 0.4, 0.0]])
    task = Segmentation(["0", "1"], Preprocessing(size=32, masks=MaskCoding(values=(0, 1))), [DropUnsure()])
    output = PredictorOutput(torch.stack([1 - found, found]), torch.zeros(1), torch.zeros(1))
    assert task.answer([output]).values.sum() == kept


SMALL = {"model.size": 32, "train.batch_size": 4, "optimizer.lr": 0.02, "model.widths": [4, 8]}


@pytest.fixture
def brief(monkeypatch):
    listed = [each.model_copy(update={"steps": (20, 40), "fold_steps": 20}) for each in portfolio.all_candidates()]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: listed)
    return {"settings": SMALL | {"model.backbone": "unet"}, "device": "cpu"}


def test_auto_segments_with_a_u_net_and_draws_left_out_samples(brief, masked_pictures, tmp_path):
    found = farfield.auto(masked_pictures, out=tmp_path, target="c", **brief)
    summary, card = read_json(tmp_path / "summary.json"), read_json(found.model / "model.json")
    assert (found.metric, list(summary["sites"]), card["source_domains"]) == ("dice", ["a", "b"], ["a", "b"])
    assert summary["target_score"]["value"] == pytest.approx(
        farfield.evaluate(found.model, masked_pictures, target="c")["dice"]
    )
    assert found.expected > 0.5 and "Every case" in found.path.read_text("utf-8")


def test_a_step_is_kept_only_where_left_out_sites_gained():
    steps = [CloserLook(), Mirror(), RemoveSmall()]
    assert steps_that_gain(steps, {"closer-look": [0, 0], "mirror": [0.01, 0], "remove-small": [0, 0]}) == steps[:2]
    assert not steps_that_gain(steps, {"closer-look": [-0.01, 0], "mirror": [0.2, -0.03], "remove-small": [0, 0]})


def test_without_time_auto_gives_a_segmenter_and_says_what_it_did_not_estimate(
    brief, masked_pictures, tmp_path, capsys
):
    found = farfield.auto(masked_pictures, out=tmp_path, minutes=0.001, **brief)
    assert (found.expected, found.works) == (None, None) and farfield.load(found.model).classes == ["0", "255"]
    assert str(found).startswith("The model is ready, but") and "give --minutes" in " ".join(str(found).split())
    said = " ".join(farfield.check(found.model, masked_pictures / "c/images")["verdict"])
    assert "how well it works is not known" in said
    assert "Learning masks from" in capsys.readouterr().err and "shortcut" not in str(found)  # none can be sought


@pytest.mark.slow
def test_a_decoder_on_a_frozen_backbone_is_scored_as_it_predicts(masked_pictures, tmp_path):
    settings = {"decoder.steps": 80, "train.views": 1}
    options = {"preset": "frozen", "backbone": "tiny", "size": 32, "device": "cpu", "settings": settings}
    model = farfield.train(masked_pictures, out=tmp_path, method="decoder", target="c", **options)
    stored = read_json(tmp_path / "result.json")["estimates"]["test"]["value"]
    assert stored > 0.8 and farfield.evaluate(model, masked_pictures, target="c")["dice"] == pytest.approx(
        stored, abs=0.01
    )
    assert farfield.export(model, out=tmp_path / "model.onnx") < 1e-3
