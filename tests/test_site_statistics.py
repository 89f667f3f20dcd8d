"""What a model stores of its sources, and what `check` makes of it, on simulated numbers."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from farfield.adaptation import prototypes
from farfield.adaptation.adapted_model import backed_review
from farfield.adaptation.choice import promises_gain
from farfield.adaptation.cross_validation import Scored
from farfield.adaptation.findings import Findings, site_shift
from farfield.adaptation.objections import only_classes
from farfield.adaptation.to_label import labels_to_pin
from farfield.data.dataset import Sample
from farfield.data.preprocessing import Preprocessing
from farfield.metrics.metric import METRICS
from farfield.pipeline.card import ModelCard
from farfield.pipeline.familiarity import LEAST_PATIENTS, Familiarity
from farfield.tasks.classification.confidence import fit_temperature, tempered
from farfield.tasks.classification.task import Classification
from farfield.tasks.outcomes import Outcome
from farfield.tasks.source_statistics import SourceStatistics

WIDTH = 96
ONE_ANSWER = {"task": "classification", "preprocessing": Preprocessing(size=32)}


class Styles:
    """Three sources, whose 96 numbers are driven by a few common factors with heavy tails."""

    def __init__(self, seed, factors):
        self.random = np.random.default_rng(seed)
        self.loadings = self.random.normal(size=(factors, WIDTH)) / np.sqrt(factors)
        self.centres = self.random.normal(0, 0.5, (4, WIDTH))

    def draw(self, sites, count):
        factors = self.random.standard_t(6, (count, len(self.loadings)))
        noise = self.random.normal(0, 0.2, (count, WIDTH))
        return self.centres[self.random.choice(sites, count)] + factors @ self.loadings + noise

    def fitted(self, count):
        sources = [self.draw([site], count) for site in range(3)]
        return Familiarity.of(np.concatenate(sources), np.concatenate(sources), sources)


@pytest.mark.parametrize("factors", [1, 5, 40])
@pytest.mark.parametrize("stored", [4, 100])
def test_the_site_test_rarely_raises_a_false_alarm(factors, stored):
    alarms = []
    for seed in range(25):
        styles = Styles(seed, factors)
        known = styles.fitted(stored)
        for sites in ([0, 1, 2], [1]):
            alarms += [known.site_shift(styles.draw(sites, count), 0) > 1 for count in (1, 5, 50, 400)]
    assert np.mean(alarms) < 0.05


def test_a_site_shows_what_its_samples_do_not():
    styles = Styles(0, 5)
    known, site = styles.fitted(100), styles.draw([3], 50)
    assert np.mean([known.is_unfamiliar(style) for style in site]) < 0.1
    assert known.site_shift(site, 0) > 1


def test_many_pictures_of_a_few_patients_are_no_unfamiliar_site(monkeypatch):
    styles, patients = Styles(0, 5), np.arange(100) // 25
    card = ModelCard.model_construct(familiarity=styles.fitted(100))
    monkeypatch.setattr(ModelCard, "make_task", lambda _: Classification)
    assert np.mean([site_shift(card, styles.draw([1], 4)[patients], patients) > 1 for _ in range(100)]) < 0.05


def as_outcomes(styles, patients):
    return [Outcome(Sample("", ()), name, None, style, 0, None) for style, name in zip(styles, patients, strict=True)]


@pytest.mark.parametrize(("validated", "pictures_a_patient"), [(2, 1), (2, 5), (20, 1)])
def test_the_least_that_sets_a_threshold_flags_about_one_familiar_sample_in_twenty(validated, pictures_a_patient):
    flagged, patients = [], np.arange(max(LEAST_PATIENTS, 2 * validated)).repeat(pictures_a_patient)
    for seed in range(150):
        styles, first = Styles(seed, 5), validated * pictures_a_patient
        outcomes = as_outcomes(styles.draw([0, 1, 2], 40)[patients], patients)
        known = Familiarity.fit(outcomes[first:], outcomes[:first])
        flagged.append(np.mean(known.distances(styles.draw([0, 1, 2], 100)) > known.threshold))
    assert 0.02 < np.mean(flagged) < 0.06  # one in 21, but for the chance of 150 models


def test_many_pictures_of_too_few_patients_set_no_threshold():
    patients = np.arange(LEAST_PATIENTS - 1).repeat(5)
    outcomes = as_outcomes(Styles(0, 5).draw([0], len(patients)), patients)
    assert Familiarity.fit(outcomes[25:], outcomes[:25]).is_unfamiliar(np.full(WIDTH, 9)) is None


@pytest.mark.parametrize(
    ("stored", "count", "outliers", "unfamiliar", "first"),
    [
        (100, 40, 0, False, "This site looks like"),
        (100, 40, 8, False, "Part of this site differs"),
        (100, 2, 2, None, "It is not known"),
        (4, 40, 0, None, "It is not known"),
    ],
)
def test_the_first_sentence_of_a_check_agrees_with_its_counts(stored, count, outliers, unfamiliar, first, monkeypatch):
    styles = Styles(0, 5)
    card = ModelCard.model_construct(familiarity=styles.fitted(stored), metric="dice")
    monkeypatch.setattr(ModelCard, "make_task", lambda _: Classification)
    site = np.tile(styles.centres[0], (count, 1))
    site[:outliers] += 9 * (-1) ** np.arange(outliers)[:, None]  # they cancel in the average
    found = Findings(card, site, site, np.arange(count)).summary()
    assert found["unfamiliar_site"] is unfamiliar and found["verdict"][0].startswith(first)
    assert found["unfamiliar_samples"] == (outliers if stored == 100 else None)


def test_an_older_model_tests_against_its_sources_joint_mean():
    styles = Styles(0, 5)
    older = styles.fitted(85).model_copy(update={"sources": []})
    assert np.mean([older.site_shift(styles.draw([0, 1, 2], 50), 256) > 1 for _ in range(100)]) < 0.05
    assert older.site_shift(styles.draw([3], 50), 256) > 1


def answers(separation, count, seed=0, classes=range(5)):
    """Of the best possible classifier for five Gaussian classes."""
    random = np.random.default_rng(seed)
    references = random.choice(classes, count)
    points = separation * np.eye(5)[references] + random.normal(size=(count, 5))
    return special.softmax(3 * points, axis=1), references


def source_statistics(separation=3, count=1000, seed=0):
    probabilities, references = answers(separation, count, seed)
    return SourceStatistics.of(probabilities, METRICS["accuracy"].estimate(probabilities, references, np.arange(count)))


def estimate(sources, probabilities):
    card, count = (
        ModelCard.model_construct(source_statistics=sources, metric="accuracy", classes=list("abcde"), **ONE_ANSWER),
        len(probabilities),
    )
    return Findings(card, np.zeros((count, 1)), np.log(probabilities), np.arange(count), probabilities).summary()


def test_prototypes_are_a_shrunken_linear_discriminant(monkeypatch):
    monkeypatch.setattr(prototypes, "ROUNDS", 1)
    random, labels = np.random.default_rng(0), np.repeat(range(3), [30, 20, 10])
    features = random.normal(size=(3, 8))[labels] + random.normal(size=(60, 8)) @ random.normal(size=(8, 8)) + 5
    weight, bias = prototypes.prototype_head(features, np.eye(3)[labels])
    theirs = LinearDiscriminantAnalysis("lsqr", covariance_estimator=ShrunkCovariance(shrinkage=0.75)).fit(
        features, labels
    )
    covariance = 4 * theirs.covariance_  # it mixes in what ours adds
    densities = [stats.multivariate_normal(mean, covariance).logpdf(features) for mean in theirs.means_]
    expected = special.softmax(np.stack(densities, 1) + np.log(theirs.priors_), axis=1)
    np.testing.assert_allclose(special.softmax(features @ weight.T + bias, axis=1), expected, atol=1e-4)


@pytest.mark.parametrize("separation", [1.5, 3])
@pytest.mark.parametrize("labelled", [30, 100, 500])
def test_the_range_holds_the_accuracy_of_a_site_like_the_sources(separation, labelled):
    missed = given = 0
    for seed in range(150):
        probabilities, references = answers(separation, (30, 100, 500)[seed % 3], 1000 + seed)
        if ends := estimate(source_statistics(separation, labelled, seed), probabilities)["expected_range"]:
            given += 1
            missed += not ends[0] <= np.mean(probabilities.argmax(1) == references) <= ends[1]
    assert missed <= 0.05 * 150 and (given > 75 or labelled == 30)


@pytest.mark.parametrize("labelled", [100, 500])
@pytest.mark.slow
def test_the_range_holds_the_accuracy_of_an_unfamiliar_site(labelled, monkeypatch):
    monkeypatch.setattr(Findings, "shift", 2)
    held = []
    for seed in range(150):
        random = np.random.default_rng(seed)
        probabilities, references = answers(random.uniform(1.5, 3), (30, 100)[seed % 2], 1000 + seed)
        probabilities = special.softmax(
            np.log(probabilities) + random.normal(0, 1.5, 5), axis=1
        )  # favours some classes
        if ends := estimate(source_statistics(3, labelled, seed), probabilities)["expected_range"]:
            held.append(ends[0] <= np.mean(probabilities.argmax(1) == references) <= ends[1])
    assert np.mean(held) >= 0.95 and len(held) > 30


def test_a_dozen_labels_give_no_estimate():
    assert estimate(source_statistics(count=12), answers(3, 200, 1)[0])["expected_accuracy"] is None


def test_no_more_is_expected_than_the_answers_shares_allow():
    found = estimate(source_statistics(), answers(3, 500, 1, classes=[0, 1])[0])  # sure answers, of two classes in five
    assert found["expected_accuracy"] is None and "at most 4" in found["verdict"][-2]


def scored(metric, results, references, per_patient=1):
    return Scored(metric, results, references, np.arange(len(results)) // per_patient)


@pytest.mark.parametrize(("count", "per_patient"), [(2, 1), (5, 1), (8, 4), (30, 1), (60, 5)])
@pytest.mark.parametrize("metric", ["accuracy", "dice"])
def test_an_equal_model_is_rarely_called_better_than_its_parent(metric, count, per_patient, monkeypatch):
    monkeypatch.setattr("farfield.metrics.metric.RESAMPLES", 30)
    random, better = np.random.default_rng(0), 0
    for _ in range(100):
        shares = random.beta(3, 2, (2, count // per_patient)).repeat(per_patient, 1)  # a patient's samples agree
        results = np.stack([shares, np.full_like(shares, 0.55)], -1) if metric == "accuracy" else shares
        ours, theirs = (scored(metric, each, np.zeros(count, int), per_patient) for each in results)
        gain, margin = ours.gain_over(theirs)
        better += gain > margin
    assert better <= 5


def test_the_paired_margin_is_students():
    before = np.random.default_rng(0).uniform(0.2, 0.7, 200)
    after = before + np.random.default_rng(1).normal(0.1, 0.2, 200)
    gain, margin = scored("dice", after, after).gain_over(scored("dice", before, before))
    assert (gain - margin, gain + margin) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval(), abs=0.003
    )


@pytest.mark.parametrize("labels", [4, 30, 200])
@pytest.mark.parametrize("separation", [1.5, 3])
def test_the_review_threshold_of_a_few_labels_keeps_its_promise(labels, separation):
    site, truth = answers(separation, 2000, 999)
    kept_promise, marked = [], []
    for seed in range(60):
        probabilities, references = answers(separation, labels, seed)
        temperature = fit_temperature(probabilities, references)
        confidence, labelled = tempered(site, temperature).max(1), scored("accuracy", probabilities, references)
        review = backed_review(tempered(probabilities, temperature), labelled, confidence, 0.95)
        if review is None:
            assert labels == 4
            continue
        assert review.accuracy > 1 / 5
        kept = confidence >= review.below
        kept_promise.append(np.mean(site.argmax(1)[kept] == truth[kept]) >= review.accuracy)
        marked.append(1 - kept.mean())
    assert np.mean(kept_promise) >= 0.95 and np.mean(marked) < 0.6


def test_labels_that_back_no_more_than_guessing_give_no_review_rule():
    probabilities, confidence = np.tile([0.9, 0.1], (10, 1)), np.linspace(0.5, 0.9, 40)
    seven, ten = (scored("accuracy", probabilities, (np.arange(10) >= right).astype(int)) for right in (7, 10))
    assert backed_review(probabilities, seven, confidence, 0.95) is None  # Wilson's interval starts at 40%
    assert backed_review(probabilities, ten, confidence, 0.95).accuracy == 0.72


@pytest.mark.parametrize(("expected", "truth"), [(None, 0.5), ((0.8, 0.95), 0.8), ((0.4, 0.7), 0.5)])
@pytest.mark.parametrize("samples", [200, 5000])
def test_so_many_random_labels_pin_the_score(expected, truth, samples):
    count = labels_to_pin(expected, samples)
    right = np.arange(count + 1)
    chance = stats.hypergeom.pmf(right, samples, round(truth * samples), count)[
        abs(right / count - truth) <= 0.05
    ].sum()
    assert 0.94 < chance < 0.985


@pytest.mark.parametrize(("count", "child", "least", "most"), [(20, 0.75, 0.85, 1), (500, 0.6, 0, 0.05)])
@pytest.mark.slow
def test_the_usual_gain_decides_on_a_few_labels_and_many_overrule_it(count, child, least, most, monkeypatch):
    monkeypatch.setattr("farfield.metrics.metric.RESAMPLES", 30)
    random, labels, taken = np.random.default_rng(0), np.ones(count, int), []
    for _ in range(100):
        after, before = (scored("accuracy", np.eye(2)[1 * (random.random(count) < p)], labels) for p in (child, 0.7))
        taken.append(promises_gain(after, before))
    assert least <= np.mean(taken) <= most


@pytest.mark.parametrize("seed", range(3))
def test_few_classes_are_seen_even_where_a_shift_scatters_the_answers(seed):
    for classes in ([3], [1, 4]):
        probabilities, references = answers(1.2, 600, seed, classes)
        assert np.mean(~np.isin(probabilities.argmax(1), classes)) > 0.3
        assert set(references) <= set(only_classes(probabilities, source_statistics(), trained_backbone=True))
    assert only_classes(answers(1.2, 600, seed)[0], source_statistics(), trained_backbone=True) == []
