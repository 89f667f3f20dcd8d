import shutil
import struct
import zlib

import numpy as np
import pytest
from made_up import TINY, TINY_FLAGS, pixels, read_json, read_rows, save, weights
from PIL import Image

import farfield
from farfield.data.cache import cached
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoding, decode
from farfield.formats.intensity import Scale

RGB = pixels("a", 0, 0)[:, :20]
GREY = RGB[..., 0]


def decoded(path, white=65535):
    return decode(Sample("", (path,)), Decoding(None, Scale(white=white))).arrays["image"][0]


def turned(picture, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save(path, np.rot90(picture), exif=exif)


def test_modes_are_converted(tmp_path):
    palette = Image.fromarray(RGB).quantize(16)
    cases = {
        "grey.png": (GREY, np.dstack([GREY] * 3)),
        "bits.png": (GREY > 120, np.dstack([GREY > 120] * 3) * 255),
        "palette.png": (palette, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        "cmyk.tif": (Image.frombytes("CMYK", (20, 32), np.dstack([255 - RGB, 0 * GREY]).tobytes()), RGB),
        "deep.png": (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
        "float.tif": (GREY.astype(np.float32) / 255, np.dstack([GREY] * 3)),
    }
    for name, (saved, expected) in cases.items():
        assert np.array_equal(decoded(save(tmp_path / name, saved)), expected), name


def test_transparency_is_laid_on_white(tmp_path):
    alpha = np.where(GREY > 120, 255, 0).astype(np.uint8)
    seen = decoded(save(tmp_path / "a.png", np.dstack([RGB * (alpha > 0)[..., None], alpha])))
    assert np.array_equal(seen, np.where(alpha[..., None], RGB, 255))


def test_exif_rotation_is_applied_and_the_mask_checked_against_the_result(tmp_path):
    picture = turned(RGB, tmp_path / "a.png")
    assert np.array_equal(decoded(picture), RGB)
    sideways = save(tmp_path / "mask.png", np.rot90(GREY > 120))
    with pytest.raises(farfield.InputError, match=r"mask\.png is 32×20 but .*a\.png is 20×32"):
        decode(Sample("", (picture,), mask=sideways), Decoding(None))


def test_twelve_bit_data_is_scaled_by_a_rule_from_the_sources_alone(tmp_path):
    for domain in "abc":
        for kind in range(2):
            for number in range(3):
                grey = pixels(domain, kind, number)[..., 0]
                grey[0, 0] = 255
                deep = np.rint(grey * ((65535 if domain == "c" else 4095) / 255)).astype(np.uint16)
                save(tmp_path / f"8/{domain}/{kind}/{number}.png", grey)
                save(tmp_path / f"12/{domain}/{kind}/{number}.png", deep)
    models = [farfield.train(tmp_path / bits, out=tmp_path / f"run{bits}", target="c", **TINY) for bits in ("8", "12")]
    assert weights(models[0]) == weights(models[1])
    assert [read_json(model / "model.json")["preprocessing"]["white"] for model in models] == [65535, 4095]
    brighter, plain = (decoded(tmp_path / bits / "c/0/0.png", white=4095) for bits in ("12", "8"))
    assert np.array_equal(brighter, plain)


def test_a_picture_above_the_limit_is_refused_from_its_header(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    for side in (9_000, 60_000):
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
        with pytest.raises(farfield.InputError, match=r"huge\.png has more than 80,000,000 pixels"):
            decoded(tmp_path / "huge.png")


@pytest.fixture
def damaged(pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    cut = save(data / "a/cat/cut.jpg", pixels("a", 0, 99, size=128))
    cut.write_bytes(cut.read_bytes()[:-800])
    Image.open(cut).verify()
    (data / "c/dog/empty.png").touch()
    return data


def test_bad_files_stop_training_unless_skipped_and_then_are_recorded(damaged, pictures, tmp_path, cli):
    stopped = cli("train", damaged, "--out", tmp_path / "run", *TINY_FLAGS)
    assert stopped.status == 2 and not (tmp_path / "run").exists()
    assert all(word in stopped.err for word in ("cut.jpg", "empty.png", "--skip-bad"))
    assert cli("train", damaged, "--out", tmp_path / "run", "--skip-bad", *TINY_FLAGS).status == 0
    assert len(read_json(tmp_path / "run/run.json")["skipped"]) == 2
    assert weights(tmp_path / "run/model") == weights(farfield.train(pictures, out=tmp_path / "clean", **TINY))


def test_predict_does_the_good_files_and_exits_2(damaged, classifier, tmp_path, cli):
    result = cli("predict", classifier, damaged, tmp_path / "gone.png", "--out", tmp_path / "out.csv")
    assert result.status == 2 and all(name in result.err for name in ("cut.jpg", "empty.png", "gone.png"))
    assert len(read_rows(tmp_path / "out.csv")) == 48


def test_predict_tells_a_note_on_many_pictures_once(classifier, tmp_path, capsys):
    for number in range(5):
        values = np.full((16, 16), 0.5, np.float32)
        values[number] = np.nan
        Image.fromarray(values).save(tmp_path / f"{number}.tif")
    farfield.load(classifier, device="cpu").predict(tmp_path)
    told = " ".join(capsys.readouterr().err.split())
    assert told.count("without a value") == 1 and "and 2 more: has pixels without a value" in told


def test_the_cache_decodes_once_and_notices_a_changed_file(tmp_path, monkeypatch):
    sample = Sample("", (save(tmp_path / "a.bmp", RGB),))
    first = cached(sample, Decoding(None))
    with monkeypatch.context() as patch:
        patch.setattr("farfield.data.cache.decode", None)
        assert cached(sample, Decoding(None)) == first
    shutil.copystat(tmp_path / "a.bmp", save(tmp_path / "b.bmp", 255 - RGB))
    (tmp_path / "b.bmp").replace(tmp_path / "a.bmp")  # the same size and time of change
    assert np.array_equal(cached(sample, Decoding(None)).read()[0], 255 - RGB)
