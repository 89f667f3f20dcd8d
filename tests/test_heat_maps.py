"""Heat maps lie where the evidence was drawn, for each kind of network and answer."""

import csv
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from made_up import TINY, random_for, save, save_scan, with_settings
from PIL import Image
from scipy import ndimage
from torch import nn

import farfield
from farfield.models.architecture import Architecture
from farfield.models.attribution import evidence
from farfield.models.network import Network

OPTIONS = TINY | {"steps": 50, "batch_size": 16, "target": "b", "method": "erm"}
UP = torch.tensor([[1.0]])


def manifest(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def peak(heat):
    return np.array(np.unravel_index(heat.argmax(), heat.shape))


def network(builder=None, **changes):
    fields = {"dense": False, "backbone": "own" if builder else "tiny", "size": 64, "channels": 3, "classes": 1}
    fields |= {"head": "linear", "normalize": "fixed", "mean": (0,) * 3, "std": (1,) * 3}
    return Network(Architecture(**fields | changes), builder=builder).eval()


def small():
    """It sees only a few pixels at a time, so its evidence cannot stray from a mark."""
    return nn.Sequential(nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()))


def test_with_mean_pooling_it_is_the_class_activation_map_less_its_mean():
    tiny, image = network(small), torch.rand(1, 3, 64, 64)
    activation = torch.einsum("nchw,c->nhw", tiny(image).maps, tiny.head.weight[0]).detach()
    expected = nn.functional.interpolate((activation - activation.mean())[None], 64, mode="bilinear")[0, 0]
    expected = ndimage.gaussian_filter(expected.numpy(), 2, mode="mirror", radius=6)
    np.testing.assert_allclose(evidence([tiny], image, UP)[0, 0], expected, atol=1e-3 * abs(expected).max())


def red_finder():
    """One stage, in whose first channel red shows."""
    body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True))
    body[0].weight.data, body[0].bias.data = torch.eye(3)[..., None, None], torch.zeros(3)
    return body


@pytest.mark.parametrize(
    "changes",
    [
        {"frozen": True},
        {"crop": "centre"},
        {"frozen": True, "crop": "object", "side": 32},
        {"frozen": True, "pooling": "stages", "side": 32},
        {"builder": lambda: nn.AdaptiveAvgPool2d(1)},
    ],
)
def test_the_peak_is_put_back_where_the_mark_is(changes):
    finder = network(**{"builder": red_finder} | changes)
    finder.head.weight.data = torch.eye(1, finder.width)
    image = torch.tensor([0.1, 0.5, 0.3]).view(1, 3, 1, 1).repeat(1, 1, 64, 64)
    image[0, 0, 8:14, 46:52] = 0.45
    heat = evidence([finder, finder], image, UP)[0, 0].numpy()
    assert abs(peak(heat) - (10.5, 48.5)).max() <= 1.5


def test_a_transformer_that_reads_only_its_class_token_has_heat():
    assert evidence([network(backbone="test_vit", frozen=True)], torch.rand(1, 3, 64, 64), UP).std() > 0


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Oblong pictures, with the corner of a red and of a blue square where they have one."""
    root, rows = tmp_path_factory.mktemp("marked"), []
    for site in "ab":
        for number in range(32):
            random = random_for(site, number)
            image = random.normal(80, 5, (48, 96, 3))
            corners = {"red": (random.integers(36), random.integers(24)), "blue": (random.integers(36), 72)}
            corners = {name: corners[name] for name, there in (("red", number % 2), ("blue", number // 2 % 2)) if there}
            for name, (top, left) in corners.items():
                image[top : top + 12, left : left + 24, 0 if name == "red" else 2] += 150
            rows.append((save(root / site / f"{number}.png", image.astype(np.uint8)), site, corners))
    return root, rows


@pytest.mark.parametrize(
    ("column", "answer", "maps"),
    [
        ("label", lambda found: "red" if "red" in found else "none", {"red": "red"}),
        ("label", ";".join, {"red": "red", "blue": "blue"}),
        ("value", lambda found: 5 * ("blue" in found), {"value": "blue"}),
    ],
)
def test_each_answer_is_traced_to_its_mark(column, answer, maps, marked, tmp_path):
    _, rows = marked
    data = manifest(tmp_path / "data.csv", [("path", "domain", column), *((p, s, answer(c)) for p, s, c in rows)])
    model = farfield.train(data, out=tmp_path / "run", network=small, **with_settings(OPTIONS, {"optimizer.lr": 0.03}))
    model = farfield.load(model, network=small)
    both = rows[35::4]
    for (_, _, corners), found in zip(both, model.explain([row[0] for row in both]), strict=True):
        assert found.values.keys() == found.pictures.keys() == maps.keys()
        for name, heat in found.values.items():
            assert heat.shape == (48, 96) and heat.min() == 0 and heat.max() == 1
            assert (abs(peak(heat) - corners[maps[name]] - (6, 12)) <= (7, 14)).all()

    predict = partial(farfield.predict, model, [rows[3][0], rows[35][0]], out=tmp_path / "answers.csv")
    predict(explain=tmp_path / "heat")
    predict(explain=tmp_path / "heat")  # it knows its own files
    assert Image.open(tmp_path / "heat/b/3.png").size == (448 * len(maps), 224)
    with pytest.raises(farfield.InputError, match="would overwrite the input"):
        predict(explain=marked[0], overwrite=True)


def test_a_scan_gets_its_heat_on_its_own_grid(tmp_path, cli):
    rows, flipped = [], np.diag([-1, 1, 3, 1.0])
    for site in "ab":
        for number in range(16):
            volume = np.zeros((16, 16, 8), np.float32)
            volume[1:-1, 1:-1] = random_for(site, number).normal(100, 6, (14, 14, 8))
            volume[2:7, 9:14, 2 + number // 4] += 120 * (number % 2)
            rows.append(
                (save_scan(tmp_path / f"{site}{number}.nii", volume, flipped), site, ["none", "ill"][number % 2])
            )
    data = manifest(tmp_path / "scans.csv", [("path", "domain", "label"), *rows])
    options = with_settings(OPTIONS | {"size": 32, "batch_size": 4}, {"model.slices": 8})
    model = farfield.train(data, out=tmp_path / "run", **options)
    cli("predict", model, rows[-1][0], "--out", tmp_path / "answers.csv", "--explain", tmp_path / "heat")
    heat = nib.load(tmp_path / "heat/b15.nii.gz")
    assert (heat.affine == flipped).all() and (abs(peak(heat.get_fdata()) - (4, 11, 5)) <= (3, 3, 0)).all()
    assert Image.open(tmp_path / "heat/b15.png").size == (3 * 448, 448)


def test_a_segmenter_has_none(scan_segmenter, scans):
    with pytest.raises(farfield.InputError, match="one answer a sample"):
        farfield.load(scan_segmenter).explain(scans)
