"""What only a GPU can show. These tests skip without one."""

import pytest
import textbook
import torch
from every_task import TASKS, adapted_on
from made_up import TINY, TINY_UNET, read_json, with_settings
from safetensors.torch import load_file

import farfield
from farfield.functional import restyle
from farfield.functional.random import seeded

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
RESNET = {"preset": "quick", "weights": "none", "size": 64, "steps": 12, "batch_size": 8, "device": DEVICE}
UNET = TINY_UNET | {"steps": 12, "size": 32, "device": DEVICE, "settings": {"model.widths": [4, 8, 8]}}
STOPS_ONCE = """
from pathlib import Path
from farfield.methods.base import Method

class StopsOnce(Method):
    def before_step(self, context):
        mark = Path(__file__).with_suffix(".stopped")
        if context.step == 9 and not mark.exists():
            mark.touch()
            raise TimeoutError
"""


def methods_for(task, *, frozen=False):
    methods = farfield.list_methods()
    return [method["name"] for method in methods if task in method["tasks"] and method["needs_frozen"] == frozen]


def probabilities(model, pictures, device):
    predictions = farfield.load(model, device=device).predict(pictures)
    return torch.tensor([list(each.probabilities.values()) for each in predictions])


@pytest.mark.parametrize("side", [7, 28])
def test_the_layer_and_its_gradient_agree_with_the_textbook_under_autocast(side):
    x, direction = torch.randn(2, 4, 6, side, side, dtype=torch.float64)
    partner, delta, prototype = torch.tensor([1, 2, 3, 0]), torch.rand(4), textbook.prototype_of(direction)
    expected = textbook.calibrate(textbook.mix(x.requires_grad_(), partner, delta.double()), prototype, 0.5)
    maps = x.detach().float().to(DEVICE).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        result = restyle(maps, partner, delta, textbook.half(prototype), softening=0)
    expected.backward(direction)
    result.backward(direction.to(result))
    torch.testing.assert_close(result.cpu().double(), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(maps.grad.cpu().double(), x.grad, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("method", [*methods_for("classification"), "tafcal+cfnn+sma"])
def test_a_classifier_trains_and_predicts_as_on_the_cpu(method, pictures, tmp_path):
    model = farfield.train(pictures, out=tmp_path, method=method, target="c", **RESNET)
    here, on_cpu = (probabilities(model, pictures / "c", device) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(here, on_cpu, atol=1e-2, rtol=0)  # cuDNN convolves in TF32


@pytest.mark.parametrize("method", methods_for("segmentation"))
def test_a_segmenter_trains_and_scores_as_on_the_cpu(method, scans, tmp_path):
    model = farfield.train(scans, out=tmp_path, method=method, target="Utrecht", **UNET)
    here, on_cpu = (farfield.evaluate(model, scans, target="Utrecht", device=device) for device in (DEVICE, "cpu"))
    assert here["dice"] == pytest.approx(on_cpu["dice"], abs=0.02)


@pytest.mark.parametrize("method", ["erm", *methods_for("classification", frozen=True)])
def test_a_head_on_a_frozen_backbone_predicts_as_on_the_cpu(method, pictures, tmp_path):
    model = farfield.train(pictures, out=tmp_path, method=method, **with_settings(RESNET, {"model.frozen": True}))
    here, on_cpu = (probabilities(model, pictures / "c", device) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(here, on_cpu, atol=1e-2, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_auto_and_adapt_give_a_model_that_answers_as_on_the_cpu(task, tmp_path, monkeypatch):
    model, site = adapted_on(DEVICE, task, tmp_path, monkeypatch)
    here, on_cpu = (farfield.load(model, device=device).embed(site) for device in (DEVICE, "cpu"))
    assert here == pytest.approx(on_cpu, abs=0.02 * abs(on_cpu).max())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(optimizer, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (tmp_path / "stops.py").write_text(STOPS_ONCE)
    options = with_settings(RESNET, {"optimizer.name": optimizer}) | {"method": f"tafcal+fnn+sma+{tmp_path}/stops.py"}
    with pytest.raises(TimeoutError):
        farfield.train(pictures, out=tmp_path / "resumed", **options)
    assert (tmp_path / "resumed/checkpoint.pt").exists()
    models = (farfield.train(pictures, out=tmp_path / name, **options) for name in ("resumed", "unbroken"))
    torch.testing.assert_close(*(load_file(model / "model.safetensors") for model in models), atol=0, rtol=0)


def test_a_model_trained_in_bfloat16_exports(pictures, tmp_path):
    options = with_settings(TINY | {"steps": 12, "device": DEVICE}, {"train.precision": "bfloat16"})
    model = farfield.train(pictures, out=tmp_path / "run", **options)
    assert read_json(model.parent / "result.json")["environment"]["device"] == torch.cuda.get_device_name()
    assert farfield.export(model, out=tmp_path / "model.onnx") < 1e-4


def test_seeding_repeats_the_cards_draws_and_leaves_the_callers_stream_alone():
    before, draws = torch.cuda.get_rng_state(), []
    for _ in range(2):
        with seeded("step"):
            draws.append(torch.rand(4, device=DEVICE))
    assert torch.equal(*draws) and torch.equal(torch.cuda.get_rng_state(), before)
