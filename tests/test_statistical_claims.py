"""Every promise to a user is a statistical claim. Simulations with a known truth show how often each is wrong."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from farfield.metrics import dice
from farfield.metrics.metric import METRICS, Estimate, mean_of_sites
from farfield.metrics.segmentation import blind_dices
from farfield.pipeline.card import Verdict
from farfield.tasks.classification.confidence import fit_review

RUNS = 400


def over_sites(metric, results, references, patients, sites):
    parts = np.array_split(np.arange(len(results)), sites)
    return mean_of_sites(METRICS[metric].estimate(results[each], references[each], patients[each]) for each in parts)


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize(("count", "sites", "pictures_a_patient"), [(30, 2, 1), (50, 3, 1), (200, 5, 1), (200, 2, 10)])
def test_a_coin_seldom_works(metric, count, sites, pictures_a_patient):
    random, patients = np.random.default_rng(0), np.arange(count) // pictures_a_patient
    labels = patients % 2
    draws = (np.eye(2)[random.integers(2, size=count)[patients]] for _ in range(RUNS))
    assert np.mean([over_sites(metric, each, labels, patients, sites).works for each in draws]) < 0.05


def test_a_good_classifier_works_on_thirty_samples():
    random, labels = np.random.default_rng(0), np.arange(30) % 2
    draws = (np.eye(2)[labels ^ (random.random(30) < 0.1)] for _ in range(RUNS))
    assert np.mean([over_sites("accuracy", each, labels, np.arange(30), 2).works for each in draws]) > 0.9


@pytest.mark.parametrize("count", [30, 50, 200])
@pytest.mark.parametrize(
    ("empty", "filled", "left_blank"), [(0.6, 0.1, 1), (0.6, 0.1, 0.9), (0, 0.4, 0), (0.3, 0.3, 0.5)]
)
def test_a_segmenter_that_does_not_look_seldom_works(count, empty, filled, left_blank):
    random, masks = np.random.default_rng(0), np.array([np.zeros(100, int), np.arange(100) < 100 * filled])
    blind = np.array([blind_dices(each) for each in masks])
    dices = np.array([[dice(np.full(100, said), each) for said in (0, 1)] for each in masks])
    np.testing.assert_allclose(blind, dices)
    works = []
    for _ in range(RUNS):
        kinds, said = (random.random((2, count)) >= [[empty], [left_blank]]).astype(int)
        works.append(over_sites("dice", dices[kinds, said], blind[kinds], np.arange(count), 3).works)
    assert np.mean(works) < 0.05


@pytest.mark.parametrize("metric", ["accuracy", "dice"])
def test_an_interval_holds_the_truth_when_a_patients_pictures_are_alike(metric):
    random, patients, held = np.random.default_rng(0), np.arange(200) // 10, []
    for _ in range(RUNS):
        right = random.random(200) < random.beta(1.4, 0.6, 20)[patients]
        arrays = (1.0 * right, np.zeros((200, 2))) if metric == "dice" else (np.eye(2)[1 * right], np.ones(200, int))
        found = METRICS[metric].estimate(*arrays, patients)
        held.append(found.low <= 0.7 <= found.high)
    assert 0.92 < np.mean(held) < 0.995 and str(found).endswith("n = 200 from 20 patients)")


def test_the_bootstrap_gives_any_metric_an_interval():
    random, labels = np.random.default_rng(0), np.arange(200) % 2
    draws = [np.eye(2)[labels ^ (random.random(200) < 0.2)] for _ in range(300)]
    found = METRICS["macro_f1"].estimate(draws[0], labels, np.arange(200))
    spread = np.std([f1_score(labels, each.argmax(1), average="macro") for each in draws])
    assert found.high - found.low == pytest.approx(2 * 1.96 * spread, rel=0.2) and found.low < found.value < found.high


def test_a_site_of_one_mislabelled_picture_hardly_moves_the_mean():
    labels = np.arange(16) % 2
    flawless = METRICS["accuracy"].estimate(np.eye(2)[labels], labels, np.arange(16))
    wrong = METRICS["accuracy"].estimate(np.eye(2)[:1], np.ones(1, int), np.zeros(1))
    assert mean_of_sites([flawless, flawless, flawless, wrong]).value == pytest.approx(48 / 49)


@pytest.mark.parametrize("count", [30, 100, 500])
@pytest.mark.parametrize("best", [0.94, 0.97, 1])
def test_the_review_threshold_keeps_its_promise(count, best):
    """Confidence is uniform, and a picture is right with a probability that rises to `best` with it."""
    random, kept, backed = np.random.default_rng(0), [], []
    for _ in range(RUNS // 2):
        sure = random.random(count)
        labels = (random.random(count) > best - 0.1 * (1 - sure) ** 2).astype(int)
        review = fit_review(np.stack([1 + sure, 1 - sure], 1) / 2, labels, np.arange(count), 0.95)
        backed.append(review.below <= 1)
        kept.append(not backed[-1] or best - 0.1 * (2 - 2 * review.below) ** 2 / 3 >= 0.95)
    assert np.mean(kept) >= 0.9
    assert np.mean(backed) > 0.9 if (count, best) == (500, 1) else count > 30 or not any(backed)


def test_a_verdict_says_what_was_shown_and_gives_both_of_its_ranges():
    score = Estimate(metric="accuracy", value=0.57, low=0.47, high=0.66, guessing=0.38, n=100, patients=100)
    assert score.works and str(Verdict(score=score, on="left-out sites", next_site=(0.4, 0.7))) == (
        "The model's accuracy on left-out sites is 57% (47% to 66%, n = 100). That beats guessing, which reaches 38%. "
        "Sites differ, so four new sites in five should score between 40% and 70%."
    )
