"""What must hold for every method: it trains, nothing leaks, it resumes exactly, and its model stands alone."""

import shutil
import sys

import numpy as np
import pytest
from made_up import ROOT, TINY, TINY_UNET, random_for, read_json, save, weights, with_settings
from safetensors.torch import load_file

import farfield
from farfield.core.search import draw
from farfield.methods import registry
from farfield.methods.base import Family
from farfield.training import loop
from farfield.training.checkpoint import save_checkpoint

COMBINATIONS = ["tafcal+fnn", "tafcal+cfnn", "tafcal+fnn+sma", "mixstyle+swad"]
CASES = [(name, method.tasks[0]) for name, method in registry.built_in().items()]
CASES += [(name, "classification") for name in [*COMBINATIONS, "tafcal+ddaig+miro+dbadg+sma"]]
# All that also segment, in as few runs as their hooks allow.
SEGMENTING = ["erm", "aaf+fact+gin+coral", "tfcal+mldg+dann+dsu", "irm+cfnn-mean", "vrex+mvrml", "groupdro", "mixup"]
CASES += [(name, "segmentation") for name in [*COMBINATIONS, *SEGMENTING]]
LIGHT = {
    "ddaig.width": 4,
    "dann.hidden": 16,
    "mmld.hidden": 16,
    "mmld.batches": 2,
    "mvrml.trajectories": 2,
    "mvrml.tasks": 1,
    "decoder.steps": 2,
}
LIGHT |= {f"{name}.batches": 2 for name in ("sma", "swad", "mvrml")}
every_case = pytest.mark.parametrize(("method", "task"), CASES)
EXAMPLE = ROOT / "examples/own_method.py"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def train(pictures, masked_pictures, tmp_path_factory):
    def run(method, task, data=None, out=None, **options):
        usual, defaults = (pictures, TINY) if task == "classification" else (masked_pictures, TINY_UNET)
        frozen = any(each.needs_frozen for each in registry.combine(method).methods)
        light = {key: value for key, value in LIGHT.items() if key.partition(".")[0] in method.split("+")}
        settings = {"run.checkpoint_minutes": 0} | light | ({"model.frozen": True} if frozen else {})
        if method == "decoder":
            settings |= {"model.backbone": "tiny", "model.size": 32, "model.whole": True}
            defaults = defaults | {"size": None}
        options = with_settings(defaults | {"steps": 14} | options, settings)
        return farfield.train(
            data or usual, out=out or tmp_path_factory.mktemp("run"), method=method, target="c", **options
        )

    return run


@pytest.fixture(scope="module")
def other_held_out(pictures, masked_pictures, tmp_path_factory):
    """The held-out domain replaced by 16-bit noise, with a new class and a copy of a source's picture."""
    folders = {}
    for task, clean in {"classification": pictures, "segmentation": masked_pictures}.items():
        root = folders[task] = shutil.copytree(clean, tmp_path_factory.mktemp("noise") / "data")
        shutil.rmtree(root / "c")
        for number in range(5):
            noise = random_for(number).integers(4096, size=(20, 20), dtype=np.uint16)
            save(root / ("c/aardvark" if task == "classification" else "c/images") / f"{number}.png", noise)
            if task == "segmentation":
                save(root / f"c/masks/{number}.png", np.array([0, 0, 0, 0, 255, 255, 7], np.uint8)[noise % 7])
    shutil.copytree(pictures / "a/cat", folders["classification"] / "c/CAT")
    return folders


@every_case
@pytest.mark.slow
def test_it_trains_without_a_leak_and_a_resumed_run_ends_as_an_unbroken_one(
    method, task, train, plain, other_held_out, tmp_path, monkeypatch
):
    def save_and_die(path, learner, optimizers, standing):
        if path.parent == tmp_path and standing.step in (3, 11):  # between validations, and while calibrating
            save_checkpoint(path, learner, optimizers, standing)
            raise Killed

    monkeypatch.setattr(loop, "save_checkpoint", save_and_die)
    unbroken = train(method, task)
    fitted = registry.combine(method).methods[0].overrides("fit")  # in one go, so there is nothing to resume
    for _ in range(0 if fitted else 2):
        with pytest.raises(Killed):
            train(method, task, other_held_out[task], tmp_path)
    resumed = train(method, task, other_held_out[task], tmp_path)
    assert weights(resumed) == weights(unbroken)
    assert read_json(resumed / "model.json") == read_json(unbroken / "model.json")
    assert read_json(resumed.parent / "result.json")["history"] == read_json(unbroken.parent / "result.json")["history"]

    ours, head = load_file(unbroken / "model.safetensors"), "networks.0.head.weight"
    assert all(each.isfinite().all() for each in ours.values())
    if method == "decoder":  # it is another network than plain training's
        return
    assert ours[head].equal(plain[task][head]) == (method == "erm")
    added = ours.keys() - plain[task].keys()
    assert all(any(part in key for part in ("neck", "farfield_tafcal", "networks.1")) for key in added)


def test_no_method_that_segments_is_left_out():
    tried = {name for method, task in CASES if task == "segmentation" for name in method.split("+")}
    assert tried == {name for name, method in registry.built_in().items() if "segmentation" in method.tasks}


@pytest.fixture(scope="module")
def plain(train):
    return {task: load_file(train("erm", task) / "model.safetensors") for task in ("classification", "segmentation")}


@pytest.mark.parametrize(
    "method",
    [
        "tafcal+mixstyle+dsu+rsc+mmld+coral+ciddg+sma",
        "tafcal+mldg+dann+gin+fnn",
        "fact+cfnn+swad",
        "masf+dsn+dbadg+miro",
        "irm+mvrml",
        "ddaig",
        "mixup",
        "groupdro",
    ],
)
def test_small_batches_and_one_by_one_maps_in_mixed_precision(method, train):
    settings = {"train.precision": "bfloat16", "mldg.second_order": True, "tafcal.layer": 4, "mixstyle.layers": [4]}
    model = train(
        method,
        "classification",
        backbone="test_resnet",
        weights="none",
        size=32,
        batch_size=2,
        steps=4,
        settings=settings,
    )
    assert all(each.isfinite().all() for each in load_file(model / "model.safetensors").values())


def test_a_method_that_does_nothing_gives_erms_weights(train):
    idle = train("dsu+coral", "classification", settings={"dsu.p": 0, "coral.weight": 0})
    assert weights(idle) == weights(train("erm", "classification"))


@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        ("rsc+mldg", "replace the loss"),
        ("sma+swad", "weights that compete"),
        ("aaf+tafcal", "Fourier"),
        ("fnn+fnn", "twice"),
        ("mvrml+ddaig", "optimization step"),
        ("cfnn+mvrml", "single network"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(pair, reason, tmp_path):
    with pytest.raises(farfield.InputError, match=reason):
        farfield.train(tmp_path, out=tmp_path / "run", method=pair)


def test_the_manuals_own_method_has_settings_combination_and_a_report(pictures, tmp_path, cli):
    assert (
        len(EXAMPLE.read_text().splitlines()) < 40 and EXAMPLE.read_text() in (ROOT / "docs/own-method.md").read_text()
    )
    file = shutil.copy(EXAMPLE, tmp_path / "idea.py")
    options = with_settings(TINY, {"cutout.share": 0.5})
    report = farfield.benchmark(pictures, out=tmp_path / "out", methods=f"fnn,{file}+fnn", targets="c", **options)
    assert {row["method"] for row in report.results} == {"fnn", "cutout+fnn"}
    model = tmp_path / "out/runs/cutout+fnn/c/seed0/model"
    assert read_json(model / "model.json")["method_settings"]["cutout"] == {"share": 0.5}
    assert weights(model) != weights(tmp_path / "out/runs/fnn/c/seed0/model")

    file.write_text(file.read_text().replace("= 0.5", "= 0.0"))
    with pytest.raises(farfield.InputError, match="the file of cutout was edited"):
        farfield.benchmark(pictures, out=tmp_path / "out", methods=f"{file}+fnn", targets="a", **options)
    file.unlink()
    assert cli("predict", model, pictures / "c", "--out", tmp_path / "out.csv").status == 0


def test_a_method_may_be_installed_as_an_entry_point(train, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "installed_idea.py")
    (tmp_path / "idea-1.dist-info").mkdir()
    (tmp_path / "idea-1.dist-info/METADATA").write_text("Name: idea\nVersion: 1\n")
    (tmp_path / "idea-1.dist-info/entry_points.txt").write_text("[farfield.methods]\ncutout = installed_idea:Cutout\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert farfield.list_methods()[-1]["name"] == "cutout"
    assert weights(train("cutout", "classification")) == weights(train(str(EXAMPLE), "classification"))
    del sys.modules["installed_idea"]


@pytest.mark.parametrize("name", registry.built_in())
def test_a_method_has_a_family_and_search_ranges_that_its_settings_accept(name):
    kind, random = registry.find(name), np.random.default_rng(0)
    trials = {repr(kind.Settings(**draw(kind.Settings, random))) for _ in range(30)}
    assert kind.family != Family.OWN and (len(trials) > 1 or name in ("erm", "decoder"))
