"""The optimization step as a hook, logged values, teachers, frozen batch norm and checkpoints."""

import copy
import hashlib
import io
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from learners import batch, member, optimizers_of, train_until
from made_up import ROOT, TINY, TINY_FLAGS, random_for, read_json, save, weights, with_settings
from safetensors.torch import load_file
from torch.testing import assert_close

import farfield
from farfield.functional import restyle
from farfield.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint

HARD = """
import os, torch, farfield

class Hard(farfield.Method):
    def setup(self, context):
        self.teacher = context.teacher()
        self.probe = context.train_apart(torch.nn.Linear(context.network.width, context.classes), lr_factor=2)

    def optimization_step(self, context):
        batch = context.batch
        context.descend(context.task_loss(self.probe(self.teacher(batch.images).features), batch.labels), self.probe)
        context.log("progress", context.progress)
        for further in context.batches(2):
            loss = context.backward(further)
            context.update()
        return loss

    def penalty(self, context):
        context.log("probe", self.probe.weight.norm())
        return self.probe(context.output.features).square().mean()

    def before_validation(self, context):
        if "SPY" in os.environ:
            torch.save((self.state_dict(), context.network.head.weight), os.environ["SPY"] + os.environ["RANK"])
"""
SPIED_GROUPDRO = """
import os, torch
from farfield.methods.groupdro import GroupDRO

class Spied(GroupDRO):
    def before_validation(self, context):
        torch.save(self.state_dict(), os.environ["SPY"] + "-groupdro" + os.environ["RANK"])
"""


@pytest.fixture
def hard(tmp_path):
    (tmp_path / "hard.py").write_text(HARD)
    return str(tmp_path / "hard.py")


class Sharp(farfield.Method):
    def optimization_step(self, context):
        loss = context.backward()
        trained = list(context.network.parameters())
        climbs = [0.5 * each.grad for each in trained]
        with torch.no_grad():
            torch._foreach_add_(trained, climbs)
        context.backward(traceless=True)
        with torch.no_grad():
            torch._foreach_sub_(trained, climbs)
        context.update()
        return loss


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-3), ("bfloat16", 0.2), ("float16", 0.1)])
def test_a_step_of_two_passes_is_the_one_written_by_hand(precision, error):
    own, data = member(Sharp), batch()
    start, twin = copy.deepcopy(own.network), copy.deepcopy(own.network)
    optimizers = optimizers_of(own, precision=precision, name="sgd", weight_decay=0)
    optimizers.main.scaler = torch.GradScaler("cpu", init_scale=256, enabled=precision == "float16")
    optimizers.take_step(optimizers.learner, data, 0, 0.1, None)

    F.cross_entropy(twin(data.images).logits, data.labels).backward()
    statistics = twin.backbone.body.stem[1].running_mean.clone()
    torch.optim.SGD(twin.parameters(), lr=0.5, maximize=True).step()
    twin.zero_grad()
    F.cross_entropy(twin(data.images).logits, data.labels).backward()
    moved, expected = (start.head.weight - own.network.head.weight), 0.1 * twin.head.weight.grad
    assert (moved - expected).norm() < error * expected.norm()
    assert_close(own.network.backbone.body.stem[1].running_mean, statistics, atol=error / 20, rtol=0)


def test_float16_skips_a_step_that_overflows_and_lowers_its_scale():
    own, data = member("erm"), batch()
    optimizers, before = optimizers_of(own, precision="float16", name="sgd"), own.network.head.weight.clone()
    optimizers.main.scaler = torch.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-22)
    optimizers.take_step(optimizers.learner, data, 0, 0.1, None)
    assert own.network.head.weight.equal(before) and optimizers.main.scaler.get_scale() == 256
    optimizers.take_step(optimizers.learner, data, 0, 0.1, None)
    assert 0 < (own.network.head.weight - before).abs().max() < 0.1


def test_a_teacher_never_changes_and_a_module_apart_follows_its_own_loss_alone(hard):
    own, data = member(hard), batch()
    method, optimizers = own.methods[0], optimizers_of(own, name="sgd", weight_decay=0)
    teacher, probe = copy.deepcopy(own.network).eval(), copy.deepcopy(method.probe)
    optimizers.learner.train()
    optimizers.take_step(optimizers.learner, data, 0, 0.1, lambda count: [data] * count)
    F.cross_entropy(probe(teacher(data.images).features), data.labels).backward()
    assert_close(method.probe.weight, probe.weight - 0.2 * probe.weight.grad)
    assert_close(method.teacher.module.state_dict(), teacher.state_dict(), atol=0, rtol=0)
    assert not own.network.head.weight.equal(teacher.head.weight)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_such_a_method_resumes_exactly_with_its_logged_values(precision, hard, pictures, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"train.precision": precision, "run.tensorboard": True}
    options = with_settings(TINY | {"method": hard, "steps": 20, "size": 16, "batch_size": 2}, settings)
    train_until(5, monkeypatch, pictures, out=tmp_path / "resumed", **options)
    resumed, unbroken = (farfield.train(pictures, out=tmp_path / name, **options) for name in ("resumed", "unbroken"))
    history = read_json(resumed.parent / "result.json")["history"]
    assert weights(resumed) == weights(unbroken) and history == read_json(unbroken.parent / "result.json")["history"]
    assert [each["logged"]["progress"] for each in history] == pytest.approx(np.arange(0.5, 20, 2) / 20)
    drawn = EventAccumulator(str(unbroken.parent / "tensorboard")).Reload().Scalars("probe")
    assert [each.value for each in drawn] == pytest.approx([each["logged"]["probe"] for each in history])


@pytest.mark.slow
def test_two_processes_keep_all_their_optimizers_alike(hard, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("SPY", str(tmp_path / "rank"))
    (tmp_path / "dro.py").write_text(SPIED_GROUPDRO)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [
        "-m",
        "farfield",
        "train",
        pictures,
        "--method",
        f"{hard}+{tmp_path}/dro.py",
        "--out",
        tmp_path / "run",
        *TINY_FLAGS,
    ]
    done = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    for state in ("rank", "rank-groupdro"):  # a checkpoint holds rank 0's alone
        assert_close(torch.load(tmp_path / f"{state}0"), torch.load(tmp_path / f"{state}1"), atol=0, rtol=0)


def test_the_manuals_own_step_trains(pictures, tmp_path):
    page = (ROOT / "docs/own-method.md").read_text("utf-8")
    (tmp_path / "sam.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1])
    methods = {"sam": str(tmp_path / "sam.py"), "erm": "erm"}
    sam, erm = (farfield.train(pictures, out=tmp_path / name, method=each, **TINY) for name, each in methods.items())
    assert weights(sam) != weights(erm)


@pytest.mark.parametrize("method", ["erm", "sma"])
def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(method, pictures, tmp_path):
    options = with_settings(TINY | {"steps": 4}, {"train.frozen_batch_norm": True})
    state = load_file(farfield.train(pictures, out=tmp_path, method=method, **options) / "model.safetensors")
    variances = [each for key, each in state.items() if key.endswith("running_var")]
    assert len(variances) == 5 and all((each == 1).all() for each in variances)
    assert (state["networks.0.backbone.body.stem.1.weight"] != 1).any()


@pytest.mark.parametrize("method", ["sma", "swad"])
def test_averages_take_batch_norm_without_weights_or_statistics(method, pictures, tmp_path):
    def build():
        norms = torch.nn.BatchNorm2d(4, affine=False), torch.nn.BatchNorm2d(4, track_running_stats=False)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), *norms)

    options = with_settings(TINY, {f"{method}.batches": 3})
    state = load_file(
        farfield.train(pictures, out=tmp_path, method=method, network=build, **options) / "model.safetensors"
    )
    assert state["networks.0.backbone.body.1.num_batches_tracked"] == 3


def test_torch_func_differentiates_restyle():
    convolution, x = torch.nn.Conv2d(64, 64, 3, padding=1), torch.randn(4, 64, 8, 8, requires_grad=True)

    def loss(x):
        return restyle(convolution(x), torch.tensor([1, 2, 3, 0]))[0].square().sum()

    assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0], atol=1e-3, rtol=1e-3)


def stepped_once(layout=torch.contiguous_format):
    optimizers = optimizers_of(member("erm").to(memory_format=layout))
    optimizers.take_step(optimizers.learner, batch(), 0, 0.1, None)
    return optimizers.learner, optimizers


def test_a_checkpoint_resumes_under_another_memory_layout(tmp_path):
    first, second, data = stepped_once(torch.channels_last), stepped_once(), batch()
    save_checkpoint(tmp_path / "checkpoint.pt", *first, TrainingState(step=1))
    load_checkpoint(tmp_path / "checkpoint.pt", *second)
    for learner, optimizers in (first, second):
        optimizers.take_step(learner, data, 0, 0.01, None)
    assert_close(first[0].state_dict(), second[0].state_dict(), atol=1e-3, rtol=0)


def saved(content, digest=False):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue() + (hashlib.sha256(buffer.getvalue()).digest() if digest else b"")


def test_a_damaged_or_foreign_checkpoint_is_refused_and_one_of_version_1_opens(tmp_path):
    path, run = tmp_path / "checkpoint.pt", stepped_once()
    save_checkpoint(path, *run, TrainingState(step=1))
    sound, state = path.read_bytes(), torch.load(path)
    old = saved({key: state[key] for key in ("learner", "optimizer", "standing")} | {"format_version": 1})
    zeroed = [each[:100_000] + bytes(500) + each[100_500:] for each in (sound, old)]
    foreign = [saved({"epoch": 3}), saved(torch.ones(2)), saved(torch.nn.ReLU()), saved({"format_version": 1})]
    other_run = saved(state | {"learner": {"weight": torch.ones(2)}}, digest=True)
    for content in [*zeroed, *foreign, other_run, saved(state), sound[:-2000], b"", b"text"]:
        path.write_bytes(content)
        with pytest.raises(farfield.InputError, match=r"checkpoint\.pt is .*move it away"):
            load_checkpoint(path, *run)
    path.write_bytes(saved(state | {"format_version": 3}))
    with pytest.raises(farfield.InputError, match="upgrade"):
        load_checkpoint(path, *run)
    path.write_bytes(old)
    assert load_checkpoint(path, *run).step == 1


def test_a_frozen_backbone_stays_out_of_the_checkpoint_and_in_the_model(pictures, tmp_path, monkeypatch):
    options = with_settings(TINY | {"method": "fnn+sma", "steps": 4}, {"model.frozen": True})
    train_until(3, monkeypatch, pictures, out=tmp_path / "resumed", **options)
    stored = torch.load(tmp_path / "resumed/checkpoint.pt")
    assert stored["standing"]["best"] and not any(
        "backbone" in key for key in stored["learner"] | stored["standing"]["best"]
    )
    resumed, unbroken = (farfield.train(pictures, out=tmp_path / name, **options) for name in ("resumed", "unbroken"))
    assert weights(resumed) == weights(unbroken) and any("backbone" in key for key in weights(resumed))


@pytest.mark.parametrize("method", ["coral", "dann", "ciddg", "fnn"])
def test_a_penalty_on_features_that_cannot_move_is_refused(method, pictures, tmp_path):
    options = with_settings(TINY, {"model.frozen": True, "model.head": "linear"})
    with pytest.raises(farfield.InputError, match="nothing before them trains"):
        farfield.train(pictures, out=tmp_path, method=method, **options)


@pytest.mark.slow
def test_tafcal_beats_erm_where_only_the_amplitude_shifts(tmp_path):
    """The class is a shape, which lies in the phase. The held-out site's pictures have a sixth of the contrast."""
    rows, columns = np.indices((32, 32))
    for domain, contrast in {"a": 100, "b": 80, "c": 15}.items():
        for number in range(64):
            random = random_for(domain, number)
            down, across = abs(rows - random.integers(10, 22)), abs(columns - random.integers(10, 22))
            shape = [np.hypot(down, across) < 6, (np.minimum(down, across) < 2) & (np.maximum(down, across) < 9)]
            picture = 110 + contrast * (shape[number % 2][..., None] + random.normal(0, 0.1, (32, 32, 3)))
            save(tmp_path / f"data/{domain}/{number % 2}/{number}.png", picture.clip(0, 255).astype(np.uint8))

    def mean_accuracy(method, settings):
        """Over seeds, since the rounding of another processor can send one such short run either way."""
        options = with_settings(TINY | {"method": method, "steps": 80, "batch_size": 16, "target": "c"}, settings)
        models = [farfield.train(tmp_path / "data", out=tmp_path / f"{method}{n}", seed=n, **options) for n in range(3)]
        return np.mean([farfield.evaluate(model, tmp_path / "data", target="c")["accuracy"] for model in models])

    assert mean_accuracy("tafcal", {"tafcal.layer": 0}) > mean_accuracy("erm", {}) + 0.15
