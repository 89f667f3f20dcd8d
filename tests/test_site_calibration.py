"""Finding the shift of a site's scores, on simulated scores whose shift is known."""

import numpy as np
import pytest
from scipy import special

from farfield.adaptation.centring import site_shifts, with_moved_thresholds
from farfield.adaptation.shift import find_shift
from farfield.data.preprocessing import Preprocessing
from farfield.pipeline.card import ModelCard
from farfield.tasks.clusters import Clusters
from farfield.tasks.steps import Thresholds


def site(mix, lead, offset=0, count=500, seed=0, noise=1):
    random = np.random.default_rng(seed)
    classes = random.choice(len(mix), count, p=mix)
    return lead * np.eye(len(mix))[classes] + random.normal(0, noise, (count, len(mix))) + offset, classes


def card(task, classes, clusters, steps=()):
    fields = {"classes": classes, "clusters": clusters, "steps": list(steps), "preprocessing": Preprocessing(size=32)}
    return ModelCard.model_construct(task=task, **fields)


def test_clusters_recover_the_lead_the_noise_and_the_centre_of_uneven_classes():
    found = Clusters.of(*site((0.7, 0.2, 0.1), 3, [1, 0, -1], count=5000, noise=2))
    assert (found.lead, found.noise, *found.centre) == pytest.approx((3, 4, 1, 0, -1), abs=0.15)
    assert Clusters.of(*site((0.5, 0.5), -1)) is None and Clusters.of(*site((1, 0), 3)) is None


@pytest.mark.parametrize("mix", [(0.5, 0.5), (0.9, 0.1), (0.25,) * 4, (0.7, 0.1, 0.1, 0.1), (0.5, 0.5, 0, 0)])
def test_an_offset_is_told_from_a_mix_of_classes_that_lie_apart(mix):
    classes = len(mix)
    sources = Clusters.of(*site([1 / classes] * classes, 5, seed=1))
    for offset in (np.zeros(classes), np.linspace(-1, 1, classes)):
        scores, winners = site(mix, 4, offset)
        found = find_shift(scores, sources, np.full(classes, 2.0))
        np.testing.assert_allclose(found.offset, offset, atol=0.35)
        np.testing.assert_allclose(found.mix, np.bincount(winners, minlength=classes) / len(winners), atol=0.05)


def test_where_classes_merge_a_known_mix_or_labels_tell_the_offset():
    sources, errors = card("classification", ["a", "b"], [Clusters.of(*site((0.5, 0.5), 2, seed=99))]), []
    for seed in range(8):
        scores, classes = site((0.9, 0.1), 1.2, [-0.5, 0.5], seed=seed)
        known = [({}, None), ({"a": 0.87, "b": 0.13}, None), ({}, classes[:60])]
        errors.append([abs(site_shifts(sources, scores, *each)[0].offset[1] - 0.5) for each in known])
    unknown, by_mix, by_labels = np.mean(errors, 0)
    assert max(by_mix, by_labels) < 0.8 * unknown and by_mix < 0.2


def test_a_threshold_keeps_its_sensitivity_at_a_site_whose_scores_moved_and_shrank():
    def probabilities(scores):
        return special.softmax(scores, 1)[:, 1]

    (scores, classes), (moved, truth) = site((0.5, 0.5), 3, count=4000), site((0.5, 0.5), 1.8, [0.8, -0.8], 4000, 1)
    threshold = Thresholds(values={"b": np.quantile(probabilities(scores)[classes == 1], 0.1)}, sensitivity=0.9)
    model = card("classification", ["a", "b"], [Clusters.of(scores, classes)], [threshold])
    shifts = site_shifts(model, moved, {"a": 0.5, "b": 0.5})
    (after,) = with_moved_thresholds(model, shifts)
    assert np.mean(probabilities(moved)[truth == 1] >= threshold.values["b"]) < 0.4
    assert np.mean(probabilities(moved - shifts[0].offset)[truth == 1] >= after.values["b"]) == pytest.approx(
        0.9, abs=0.06
    )


def test_each_of_several_labels_is_a_contest_of_its_own():
    random, offsets = np.random.default_rng(0), np.array([2, -1.5])
    has = random.random((2, 800, 2)) < [0.5, 0.1]
    at_sources, at_site = 5 * has - 3 + random.normal(size=has.shape)
    model = card("multilabel", ["common", "rare"], [])
    calibrator = model.make_task().calibrator
    model.clusters = list(map(Clusters.of, calibrator.contests(at_sources), calibrator.winners(has[0] * 1.0)))
    found = calibrator.of_outputs([each.offset for each in site_shifts(model, at_site + offsets, {})])
    np.testing.assert_allclose(found, offsets, atol=0.3)


def test_a_class_that_no_source_had_takes_no_part():
    scores = np.c_[site((0.5, 0.5), 4, [1, -1])[0], np.full(500, -1e4)]
    (found,) = site_shifts(card("classification", list("abc"), []), scores, {})
    np.testing.assert_allclose(found.offset, [1, -1, 0], atol=0.3)
