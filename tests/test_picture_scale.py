"""Pictures of another size than the sources: wider fields, finer photographs, and very large ones."""

import numpy as np
import pytest
import tifffile
from made_up import FLOAT32, TINY_UNET, read_json, save, with_settings
from PIL import Image
from test_objects import discs, task_and_entries

import farfield
from farfield.geometry import windows
from farfield.metrics import dice

WHOLE = with_settings(TINY_UNET, {"model.whole": True})


def write(root, pairs):
    for number, (image, numbered) in enumerate(pairs):
        save(root / f"images/{number}.png", image)
        save(root / f"masks/{number}.png", numbered.clip(0, 1))
    return root


def mosaic(side, *keys):
    tiles = [[discs(*keys, row, column) for column in range(side)] for row in range(side)]
    return [np.concatenate([np.concatenate([tile[kind] for tile in row], 1) for row in tiles]) for kind in (0, 1)]


def enlarged(image, numbered, times=4):
    size = [times * side for side in numbered.shape[::-1]]
    return np.asarray(Image.fromarray(image).resize(size)), np.kron(numbered, np.ones((times, times), np.uint8))


@pytest.fixture(scope="module", params=[True, False], ids=["whole", "windows"])
def segmenter(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("scale")
    data, options = write(root / "data", (discs(n) for n in range(12))), WHOLE if request.param else TINY_UNET
    return farfield.train(data, out=root / "run", **options | {"steps": 50, "size": 32})


def score(model, image, numbered):
    (prediction,) = model.predict(image)
    return dice(prediction.mask, numbered.clip(0, 1))


def test_a_mosaic_and_an_enlargement_score_as_their_picture_and_are_named(segmenter, capsys, tmp_path):
    model = farfield.load(segmenter)
    usual = score(model, *discs("new"))
    assert usual > 0.85 and "far larger" not in capsys.readouterr().err
    for pair, words in ((mosaic(5), "a wider field"), (enlarged(*discs("new")), "a finer photograph")):
        assert score(model, *pair) == pytest.approx(usual, abs=0.05)
        assert f"looks like {words}" in capsys.readouterr().err
        assert farfield.evaluate(model, write(tmp_path / words, [pair]))["dice"] == pytest.approx(usual, abs=0.05)
        assert f"looks like {words}" in capsys.readouterr().err


def test_a_setting_settles_the_scale(segmenter):
    usual, pair = score(farfield.load(segmenter), *discs("new")), enlarged(*mosaic(6), 2)
    assert score(farfield.load(segmenter, settings={"data.scale": 2}), *pair) == pytest.approx(usual, abs=0.05)
    assert score(farfield.load(segmenter, settings={"data.scale": "finer"}), *pair) < usual - 0.1
    with pytest.raises(farfield.InputError, match=r"data\.scale"):
        farfield.load(segmenter, settings={"data.scales": 2})


def test_bands_give_the_mask_of_one_pass(segmenter, monkeypatch, tmp_path):
    model, pairs = farfield.load(segmenter), [mosaic(4), enlarged(*discs("new"))]
    expected, data = model.predict([image for image, _ in pairs]), write(tmp_path, pairs)
    before = farfield.evaluate(model, data)["dice"]
    monkeypatch.setattr(windows, "VALUES_AT_ONCE", 30_000)
    for ours, theirs in zip(model.predict([image for image, _ in pairs]), expected, strict=True):
        assert dice(ours.mask, theirs.mask) > 0.97
    assert farfield.evaluate(model, data)["dice"] == pytest.approx(before, abs=0.01)


def test_declared_pixel_sizes_decide_before_the_looks(tmp_path):
    def write_tiff(path, image, per_micrometre):
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, image, imagej=True, resolution=(per_micrometre,) * 2, metadata={"unit": "um"})

    for name, per_micrometre in (("a", 2), ("b", 2), ("c", 6), ("d", 2000)):
        write_tiff(tmp_path / f"images/{name}.tif", discs(name)[0], per_micrometre)
        save(tmp_path / f"masks/{name}.png", discs(name)[1].clip(0, 1))
    write_tiff(tmp_path / "images/e.tif", discs("e")[0], 2)
    save(tmp_path / "masks/e.png", discs("e")[1].clip(0, 1))
    task, entries = task_and_entries(tmp_path)
    zooms = [task.preprocessing.zoom(entry.info, "")[0] for entry in entries]
    assert zooms == pytest.approx([1, 1, 1 / 3, 1, 1])  # the fourth has a wrong unit


def test_an_older_model_answers_as_it_did_and_asks_for_the_scale(tmp_path, capsys):
    model = farfield.load(farfield.train(write(tmp_path / "data", map(discs, range(4))), out=tmp_path / "run", **WHOLE))
    model.card.preprocessing.sources, image = None, np.tile(discs(0)[0], (1, 17, 1))
    (unasked,) = model.predict(image)
    assert "--set data.scale=wider" in capsys.readouterr().err
    (told,) = farfield.load(tmp_path / "run", settings={"data.scale": "finer"}).predict(image)
    assert np.array_equal(unasked.mask, told.mask)


def test_a_decoder_learns_large_pictures_in_tiles(tmp_path):
    data = write(tmp_path / "data", [mosaic(3, n) for n in range(3)])
    settings = FLOAT32 | {"decoder.steps": 40, "train.views": 0}
    options = {"preset": "frozen", "method": "decoder", "backbone": "tiny", "size": 48, "settings": settings}
    model = farfield.train(data, out=tmp_path / "run", device="cpu", **options)
    assert not read_json(model / "model.json")["preprocessing"]["windows"]["whole"]
    assert score(farfield.load(model), *mosaic(3, "new")) > 0.85
