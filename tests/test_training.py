import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from made_up import TINY, TINY_FLAGS, pixels, read_json, read_rows, save, weights, with_settings, write_pictures
from safetensors.torch import load_file

import farfield
from farfield.core.settings import OptimizerSettings, TrainSettings
from farfield.storage.files import locked
from farfield.study import resolution as configuration
from farfield.training.schedule import Schedule, learning_rate
from farfield.training.selection import Validation, chosen


def test_a_run_validates_at_least_ten_times_or_at_every_step():
    assert Schedule.of(TrainSettings(steps=3), 100).validation_steps == {1, 2, 3}
    assert Schedule.of(TrainSettings(epochs=2, batch_size=10), 100).validation_steps == set(range(2, 21, 2))
    assert Schedule.of(TrainSettings(epochs=50, batch_size=10), 95).validation_steps == set(range(10, 501, 10))


def test_the_rate_warms_up_and_falls_to_a_tenth():
    rates = [learning_rate(OptimizerSettings(lr=1, warmup=0.2), step, 10) for step in range(10)]
    assert rates == [0.5, *[1] * 7, 0.1, 0.1]


def test_only_competing_checkpoints_are_chosen():
    scores = [(0.9, False), (0.7, True), (0.7, True), (0.6, True)]
    history = [
        Validation(step=n, train_loss=0, score=s, feature_norms={}, competes=c) for n, (s, c) in enumerate(scores)
    ]
    assert (chosen(history, direction=1).step, chosen(history, direction=0).step) == (2, 3)


def test_tafcal_competes_from_calibration_on_and_small_validation_keeps_the_last_step(classifier):
    result = read_json(classifier.parent / "result.json")
    assert [each["step"] for each in result["history"] if each["competes"]] == [32, 36, 40]
    assert result["chosen_step"] == 40 and "too small" in result["selection"]


@pytest.mark.slow
def test_the_saved_model_is_the_checkpoint_that_scored_best(tmp_path):
    data = write_pictures(tmp_path / "data", "ab", tuple("uvwxyz"), count=8)
    wild = {"optimizer.lr": 0.3, "optimizer.decay_at": 1, "data.val_share": 0.5, "tafcal.cal_start": 0}
    early = 0
    for seed in range(3):
        model = farfield.train(
            data, out=tmp_path / str(seed), method="tafcal+cfnn", seed=seed, **with_settings(TINY | {"steps": 10}, wild)
        )
        result = read_json(model.parent / "result.json")
        assert result["scores"][0]["value"] == max(each["score"] for each in result["history"])
        early += result["chosen_step"] < 10
    assert early


def test_a_model_that_always_names_the_large_class_does_not_win(tmp_path):
    for domain in "ab":
        for number in range(100):
            save(tmp_path / f"data/{domain}/{number < 5}/{number}.png", pixels(domain, number < 5, number))
    model = farfield.train(tmp_path / "data", out=tmp_path / "run", method="erm", **TINY | {"steps": 60})
    result = read_json(model.parent / "result.json")
    assert result["selection"] == "the best balanced_accuracy on source validation"
    assert all(row["label"] == row["reference"] for row in read_rows(model.parent / "predictions-val.csv"))


def test_a_compiled_run_reaches_the_same_weights(pictures, tmp_path):
    def trained(name, compile):
        options = with_settings(TINY | {"steps": 4}, {"train.compile": compile})
        return load_file(farfield.train(pictures, out=tmp_path / name, method="erm", **options) / "model.safetensors")

    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        torch.testing.assert_close(trained("compiled", True), trained("plain", False))
    assert len(graphs) == 1


def test_seeds_differ_and_the_callers_random_state_is_left_alone(pictures, tmp_path):
    state = torch.get_rng_state()
    assert weights(farfield.train(pictures, out=tmp_path / "a", **TINY)) != weights(
        farfield.train(pictures, out=tmp_path / "b", seed=1, **TINY)
    )
    assert torch.equal(torch.get_rng_state(), state)


def start(pictures, out, *flags):
    command = [sys.executable, "-m", "farfield", "train", pictures, "--out", out, *TINY_FLAGS, "--steps", "40", *flags]
    process = subprocess.Popen([*command, "--set", "run.checkpoint_minutes=0"], stderr=subprocess.PIPE, text=True)
    while not (out / "checkpoint.pt").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


@pytest.mark.parametrize(("method", "delay", "workers"), [("tafcal", 0.2, 0), ("cfnn", 0.15, 2)])
@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(method, delay, workers, pictures, tmp_path):
    with start(pictures, tmp_path / "killed", "--method", method, "--set", f"run.workers={workers}") as process:
        time.sleep(delay * (1 + workers / 4))  # it saves at every step, so this often falls within a write
        process.kill()
    assert not (tmp_path / "killed/result.json").exists()
    options = TINY | {"steps": 40, "method": method}
    resumed = farfield.train(pictures, out=tmp_path / "killed", **with_settings(options, {"run.workers": workers}))
    assert weights(resumed) == weights(farfield.train(pictures, out=tmp_path / "unbroken", **options))
    assert not list((tmp_path / "killed").glob(".partial*"))


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_leaves_a_message_and_a_checkpoint(stop, pictures, tmp_path):
    with start(pictures, tmp_path) as process:
        process.send_signal(stop)
        said = process.stderr.read()
    assert process.returncode == 1 and f"Stopped by {stop.name}" in said and "Traceback" not in said
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["standing"]["step"] >= 1


def test_a_full_disk_leaves_a_message_and_the_last_good_checkpoint(pictures, tmp_path, cli, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "run/checkpoint.pt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    command = ["train", pictures, "--out", tmp_path / "run", *TINY_FLAGS]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        full = cli(*command)
    assert full.status == 1 and "Free some space" in full.err
    assert "resuming after step 1" in cli(*command).err
    assert weights(tmp_path / "run/model") == weights(farfield.train(pictures, out=tmp_path / "unbroken", **TINY))


def test_a_loss_that_turns_nan_leaves_a_message_and_the_last_good_checkpoint(pictures, tmp_path, cli):
    (tmp_path / "bad.py").write_text(
        "import farfield\nclass Bad(farfield.Method):\n    def penalty(self, context):\n"
        "        return context.output.logits.sum() * (float('nan') if context.progress > 0.4 else 0)\n"
    )
    result = cli("train", pictures, "--method", tmp_path / "bad.py", "--out", tmp_path / "run", *TINY_FLAGS)
    assert result.status == 1 and "NaN" in result.err and not (tmp_path / "run/model").exists()
    assert all(each.isfinite().all() for each in torch.load(tmp_path / "run/checkpoint.pt")["learner"].values())


def test_two_processes_cannot_write_one_run(pictures, tmp_path):
    with locked(tmp_path), pytest.raises(farfield.InputError, match="Another process is writing"):
        farfield.train(pictures, out=tmp_path, **TINY)


def test_other_settings_or_data_are_refused_with_the_difference(pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    farfield.train(pictures, out=tmp_path / "run", **with_settings(TINY, {"tafcal.tau": 0.3}))
    changes = {
        "tafcal.tau was 0.3 and is now 0.5": TINY,
        "train.steps was 2 and is now 3": TINY | {"steps": 3},
        "the seed was 0 and is now 1": TINY | {"seed": 1},
        "the target was none and is now a": TINY | {"target": "a"},
    }
    for message, options in changes.items():
        with pytest.raises(farfield.InputError, match=message):
            farfield.train(pictures, out=tmp_path / "run", **options)
    farfield.train(
        data, out=tmp_path / "run", **with_settings(TINY, {"tafcal.tau": 0.3})
    )  # moved data is the same data
    save(data / "b/cat/0.png", pixels("b", 0, 77))
    with pytest.raises(farfield.InputError, match="the data of b was"):
        farfield.train(data, out=tmp_path / "run", **with_settings(TINY, {"tafcal.tau": 0.3}))


def test_a_benchmark_grows_by_what_is_missing_and_never_consults_todays_defaults(
    pictures, tmp_path, monkeypatch, capsys
):
    farfield.benchmark(pictures, out=tmp_path, methods="erm", targets="a", **TINY)
    first = tmp_path / "runs/erm/a/seed0"
    written = (first / "result.json").stat().st_mtime_ns
    preset = configuration._preset_values
    monkeypatch.setattr(configuration, "_preset_values", lambda *which: preset(*which) | {"optimizer.lr": 1.0})
    report = farfield.benchmark(pictures, out=tmp_path, methods="erm,fnn", targets="a", seeds=2, **TINY)
    assert (
        "4 runs, 1 finished already" in capsys.readouterr().err
        and (first / "result.json").stat().st_mtime_ns == written
    )
    assert {(row["method"], row["seed"]) for row in report.results} == {("erm", 0), ("erm", 1), ("fnn", 0), ("fnn", 1)}
    rates = {read_json(file)["provenance"]["settings"]["values"]["optimizer.lr"] for file in tmp_path.rglob("run.json")}
    assert len(rates) == 1 and rates != {1.0}
    with pytest.raises(farfield.InputError, match=r"train\.steps was 2 and is now 5"):
        farfield.benchmark(pictures, out=tmp_path, methods="aaf", **TINY | {"steps": 5})


def test_tensorboard_gets_the_curves(pictures, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    farfield.train(pictures, out=tmp_path, **with_settings(TINY, {"run.tensorboard": True}))
    logged = [event.value for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")]
    assert logged == pytest.approx([each["train_loss"] for each in read_json(tmp_path / "result.json")["history"]])


def test_a_resnet_on_tiny_inputs_stays_finite_with_the_default_precision(pictures, tmp_path):
    options = {"backbone": "test_resnet", "weights": "none", "size": 16, "steps": 3, "batch_size": 4, "device": "cpu"}
    farfield.train(pictures, out=tmp_path, **options)
    assert read_json(tmp_path / "run.json")["provenance"]["settings"]["values"]["train.precision"] == "float32"
