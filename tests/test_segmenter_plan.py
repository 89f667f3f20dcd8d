import math

import numpy as np
import pytest
from made_up import FLOAT32, read_json, save, save_scan, write_masked_pictures

import farfield
from farfield.data.cache import read_all
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoding, SampleInfo
from farfield.formats.mask_files import MaskSurvey, survey
from farfield.formats.mask_values import MaskCoding
from farfield.tasks.segmentation.plan import has_left_and_right, plan_for

GIGABYTE = 2**30


def planned(shape, *widths, spacing=None, memory=0, fixed=None):
    """For sources of one shape, whose classes are so many pixels wide."""
    values = tuple(range(len(widths) + 1))
    found = MaskSurvey(shares=(), borders=(), widths=(99, *widths))
    info = SampleInfo(digest="", shape=(shape[0], 1, *shape[1:]), spacing=spacing, mask_values=values, survey=found)
    plan = plan_for([info] * 3, MaskCoding(values=values), memory, fixed)
    return {key.partition(".")[2]: value for key, value in plan.items() if key != "augment.scale"}


def holds(plan, **values):
    assert {name: plan.get(name) for name in values} == values


def test_a_width_is_twice_the_area_over_the_outline():
    places = np.zeros((2, 40, 120), np.uint8)
    places[:, 2:4, 10:108], places[:, 10:30, 10:30] = 1, 2
    assert survey(places, (0, 1, 2)).widths[1:] == (2 * 196 / 200, 2 * 400 / 80)


def test_thin_lines_keep_the_resolution_and_a_large_object_gets_the_whole_picture():
    holds(planned((1, 600, 600), 3, 80), whole=False, scale=1, size=64, backbone="unet", widths=[16, 32, 64, 128])
    holds(planned((1, 600, 600), 40), whole=True, size=128, backbone="resnet18", gamma=2)
    holds(planned((1, 600, 600), 7.5), whole=True, size=160)  # 2 pixels of 7.5 in 600
    holds(planned((1, 4000, 4000), 16), whole=False, scale=0.5, size=128, backbone="resnet18")


def test_small_even_scans_are_seen_whole_in_3d_and_thick_slices_with_their_neighbours():
    even = planned((30, 38, 45), 5, 5, spacing=(1, 1, 1))
    holds(even, dimensions=3, slices=32, size=40, columns=48, widths=[8, 16, 32, 64], steps=600, batch_size=2)
    holds(planned((40, 200, 200), 3, spacing=(4, 1, 1)), dimensions=2, slices=3, size=64, spacing=[4, 1, 1])
    holds(planned((40, 200, 200), 3, spacing=(9, 1, 1)), dimensions=2, slices=1, normalize="window")
    deep = planned((40, 200, 200), 3, spacing=(4, 1, 1), memory=24 * GIGABYTE)
    holds(deep, dimensions=3, flat_levels=2, slices=48, size=208, columns=208)


def test_a_large_organ_is_coarsened_on_a_cpu_and_a_gpu_grows_to_the_size_of_nnunet():
    def ct(memory):
        plan = planned((400, 512, 512), 30, spacing=(1, 1, 1), memory=memory)
        return plan, math.prod(plan[side] for side in ("slices", "size", "columns"))

    holds(ct(0)[0], dimensions=3, spacing=[3, 3, 3])
    holds(ct(80 * GIGABYTE)[0], spacing=[1, 1, 1], widths=[32, 64, 128, 256, 320, 320], batch_size=2)
    assert ct(0)[1] <= 100_000 < ct(4 * GIGABYTE)[1] < ct(80 * GIGABYTE)[1] == 128**3


def test_what_is_given_stays_and_the_rest_follows_it():
    def given(**fixed):
        return planned((30, 38, 45), 5, spacing=(1, 1, 1), fixed={f"model.{k}": v for k, v in fixed.items()})

    holds(given(backbone="resnet18"), backbone=None, dimensions=2, slices=3, lr=1e-3)
    holds(given(size=16), size=None, columns=16, widths=[8, 16, 32])
    holds(given(spacing=[1, 2, 2]), spacing=None, size=24, columns=24)


def test_a_plan_is_printed_stored_and_kept_and_never_sees_the_held_out_site(tmp_path, capsys, monkeypatch):
    data = write_masked_pictures(tmp_path / "data", count=3)
    options = {"preset": "planned", "steps": 2, "device": "cpu", "settings": FLOAT32 | {"model.widths": [4, 8]}}
    seen = []
    monkeypatch.setattr(f"{plan_for.__module__}.plan_for", lambda *each: seen.append(each[0]) or plan_for(*each))
    farfield.train(data, out=tmp_path / "run", method="erm", target="c", **options)
    assert [len(infos) for infos in seen] == [6]
    assert "Plan from a, b: model.whole=false model.scale=1.0" in "".join(capsys.readouterr())
    stored = read_json(tmp_path / "run/run.json")["provenance"]["settings"]
    assert stored["plan"].items() <= stored["values"].items() and stored["plan"]["model.size"] == 32
    assert (stored["values"]["model.widths"], stored["values"]["train.steps"]) == ([4, 8], 2)
    assert stored["values"]["augment.rotate"] == 15  # the pictures may have an upright
    assert read_json(tmp_path / "run/model/model.json")["preprocessing"]["size"] == 32
    farfield.train(data, out=tmp_path / "run", method="erm", target="c", **options)
    assert len(seen) == 1
    with pytest.raises(farfield.InputError, match=r"model\.size was 32 and is now 16"):
        farfield.train(data, out=tmp_path / "run", method="erm", target="c", size=16, **options)


def two_squares(first, second):
    """Of the classes 1 and 2, at these corners."""
    mask = np.zeros((32, 32), np.uint8)
    for value, corner in enumerate((first, second), 1):
        if corner is not None:
            mask[corner[0] : corner[0] + 6, corner[1] : corner[1] + 6] = value
    return mask


@pytest.mark.parametrize(
    ("corners", "sided"),
    [
        (lambda n, random: ((10, n), (12, n + 9)), True),  # side by side, wherever the two lie
        (lambda n, random: ((10, 3), None) if n % 2 else (None, (10, 22)), True),  # never both in one mask
        (lambda n, random: ((3, 10), (20, 10)), False),  # one above the other
        (lambda n, random: ((10, 10), (11, 11)), False),  # one over the other
        (lambda n, random: random.integers(26, size=(2, 2)), False),
    ],
)
@pytest.mark.parametrize("scans", [False, True])
def test_classes_that_keep_to_their_sides_are_found(corners, sided, scans, tmp_path):
    samples, random = [], np.random.default_rng(0)
    for number in range(12):
        mask, file = two_squares(*corners(number, random)), tmp_path / f"{number}.{'nii' if scans else 'png'}"
        if scans:  # NIfTI's first axis runs from left to right
            save_scan(file, np.dstack([mask.T] * 3), np.diag([1, 1, 3, 1]))
        else:
            save(file, mask)
        samples.append(Sample(file.name, (file,), mask=file))
    entries, problems = read_all(samples, Decoding(None))
    assert not problems and has_left_and_right(entries, MaskCoding(values=(0, 1, 2))) == sided


def test_a_left_and_a_right_class_are_flipped_only_on_request(tmp_path, capsys):
    lungs = two_squares((8, 4), (8, 18))[:, :28]
    data = write_masked_pictures(tmp_path / "data", domains="ab", count=3, encode=lambda mask: lungs[: len(mask)])
    for name, given, flip in (("usual", {}, 0), ("usual", {}, 0), ("asked", {"augment.flip": 0.5}, 0.5)):
        settings = FLOAT32 | {"model.widths": [4, 8]} | given
        farfield.train(data, out=tmp_path / name, steps=1, size=16, device="cpu", settings=settings)
        assert read_json(tmp_path / name / "run.json")["provenance"]["settings"]["values"]["augment.flip"] == flip
    assert capsys.readouterr().err.count("Nothing is flipped") == 1
