"""What a request is resolved to, and where its trials run."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from made_up import TINY, TINY_FLAGS, pixels, read_json, save
from PIL import Image

import farfield
from farfield.core.settings import AugmentSettings
from farfield.geometry.augmentation import DRAWS, augment
from farfield.geometry.batches import Batch
from farfield.methods.registry import combine
from farfield.study.cluster import own_share, plan_resources
from farfield.study.planner import Fold, Planner, Variant
from farfield.study.request import Request


class Card:
    """A cluster's workers, seen from a head node that has no GPU."""

    kind = "cuda"

    def best_precision(self, size):
        return "bfloat16" if size >= 64 else "float32"

    def gpu_memory(self):
        return 24 * 2**30


def test_auto_settings_follow_the_workers_and_each_variants_own_size(pictures, tmp_path):
    planner, erm = Planner(pictures, Request(given={"model.backbone": "tiny"}), Card()), combine("erm")
    data, shared = planner.read([erm])
    assert (shared.settings.preset, shared.settings.values["train.precision"]) == ("standard", "bfloat16")
    for size, precision in {32: "float32", 96: "bfloat16"}.items():
        variant = Variant(erm, settings={"model.size": size})
        trial = planner.trial(variant, Fold(("a",), ("b",)).spec(variant, 0), tmp_path, data, shared)
        assert trial.settings.train.precision == precision


def test_a_ray_task_fits_every_node_that_could_run_it():
    head, small, large = {"CPU": 64}, {"CPU": 4, "GPU": 2}, {"CPU": 32, "GPU": 4}
    assert plan_resources([head, small, large], True, 8) == (1, 2, 6)
    assert plan_resources([head, small], False, 8) == (0, 4, 17)
    assert plan_resources([{"GPU": 1}, {"CPU": 2}], True, 8) == (0, 2, 1)


def test_a_resubmitted_slurm_task_keeps_its_share(pictures, tmp_path, monkeypatch):
    def submit(task, first, last, count):
        for name, value in {"ID": task, "MIN": first, "MAX": last, "COUNT": count}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))

    submit(0, 0, 2, 3)
    farfield.benchmark(pictures, out=tmp_path, methods="erm", **TINY)
    submit(2, 2, 2, 1)
    assert {row["target"] for row in farfield.benchmark(pictures, out=tmp_path, methods="erm", **TINY).results} == {
        "a",
        "c",
    }
    submit(7, 3, 9, 3)  # with gaps
    assert own_share(None, list(range(12)))[0] == 7


def test_sweeps_are_crossed(pictures, tmp_path, cli):
    sweeps = ["--sweep", "tafcal.tau=0.1,0.9", "--sweep", "optimizer.lr=0.01,0.02"]
    assert cli("benchmark", pictures, "--target", "a", "--out", tmp_path, *sweeps, *TINY_FLAGS).status == 0
    values = [read_json(file)["provenance"]["settings"]["values"] for file in tmp_path.rglob("run.json")]
    assert sorted((each.get("tafcal.tau", 0), each["optimizer.lr"]) for each in values) == [
        (tau, rate) for tau in (0, 0.1, 0.9) for rate in (0.01, 0.02)
    ]


def test_another_network_of_ones_own_is_other_work(pictures, tmp_path):
    def builder(activation):
        return lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), activation())

    for _ in range(2):
        farfield.train(pictures, out=tmp_path, method="erm", network=builder(torch.nn.ReLU), **TINY)
    with pytest.raises(farfield.InputError, match="the network was edited"):
        farfield.train(pictures, out=tmp_path, method="erm", network=builder(torch.nn.Tanh), **TINY)


def test_a_model_that_starts_from_another_names_it(pictures, classifier, tmp_path):
    card = read_json(farfield.train(pictures, out=tmp_path, weights=classifier, **TINY) / "model.json")
    assert card["parent"] == {
        "folder": str(classifier),
        "digest": read_json(classifier / "model.json")["digest"],
        "method": "tafcal",
    }


def test_a_model_takes_pictures_in_memory_and_gives_features(classifier, tmp_path):
    model, file = farfield.load(classifier), save(tmp_path / "x.png", pixels("a", 0, 0, size=40))
    with file.open("rb") as opened:
        found = model.predict([file, Image.open(file), np.asarray(Image.open(file)), opened])
    assert [each.confidence for each in found] == pytest.approx([found[0].confidence] * 4, abs=1e-5)
    assert isinstance(found[0], farfield.Prediction) and found[0].review is None
    logits = model.module.first.head(torch.from_numpy(model.embed(file)))
    assert logits.softmax(1)[0].tolist() == pytest.approx(list(found[0].probabilities.values()), abs=1e-5)


def test_a_scan_is_flipped_from_left_to_right_and_jittered():
    """A stack's rows run from left to right."""
    batch = Batch(torch.randn(1, 1, 6, 6), torch.randint(3, (1, 6, 6)), torch.zeros(1))
    settings = AugmentSettings(crop=(1, 1), flip=1, jitter=0.2)
    flipped = augment(batch, torch.full((1, DRAWS), 0.75), settings, colour=False, scans=True)
    torch.testing.assert_close(flipped.images, 1.1 * batch.images.flip(2) + 0.1)
    assert torch.equal(flipped.labels, batch.labels.flip(1))


def test_gamma_is_a_power_for_each_channel():
    images, draws = torch.rand(1, 3, 4, 4), torch.tensor([[0.5] * 13 + [0, 0.5, 1]])
    settings = AugmentSettings(crop=(1, 1), flip=0, jitter=0, hue=0, gamma=2)
    changed = augment(Batch(images, torch.zeros(1), torch.zeros(1)), draws, settings, colour=True).images
    torch.testing.assert_close(changed, images ** torch.tensor([0.5, 1, 2]).view(3, 1, 1), atol=1e-4, rtol=1e-4)


def test_a_missing_folder_is_refused_without_waiting_for_torch(tmp_path):
    program = "import sys\nfrom farfield.cli.main import main\ntry: main(['train', 'gone', '--out', 'x'])\n"
    program += "finally: print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "False\n") and "gone does not exist" in done.stderr


def test_every_public_name_has_a_docstring_with_an_example():
    owners = (farfield, farfield.nn, farfield.functional, farfield.metrics)
    public = {name: getattr(owner, name) for owner in owners for name in owner.__all__}
    assert [
        name for name, each in public.items() if each not in owners and "Example:" not in (each.__doc__ or "")
    ] == []
