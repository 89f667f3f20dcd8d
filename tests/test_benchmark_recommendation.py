"""Choices as functions of made-up records."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from stored.make_v1 import V1

from farfield.metrics.metric import METRICS, Estimate, Metric
from farfield.report import tables
from farfield.report.advice import advise
from farfield.report.results import Results
from farfield.study.comparison import Comparison
from farfield.study.recommendation import held_out_estimate, recommend
from farfield.study.records import RunResult, RunSpec, read_study

RATE, TAU = "optimizer.lr", "tafcal.tau"


class DaysOff(Metric):
    name, title, sign, perfect = "days_off", "error in days", -1, 0

    def score(self, results, references):
        return float(np.abs(results - references).mean())

    def guessing(self, references):
        return self.score(np.median(references), references)


def runs(
    method,
    test,
    val=0.9,
    *,
    swept=None,
    conditions=None,
    targets="ab",
    seeds=3,
    noise=0.0,
    metric="accuracy",
    guessing=0.0,
    margin=0.01,
):
    """The seeds score `test`, and `noise` less and more. Each has an interval of ± `margin`."""
    made = []
    for target, seed in itertools.product(targets, range(seeds)):
        named = {"conditions": (conditions or {}) | (swept or {}), "swept": ",".join(swept or ()) or None}
        spec = RunSpec(method=method, target=tuple(target), sources=("s",), seed=seed, **named)
        value = test + noise * (seed - 1)
        values = {"test": value, "val": val}
        scores = [{"split": s, "domain": "", "metric": metric, "value": v, "n": 9} for s, v in values.items() if v]
        ends = {"low": value - margin, "high": value + margin}
        estimate = Estimate(metric=metric, value=value, guessing=guessing, n=9, patients=9, **ends)
        rest = {"chosen_step": 1, "selection": "", "train_samples": 9, "seconds": 1, "environment": {}}
        rest |= {"history": [], "feature_norms": {}, "unfamiliar": {}}
        made.append(RunResult(spec=spec, scores=scores, estimates={"test": estimate}, metric=metric, **rest))
    return made


def recommended(results):
    return recommend(Comparison(results, "erm"))


@pytest.mark.parametrize(("lead", "method"), [(0.001, "erm"), (0.2, "tafcal")])
def test_a_sweep_of_a_shared_setting_is_tested_against_noise(lead, method):
    results = runs("erm", 0.6, 0.8, swept={RATE: "1"}) + runs("erm", 0.7, 0.9, swept={RATE: "2"})
    results += runs("tafcal", 0.7 + lead, 0.9, swept={RATE: "1"}, noise=0.01) + runs(
        "tafcal", 0.99, 0.8, swept={RATE: "2"}
    )
    found = recommended(results)
    assert found.plain.label == f"erm ({RATE}=picked)" and found.lead.mean == pytest.approx(lead)
    assert (found.to_train.method, found.to_train.conditions) == (method, {RATE: "2" if method == "erm" else "1"})


def test_crossed_sweeps_are_picked_over_the_whole_grid():
    grid = {("1", "x"): 0.8, ("1", "y"): 0.8, ("2", "x"): 0.1, ("2", "y"): 0.85}  # rate 1 is better on average
    results = runs("erm", 0.5, swept={RATE: "1"})
    for (rate, tau), val in grid.items():
        results += runs("tafcal", 1.5 - val, val, swept={RATE: rate, TAU: tau})
    found = recommended(results)
    assert found.to_train.conditions == {RATE: "2", TAU: "y"} and found.lead.mean == pytest.approx(0.15)


def test_without_validation_a_sweep_takes_its_first_value_and_not_the_best_held_out():
    results = runs("erm", 0.6, None, swept={RATE: "1"}) + runs("erm", 0.9, None, swept={RATE: "2"})
    assert recommended(results).to_train.conditions == {RATE: "1"}


def test_a_method_that_is_not_swept_must_still_beat_swept_erm():
    assert recommended(runs("erm", 0.7, swept={RATE: "1"}) + runs("fnn", 0.701, noise=0.01)).choice.method == "erm"


def test_rows_with_other_sources_are_neither_paired_nor_ranked_together():
    results = runs("erm", 0.6) + runs("tafcal", 0.9, conditions={"sources": "a"}, targets="bc")
    comparison = Comparison(results, "erm")
    assert [comparison.targets_of(row) for row in comparison.rows] == [["a", "b"], ["b", "c"]]
    assert comparison.reference(comparison.rows[1]) is None and recommended(results).choice.method == "erm"


def test_a_row_that_failed_somewhere_is_not_ranked_by_the_rest():
    lucky = runs("tafcal", 0.9)
    comparison = Comparison(runs("erm", 0.6) + lucky[:3], "erm", [run.spec for run in lucky[3:]])
    assert recommend(comparison).choice.method == "erm"
    assert recommend(Comparison([], "erm", [run.spec for run in lucky])) is None


@pytest.mark.parametrize(
    ("metric", "score", "margin", "guessing", "works"),
    [
        ("dice", 0.6, 0.1, 0.6, False),  # it predicts nothing, and six masks in ten are empty
        ("dice", 0.4, 0.1, 0.05, True),
        ("accuracy", 0.8, 0.001, 0.79, False),
        ("accuracy", 0.65, 0.25, 0.5, False),
        ("accuracy", 0.65, 0.1, 0.5, True),
        ("days_off", 3, 0.5, 5, True),
        ("days_off", 7, 0.5, 5, False),
        ("days_off", 3, 3, 5, False),
    ],
)
def test_a_model_works_if_its_interval_is_clear_of_guessing(metric, score, margin, guessing, works):
    assert recommended(runs("erm", score, metric=metric, guessing=guessing, margin=margin)).estimate.works == works


def test_neither_seeds_nor_held_out_sets_that_overlap_add_patients():
    def estimate(targets, seeds):
        comparison = Comparison(runs("erm", 0.6, targets=targets, seeds=seeds, margin=0.2), "erm")
        found = held_out_estimate(comparison.rows[0], comparison.targets)
        return found.low, found.high, found.patients

    assert estimate("a", 1) == estimate("a", 8) == estimate(["ab", "bc"], 1) == pytest.approx((0.4, 0.8, 9))
    low, high, patients = estimate("ab", 8)
    assert 0.4 < low < 0.6 - 0.2 / 2**0.5 and 0.6 + 0.2 / 2**0.5 < high < 0.8 and patients == 18


@pytest.mark.parametrize("samples", [30, 50, 200])
def test_the_best_of_eight_coins_seldom_works(samples):
    random, labels = np.random.default_rng(samples), np.arange(samples // 2) % 2
    results = [run for method in "klmnopqr" for run in runs(method, 0.5, seeds=1)]
    # An estimate depends only on the number of right answers.
    answers = (np.eye(2)[np.where(np.arange(len(labels)) < right, labels, 1 - labels)] for right in range(samples))
    estimates = [METRICS["accuracy"].estimate(each, labels, np.arange(len(labels))) for each in answers]
    works = []
    for _ in range(200):
        for run in results:
            run.estimates["test"] = estimates[random.binomial(len(labels), 0.5)]
            run.scores[0].value = run.estimates["test"].value
        works.append(recommended(results).estimate.works)
    assert np.mean(works) < 0.05


def test_erm_that_does_not_work_is_no_fallback_for_a_method_that_does():
    found = recommended(runs("erm", 0.02, seeds=1, metric="dice") + runs("gin", 0.6, seeds=1, metric="dice"))
    assert found.estimate.works and found.choice.method == "gin" and not found.beyond_noise


@pytest.mark.parametrize(("noise", "method"), [(0.1, "tafcal"), (2, "erm")])
def test_an_error_that_should_be_low_is_picked_recommended_and_shown_as_one(noise, method, monkeypatch):
    days = {"metric": "days_off", "guessing": 10}
    made = runs("erm", 5, 4, **days) + runs("fnn", 8, 4, **days)
    made += runs("tafcal", 2, 6, swept={TAU: "x"}, **days) + runs("tafcal", 3, 4, swept={TAU: "y"}, noise=noise, **days)
    made += runs("tafcal", 1, None, swept={TAU: "z"}, **days)  # nothing to pick it by
    study = read_study(V1 / "benchmark")[0]
    monkeypatch.setattr(Results, "record", lambda self, run: SimpleNamespace(provenance=study.provenance))
    results = Results(V1, study, made, {})
    table, advice = tables.scores(results), advise(results)
    assert table.title == "Held-out error in days" and table.rows[-1][1] == f"3.000 ± {noise:.3f}"
    assert (advice.method, advice.works) == (method, True) and "=picked) leads erm by 2.000" in advice.reasons
