import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import FLOAT32, UNET, read_json, read_rows, weights, write_pictures

import farfield
from farfield.metrics.intervals import paired_difference
from farfield.models.unet import unet
from farfield.report import claims
from farfield.study.recipes import Recipe

PACS = ["art_painting", "cartoon", "photo", "sketch"]
HOME, OFFICE = ["Art", "Clipart", "Product", "Real_World"], ["Amazon", "caltech10", "dslr", "webcam"]
PAIRS = ["+".join(pair) for pair in itertools.combinations(OFFICE, 2)]
TAF, FNN = ["erm", "tafcal"], ["erm", "fnn", "cfnn"]
ABLATION = [*TAF, "aaf", "tfcal", "tfcal training-only", "tfcal random-prototype", "tafcal training-only"]
CHANGES = ["swapping", "augmentation", "optimizer", "calibration"]
STRENGTH = [
    row
    for net in ("resnet18", "resnet50")
    for row in (f"erm {net}", *(f"tfcal {net} tfcal.eta+tfcal.tau={value}" for value in (0.1, 0.3, 0.5, 0.75, 1)))
]
STEP = ["erm", *(f"{method} fnn.delta_r+cfnn.delta_r={value}" for method in FNN[1:] for value in (0.5, 1, 1.5))]
# Domains, rows, held-out sets, seeds and backbones.
RECIPES = {
    "tafcal-pacs-resnet18": (PACS, TAF, PACS, 3, {"resnet18"}),
    "tafcal-pacs-resnet50": (PACS, TAF, PACS, 3, {"resnet50"}),
    "tafcal-ablation": (PACS, ABLATION, PACS, 3, {"resnet18"}),
    "tafcal-differences": (PACS, [*TAF, *(f"tafcal {each}" for each in (*CHANGES, "released"))], PACS, 3, {"resnet18"}),
    "tafcal-strength": (PACS, STRENGTH, PACS, 3, {"resnet18", "resnet50"}),
    "tafcal-layer": (PACS, ["erm", *(f"tafcal tafcal.layer={n}" for n in (1, 2, 3, 4))], PACS, 3, {"resnet18"}),
    "tafcal-office-home": (HOME, TAF, HOME, 3, {"resnet18"}),
    "tafcal-wmh": (None, TAF, ["Utrecht", "Amsterdam", "Singapore"], 3, {"unet"}),
    "fnn-pacs-alexnet": (PACS, FNN, PACS, 5, {"alexnet"}),
    "fnn-pacs-resnet50": (PACS, FNN, PACS, 5, {"resnet50"}),
    "fnn-pacs-small": (PACS, [*FNN, "fnn raised"], PACS, 10, {"resnet18"}),
    "fnn-office-caltech": (OFFICE, FNN, OFFICE, 5, {"alexnet"}),
    "fnn-office-caltech-pairs": (OFFICE, FNN, PAIRS, 5, {"alexnet"}),
    "fnn-office-home": (HOME, FNN, HOME, 5, {"resnet50"}),
    "fnn-category-shift": (HOME, [*FNN, *(f"{m} shift=2" for m in FNN)], ["Art", "Real_World"], 5, {"resnet50"}),
    "fnn-step": (HOME, STEP, ["Art", "Real_World"], 5, {"resnet50"}),
}
SMALL = {"backbone": "tiny", "size": 16, "steps": 2, "batch_size": 6, "seeds": 1, "device": "cpu", "settings": FLOAT32}


class Planned(Exception):
    pass


@pytest.fixture
def data_for(tmp_path, scans):
    return lambda domains: write_pictures(tmp_path / "data", domains, tuple("uvw"), count=2) if domains else scans


def planned_jobs(monkeypatch, name, **options):
    def stop(jobs, *rest):
        raise Planned(jobs)

    with monkeypatch.context() as patch, pytest.raises(Planned) as planned:
        patch.setattr("farfield.study.benchmark.announce", stop)
        farfield.reproduce(name, **options)
    return planned.value.args[0]


def test_these_are_all_the_recipes():
    assert farfield.list_recipes().keys() == RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_a_recipe_plans_the_papers_runs_and_reaches_its_report(name, data_for, tmp_path, monkeypatch):
    domains, rows, targets, seeds, backbones = RECIPES[name]
    data = data_for(domains)
    jobs = planned_jobs(monkeypatch, name, data=data, out=tmp_path / "plan")
    specs = [job.record.spec for job in jobs]
    planned = [(f"{spec.method} {spec.variant}".strip(), spec.target_name, spec.seed) for spec in specs]
    assert sorted(planned) == sorted(itertools.product(rows, targets, range(seeds)))
    assert {job.settings.model.backbone for job in jobs} == backbones

    small = SMALL if domains else SMALL | {"backbone": None, "settings": UNET}
    report = farfield.reproduce(name, data=data, out=tmp_path / "out", targets=targets[0].replace("+", ","), **small)
    assert {row["method"] for row in report.results} == {row.split()[0] for row in rows}
    assert "model.size is 16 here" in report.path.read_text("utf-8")
    if name != "tafcal-strength":  # its figures and claims belong to the two ResNets
        assert "Published" in str(report) and "undecided  1 × 1 runs of 2 steps  --seeds 3 or more" in str(report)
    names = {re.sub(r"\S+=(?=[\d.]+)", "", row.replace("shift=2", "shift")) for row in rows}
    assert any({*claim} <= names for claim in Recipe.named(name).claims)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([4, 5, 6], "holds"), ([-0.5, 0, 0.5], "does not hold"), ([-1, 1, 3], "undecided"), ([9], "undecided")],
)
def test_a_claim_of_three_points_is_judged_by_its_interval(gains, expected):
    assert claims.verdict(paired_difference(np.c_[gains], np.zeros((len(gains), 1))), 3) == expected


def test_the_seeds_that_would_decide_make_the_interval_shorter_than_the_claim():
    """At a deviation of 2, its length is 4 t / √n: 3.07 with nine seeds, and 2.86 with ten."""
    assert claims.seeds_to_decide(paired_difference(np.c_[[-1, 1, 3]], np.zeros((3, 1))), 3) == 10


def test_each_difference_is_one_part_of_the_released_program(data_for, tmp_path, monkeypatch):
    def values(name, **options):
        jobs = planned_jobs(monkeypatch, name, data=data_for(PACS), out=tmp_path, methods="tafcal", seeds=1, **options)
        return {job.spec.variant: set(map(repr, job.settings.dotted().items())) for job in jobs}

    rows, released = values("tafcal-differences"), values("tafcal-pacs-resnet18", preset="tafcal-released")[""]
    parts = [rows[name] - rows[""] for name in CHANGES]
    assert rows["released"] == released and all(part and part < released for part in parts)
    assert sum(map(len, parts)) == len(set().union(*parts)) == len(released - rows[""]) - 2  # the two timings


def test_the_fnn_recipe_predicts_from_the_centre_alone(data_for, tmp_path):
    options = SMALL | {"size": 32, "methods": "fnn", "targets": "art"}
    farfield.reproduce("fnn-pacs-resnet50", data=data_for(PACS), out=tmp_path / "out", **options)
    model, images = farfield.load(tmp_path / "out/runs/fnn/art_painting/seed0/model").module, torch.rand(1, 3, 32, 32)
    framed, narrower = (torch.nn.functional.pad(images[..., n:-n, n:-n], [n] * 4) for n in (2, 3))
    assert torch.equal(model(images), model(framed)) and not torch.equal(model(images), model(narrower))


def test_the_published_figure_stands_beside_its_own_row_and_held_out_set(data_for, tmp_path):
    options = SMALL | {"data": data_for(OFFICE), "targets": "webcam,caltech", "methods": "fnn"}
    farfield.reproduce("fnn-office-caltech-pairs", out=tmp_path / "out", **options)
    assert (tmp_path / "out/tables/published.md").read_text("utf-8").count("| 88.4 |") == 1


def test_a_recipe_takes_other_methods_beside_their_published_mean(data_for, tmp_path):
    report = farfield.reproduce(
        "tafcal-pacs-resnet18", data=data_for(PACS), out=tmp_path / "out", methods="rsc", **SMALL
    )
    assert next(line for line in str(report).splitlines() if line.startswith("rsc")).endswith(("85.1", "85.2"))


def test_training_only_scores_the_same_weights_without_calibration(data_for, tmp_path):
    farfield.reproduce("tafcal-ablation", data=data_for(PACS), out=tmp_path, methods="tfcal", targets="art", **SMALL)
    whole, bare = (
        weights(tmp_path / f"runs/{row}/art_painting/seed0/model") for row in ("tfcal", "tfcal-training-only")
    )
    assert bare == {key: value for key, value in whole.items() if "farfield" not in key} != whole


def test_the_wmh_recipes_u_net_pools_four_times(scans, tmp_path, monkeypatch):
    model = planned_jobs(monkeypatch, "tafcal-wmh", data=scans, out=tmp_path, seeds=1)[0].settings.model
    with torch.device("meta"):
        backbone, shapes = unet(2, model.widths), []
        for block in backbone.body.down:
            block.register_forward_hook(lambda block, inputs, maps: shapes.append(maps.shape[1:3]))
        assert backbone.body(torch.empty(2, 2, model.size, model.size)).shape[2:] == (200, 200)
    assert shapes == [(64, 200), (128, 100), (256, 50), (512, 25), (512, 12)]


def test_timms_a1_weights_change_the_optimizer(data_for, tmp_path, monkeypatch):
    options = {"data": data_for(PACS), "out": tmp_path / "out"}
    for name, optimizer in {None: "sgd", "resnet18.a1_in1k": "adamw"}.items():
        settings = planned_jobs(monkeypatch, "tafcal-pacs-resnet18", weights=name, **options)[0].settings
        assert (settings.optimizer.name, settings.model.weights) == (
            optimizer,
            f"timm/{name}" if name else "microsoft/resnet-18",
        )


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "tafcal-wmh"])
def test_a_recipe_balances_no_classes_under_another_preset(name, data_for, tmp_path, monkeypatch):
    jobs = planned_jobs(
        monkeypatch, name, data=data_for(RECIPES[name][0]), out=tmp_path / "out", preset="demo", seeds=1
    )
    assert {(job.settings.train.metric, job.settings.train.class_weights) for job in jobs} == {("accuracy", "none")}


def test_other_data_needs_a_target_and_gets_no_published_figures(data_for, tmp_path):
    options = SMALL | {"data": data_for(PACS), "out": tmp_path / "out", "methods": "erm"}
    with pytest.raises(farfield.InputError, match=r"needs the domains Art, Clipart.*flwrlabs/office-home"):
        farfield.reproduce("fnn-category-shift", **options)
    shown = " ".join(str(farfield.reproduce("fnn-category-shift", targets="sketch", **options)).split())
    assert "Transfer gain" in shown and "no published figure applies" in shown and "Published" not in shown


def test_one_source_is_a_variant(pictures, tmp_path):
    farfield.benchmark(pictures, out=tmp_path, methods="erm", sources="b", **SMALL)
    assert {(row["variant"], row["target"]) for row in read_rows(tmp_path / "results.csv")} == {
        ("sources=b", t) for t in "ac"
    }
    assert read_json(Path(tmp_path, "runs/erm-sources=b/a/seed0/model/model.json"))["source_domains"] == ["b"]


def test_rivals_on_frozen_features_run_on_request_and_are_marked(data_for, tmp_path):
    options = SMALL | {"data": data_for(OFFICE), "out": tmp_path / "out", "targets": "dslr"}
    report = farfield.reproduce("fnn-office-caltech", methods="erm,undo-bias,cidg", **options)
    marked = {row["method"] for row in report.results if row["variant"] == "on our frozen features"}
    assert marked == {"undo-bias", "cidg"}
