"""Damage is noticed, and one failed run does not sink the others."""

import errno
import json
import os
import shutil
import subprocess
import sys

import filelock
import pytest
from made_up import (
    TINY,
    TINY_FLAGS,
    read_json,
    read_rows,
    weights,
    with_settings,
    write_masked_pictures,
    write_pictures,
)

import farfield
from farfield.storage import files
from farfield.study import benchmark, single_run
from farfield.study import runner as running


@pytest.fixture
def model(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "model")


def test_zeros_inside_the_weights_are_noticed(model):
    content = bytearray((model / "model.safetensors").read_bytes())
    content[-3000:-2900] = bytes(100)
    (model / "model.safetensors").write_bytes(content)
    with pytest.raises(farfield.InputError, match=r"model\.safetensors is damaged"):
        farfield.load(model)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"classes": ["cat"]}, "has 2 classes"),
        ({"classes": ["cat", "Cat"]}, "a name of its own"),
        ({"mirror": True}, "mirror"),
        ({"format_version": "one"}, "damaged"),
    ],
)
def test_an_edited_card_is_refused_with_the_cause(edit, cause, model):
    (model / "model.json").write_text(json.dumps(read_json(model / "model.json") | edit))
    with pytest.raises(farfield.InputError, match=cause):
        farfield.load(model)


def test_files_that_are_nested_too_deeply_are_refused_by_name(model, pictures, tmp_path):
    write_masked_pictures(tmp_path / "set", "a")
    for file, read in {
        "model/model.json": lambda: farfield.load(model),
        "set/a/dataset.json": lambda: farfield.inspect(tmp_path / "set"),
        "set.toml": lambda: farfield.train(pictures, out=tmp_path / "out", config=tmp_path / "set.toml"),
    }.items():
        (tmp_path / file).write_text("a = " * file.endswith("toml") + "[" * 100_000 + "]" * 100_000)
        with pytest.raises(farfield.InputError, match=(tmp_path / file).name):
            read()


def test_a_run_whose_model_is_gone_is_trained_again(pictures, tmp_path, capsys):
    model = farfield.train(pictures, out=tmp_path, **TINY)
    expected = weights(model)
    shutil.rmtree(model)
    assert weights(farfield.train(pictures, out=tmp_path, **TINY)) == expected
    assert "missing or damaged, so it is trained again" in capsys.readouterr().err


def test_without_its_record_a_checkpoint_is_never_resumed(pictures, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(running, "_finish", None)
        farfield.train(pictures, out=tmp_path / "run", seed=1, **TINY)
    (tmp_path / "run/run.json").unlink()
    with pytest.raises(farfield.InputError, match=r"checkpoint\.pt"):
        farfield.train(pictures, out=tmp_path / "run", **TINY)
    again = farfield.train(pictures, out=tmp_path / "run", overwrite=True, **TINY)
    assert weights(again) == weights(farfield.train(pictures, out=tmp_path / "clean", **TINY))


@pytest.mark.parametrize("planner", [single_run, benchmark])
def test_train_and_benchmark_started_together_do_not_share_a_folder(planner, pictures, tmp_path, monkeypatch):
    commands = {
        single_run: lambda: farfield.train(pictures, out=tmp_path, **TINY),
        benchmark: lambda: farfield.benchmark(pictures, out=tmp_path, methods="erm", targets="a", **TINY),
    }
    late = commands.pop(planner)
    monkeypatch.setattr(planner, "announce", lambda *arguments: commands.popitem()[1]())  # the other overtakes it
    with pytest.raises(farfield.InputError, match="holds a"):
        late()
    assert (tmp_path / "run.json").exists() != (tmp_path / "study.json").exists()


def test_where_files_cannot_be_locked_a_dead_holders_lease_runs_out(tmp_path, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.5)
    holder = "import filelock, os, socket, sys; socket.gethostname = lambda: 'elsewhere'; "
    holder += "lease = filelock.SoftFileLease(sys.argv[1], lease_duration=0.5); lease.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", holder, tmp_path / ".farfield-lease"], check=True)
    assert (tmp_path / ".farfield-lease").exists()
    with files.locked(tmp_path):
        other = filelock.SoftFileLease(tmp_path / ".farfield-lease", lease_duration=0.5)
        with pytest.raises(filelock.Timeout):
            other.acquire(timeout=0.8)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_folder_name_that_is_not_utf_8_works_for_results_and_is_named_for_data(pictures, tmp_path, cli):
    home = tmp_path / os.fsdecode(b"caf\xe9")
    assert cli("benchmark", pictures, "--methods", "erm", "--target", "a", "--out", home, *TINY_FLAGS).status == 0
    assert cli("predict", home / "runs/erm/a/seed0", pictures, "--out", home / "out.csv").status == 0
    assert len(read_rows(home / "out.csv")) == 48 and cli("report", home).status == 0
    refused = cli("train", write_pictures(home / "data", count=2), "--out", tmp_path / "run", *TINY_FLAGS)
    assert refused.status == 2 and "not UTF-8" in refused.err


def test_a_failed_run_is_shown_and_the_others_go_on(pictures, tmp_path, cli):
    flags = ["--methods", "erm", "--target", "a", "--set", "optimizer.name=sgd", *TINY_FLAGS, "--steps", "12"]
    result = cli("benchmark", pictures, "--sweep", "optimizer.lr=1e30,0.001", "--out", tmp_path, *flags)
    assert result.status == 1 and "1 of 2 runs failed" in result.err and "Traceback" not in result.err
    assert {row["variant"] for row in read_rows(tmp_path / "results.csv")} == {"optimizer.lr=0.001"}
    table = (tmp_path / "tables/scores.md").read_text("utf-8")
    assert "failed" in next(line for line in table.splitlines() if "1e+30" in line) and "NaN" in table
    assert cli("report", tmp_path).status == 0


def test_a_method_that_raises_fails_only_its_own_runs_until_it_stops_raising(pictures, tmp_path, monkeypatch):
    (tmp_path / "moody.py").write_text(
        "import os, farfield\nclass Moody(farfield.Method):\n    def before_validation(self, context):\n"
        "        os.environ['MOOD']\n"
    )
    options = TINY | {"out": tmp_path / "out", "methods": f"{tmp_path}/moody.py,erm", "targets": "a"}
    with pytest.raises(farfield.RunError, match="moody"):
        farfield.benchmark(pictures, **options)
    assert {row["method"] for row in read_rows(tmp_path / "out/results.csv")} == {"erm"}
    monkeypatch.setenv("MOOD", "good")
    assert "failed" not in str(farfield.benchmark(pictures, **options))


def test_huge_but_finite_weights_leave_records_that_open(pictures, tmp_path):
    options = with_settings(TINY | {"steps": 10}, {"data.val_share": 0})
    try:
        farfield.benchmark(pictures, out=tmp_path, targets="a", sweep={"optimizer.lr": [1e3, 1e9]}, **options)
    except farfield.RunError as error:
        assert "runs failed" in str(error)
    assert farfield.write_report(tmp_path).path.exists()


@pytest.mark.parametrize("depth", [200, 100_000])  # the parser manages the first
def test_a_record_or_a_setting_that_is_nested_deeply_gets_a_message(depth, model, pictures, tmp_path, cli):
    nested, out = "[" * depth + "]" * depth, tmp_path / "out"
    for name in ("model/model.json", "summary.json", "study.json"):
        (tmp_path / name).write_text(f'{{"format_version": 1, "settings": {nested}}}')
    (tmp_path / "deep.toml").write_text(f"model.widths = {nested}")
    train = ["train", pictures, "--out", out, *TINY_FLAGS]
    for arguments, named in [
        (["predict", model, pictures, "--out", tmp_path / "out.csv"], "model.json"),
        (["auto", pictures, "--out", out, "--replay", tmp_path / "summary.json"], "summary.json"),
        (["report", tmp_path], "study.json"),
        ([*train, "--config", tmp_path / "deep.toml"], "deep.toml"),
        ([*train, "--set", f"model.widths={nested}"], "model.widths"),
    ]:
        done = cli(*arguments)
        assert done.status == 2 and named in done.err and len(done.err) < 500, arguments[0]
    value = 1
    for _ in range(depth):
        value = {"a": [value]}
    with pytest.raises(farfield.InputError, match="nested"):
        farfield.train(pictures, out=out, settings={"model": value})
    with pytest.raises(farfield.InputError, match="nested"):
        farfield.benchmark(pictures, out=out, sweep={"optimizer.lr": [value]})
