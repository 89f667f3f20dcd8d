"""What `auto`'s heads are made of: the crop, the pooling and least squares."""

import numpy as np
import pytest
import torch
from learners import member
from made_up import TINY, with_settings
from sklearn.linear_model import Ridge

import farfield
from farfield.methods.base import FitContext
from farfield.models.least_squares import least_squares
from farfield.models.object_crop import object_crop
from farfield.models.stage_pooling import pool_stages, pooled_width
from farfield.storage.rows import Rows

RANDOM = np.random.default_rng(0)
DOMAINS, VIEWS = np.repeat([0, 1], [24, 16]), RANDOM.normal(size=(3, 40, 64)).astype("f")


def fitted(views, labels, logits=None, weights=1.0, **settings):
    own, count = member("ridge", classes=3, **settings), len(views)
    rows = views.reshape(-1, 64), np.concatenate([labels] * count), np.tile(DOMAINS, count)
    weights = np.tile(weights * np.ones(40), count)
    logits = logits if logits is None else np.concatenate([logits] * count)
    own.methods[0].fit(FitContext(own.network, *rows, weights, lambda: 0, None, logits, np.tile(np.arange(40), count)))
    return own.network.head.weight.detach().double().numpy(), own.network.head.bias.detach().numpy()


def test_ridge_solves_its_normal_equations_for_each_outputs_known_samples():
    logits, weights = RANDOM.normal(size=(40, 3)), RANDOM.uniform(0.5, 2, 40)
    logits[:10, 1] = logits[:, 2] = np.nan
    weight, bias = fitted(VIEWS, logits, logits, weights)
    for output, rows in enumerate([slice(None), slice(10, None)]):
        views, y, w, sites = VIEWS[:, rows].astype(float), logits[rows, output], weights[rows], DOMAINS[rows]
        w, x, spread = w / w.mean(), views.mean(0), views.std((0, 1))
        same = (sites[:, None] == sites) * w
        centring = np.eye(len(w)) - 0.8 * same / same.sum(1, keepdims=True) - 0.2 * w / w.sum()
        left = (centring @ x).T * w @ (centring @ x) + 4 / 3 * sum((each - x).T * w @ (each - x) for each in views)
        left += 0.7 * 64 * np.diag((spread + 0.1 * spread.mean()) ** 2)
        expected = np.linalg.solve(left, (centring @ x).T * w @ (centring @ y))
        np.testing.assert_allclose(weight[output], expected, atol=1e-4)
        assert bias[output] == pytest.approx(np.average(y - x @ expected, weights=w), abs=1e-4)
    assert not weight[2].any()


@pytest.mark.parametrize("count", [9, 90])
def test_least_squares_is_scikit_learns_with_fewer_rows_than_columns_and_with_more(count):
    random = np.random.default_rng(count)
    inputs, targets, weights = random.normal(size=(count, 20)), random.normal(size=(count, 2)), random.random(count)
    blocks = zip(*(np.array_split(each, 4) for each in (inputs, targets, weights)), strict=True)
    expected = Ridge(0.7, fit_intercept=False).fit(inputs, targets, weights).coef_
    np.testing.assert_allclose(least_squares(blocks, 0.7), expected, atol=1e-4)


def test_rows_on_disk_read_as_the_array_does():
    rows, places = Rows(VIEWS), np.array([100, 3, 3, 41])
    assert rows.shape == (120, 64) and np.array_equal(rows[places], VIEWS.reshape(120, 64)[places])
    assert np.array_equal(rows.only(places)[1:], VIEWS.reshape(120, 64)[places[1:]])


def test_ridge_tells_apart_classes_that_share_no_site_and_never_answers_an_absent_one():
    features = (RANDOM.normal(size=(40, 64)) + 2 * RANDOM.normal(size=(2, 64))[DOMAINS]).astype("f")
    weight, bias = fitted(features[None], 2 * DOMAINS)
    logits = features @ weight.T + bias
    assert np.array_equal(logits.argmax(1), 2 * DOMAINS) and (logits[:, 1] < -100).all()


def disc(row, column, radius):
    rows, columns = torch.meshgrid(*[torch.arange(224) + 0.5] * 2, indexing="ij")
    return 0.8 - 0.6 * (torch.hypot(rows - row, columns - column) < radius).float().expand(1, 3, -1, -1)


def test_the_crop_shows_an_object_alike_wherever_it_is_and_however_large():
    crops = object_crop(torch.cat([disc(60, 150, 18), disc(160, 70, 24), disc(112, 112, 36)]), 32)
    inside = (crops[:, 0] < 0.5).float()
    assert ((inside.mean((1, 2)) - 0.19).abs() < 0.05).all() and (inside[:, 12:20, 12:20] == 1).all()
    assert torch.allclose(object_crop(torch.full((1, 3, 64, 64), 0.3), 32), torch.tensor(0.3))


def test_pooling_keeps_a_small_thing_and_its_place():
    maps = torch.tensor([1.0, -1.0]).view(1, 2, 1, 1).repeat(1, 1, 4, 4)
    maps[..., 0, 3] *= -1  # at the top right, (0.75, -0.75)
    pooled = pool_stages([maps])[0] * 2**0.5  # two channels standardize to ±√½
    assert len(pooled) == pooled_width((2,)) and 0.98 < pooled[0] < 1
    np.testing.assert_allclose(pooled[2:], [1, 1, -1, -1, *np.array([-1, 1, 1, -1]) * 2 * 0.75 / 16], atol=1e-4)


@pytest.mark.slow
def test_a_model_of_crops_and_stages_answers_alike_from_pictures_from_features_and_in_onnx(pictures, tmp_path):
    import onnxruntime

    looks = {"model.pooling": "stages", "model.crop": "object", "model.resolution": 0.5, "train.views": 1}
    options = with_settings(TINY, looks) | {"size": 64, "method": "ridge", "preset": "frozen"}
    model = farfield.load(farfield.train(pictures, out=tmp_path / "run", target="a", **options), device="cpu")
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        network = model.module.first
        torch.testing.assert_close(network(network.encode(images)).logits, network(images).logits)
        farfield.export(model, out=tmp_path / "model.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        found = session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]
        np.testing.assert_allclose(found, model.module(images), atol=1e-3)
    with pytest.raises(farfield.InputError, match="one frozen backbone"):
        farfield.train(pictures, out=tmp_path / "other", **with_settings(TINY, looks))
