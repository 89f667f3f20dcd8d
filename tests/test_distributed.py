"""One run over several processes, and many runs over several workers."""

import subprocess
import sys

import pytest
import torch
from made_up import TINY, TINY_FLAGS, weights

import farfield
from farfield.automl import portfolio
from farfield.automl.portfolio import Candidate
from farfield.study.cluster import own_share, start_ray

SPY = """
import os, torch, farfield

class Spy(farfield.Method):
    def penalty(self, context):
        self.seen = context.batch.images, torch.fft.rfft2(context.stages[2].detach()).abs()
        return 0.0

    def contender(self, context):
        file = f"{os.environ['SPY']}/{os.environ.get('RANK', 'alone')}.pt"
        torch.save((context.network.state_dict(), *self.seen), file)
        return context.network
"""


@pytest.mark.slow
def test_two_processes_share_the_batch_and_end_alike(pictures, tmp_path, monkeypatch):
    (tmp_path / "spy.py").write_text(SPY)
    monkeypatch.setenv("SPY", str(tmp_path))
    method = f"tafcal+dann+cfnn+{tmp_path}/spy.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [
        "-m",
        "farfield",
        "train",
        pictures,
        "--method",
        method,
        "--out",
        tmp_path / "two",
        *TINY_FLAGS,
        "--steps",
        "5",
    ]
    done = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("Model:") == 1, done.stderr
    farfield.train(pictures, out=tmp_path / "one", method=method, **TINY | {"steps": 5})

    first, second, alone = (torch.load(tmp_path / f"{name}.pt") for name in ("0", "1", "alone"))
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    torch.testing.assert_close((first[1], second[1]), (alone[1][0::2], alone[1][1::2]))
    (prototype,) = (value for key, value in first[0].items() if key.endswith("prototype"))
    torch.testing.assert_close(prototype, torch.cat([first[2], second[2]]).mean(0), atol=1e-4, rtol=1e-4)
    assert farfield.load(tmp_path / "two/model").predict(pictures / "a/cat/0.png")[0].label in ("cat", "dog")


DIES_ONCE = """
import os, pathlib, farfield

class Dies(farfield.Method):
    def before_step(self, context):
        with pathlib.Path(__file__).with_name("steps").open("a") as log:
            log.write(f"{context.step} ")
        switch = pathlib.Path(__file__).with_name("die")
        if context.step == 3 and switch.exists():
            switch.unlink()
            os._exit(1)
"""


@pytest.fixture(scope="module")
def ray_here():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on the loopback address
        import ray

        start_ray("local", num_cpus=1)
        assert "dashboard" not in ray._private.worker._global_node.all_processes
        yield
        ray.shutdown()


@pytest.mark.slow
def test_ray_gives_the_same_results_and_errors_and_a_lost_worker_resumes(ray_here, pictures, tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text(DIES_ONCE)
    (tmp_path / "die").touch()
    options = TINY | {"steps": 6, "methods": f"tafcal,{tmp_path}/dies.py", "targets": "a"}
    on_ray = farfield.benchmark(pictures, out=tmp_path / "ray", ray="local", **options)
    assert (tmp_path / "steps").read_text().split() == list("0123345")
    assert on_ray.results == farfield.benchmark(pictures, out=tmp_path / "here", **options).results
    assert weights(tmp_path / "ray/runs/dies/a/seed0/model") == weights(tmp_path / "here/runs/dies/a/seed0/model")

    run = tmp_path / "ray/runs/tafcal/a/seed0"
    (run / "result.json").rename(run / "checkpoint.pt")
    with pytest.raises(farfield.InputError, match=r"checkpoint\.pt is damaged"):
        farfield.benchmark(pictures, out=tmp_path / "ray", ray="local", **options)

    options = {"minutes": 0.01, "settings": {"auto.candidates": "tiny-from-scratch", "model.size": 16}, "device": "cpu"}
    there, here = (farfield.auto(pictures, out=tmp_path / f"auto-{ray}", ray=ray, **options) for ray in ("local", None))
    assert (there.expected, weights(there.model)) == (here.expected, weights(here.model))

    head = Candidate(name="head", about="", method="ridge", settings={"model.backbone": "tiny", "train.views": 1})
    monkeypatch.setattr(portfolio, "all_candidates", lambda: [head])
    options, models = {"settings": {"model.size": 16}, "device": "cpu"}, []
    for ray in ("local", None):  # each starts with an empty bank
        monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path / f"cache-{ray}"))
        models.append(farfield.load(farfield.auto(pictures, out=tmp_path / f"head-{ray}", ray=ray, **options).model))
    torch.testing.assert_close(*(each.module.first.head.weight for each in models), atol=1e-2, rtol=1e-2)


def slurm(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))


def test_each_task_of_a_slurm_array_takes_its_share(pictures, tmp_path, monkeypatch):
    targets = []
    for task in (1, 2):
        slurm(monkeypatch, ID=task, MIN=1, MAX=2, COUNT=2)
        report = farfield.benchmark(pictures, out=tmp_path, methods="erm", **TINY)
        targets.append({row["target"] for row in report.results})
    assert targets == [{"a", "c"}, {"a", "b", "c"}]
    slurm(monkeypatch, ID=7, MIN=3, MAX=9, STEP=2, COUNT=4)
    assert (own_share(None), own_share("1/1")) == ((2, [3, 5, 7, 9]), (0, [1]))
    slurm(monkeypatch, STEP=1)
    with pytest.raises(farfield.InputError, match="gaps"):
        own_share(None)
