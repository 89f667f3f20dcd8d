"""The choice and the estimate of `auto`, on tables worked by hand and on simulations with a known truth."""

import numpy as np
import pytest

from farfield.automl.final_model import mean_after_choosing
from farfield.automl.next_site import next_site
from farfield.automl.table import LeftOutTable
from farfield.data.dataset import Labels, Sample
from farfield.data.preprocessing import Preprocessing
from farfield.metrics.metric import METRICS
from farfield.tasks import Classification
from farfield.tasks.multilabel import MultiLabel
from farfield.tasks.outcomes import Outcome

TASK = Classification(["0", "1"], Preprocessing(size=32))


def column(**sites):
    """For each site, the probability that each sample's own class gets."""
    return [
        Outcome(Sample(f"{site}{n}", (), site, str(n % 2)), f"{site}{n}", None, None, 0, np.roll([p, 1 - p], n % 2))
        for site, probabilities in sites.items()
        for n, p in enumerate(probabilities)
    ]


def right_on(count, of=100, sure=0.9):
    return np.where(np.arange(of) < count, sure, 1 - sure)


def table(head_start=0, **columns):
    first, *others = named = {(name,): each for name, each in columns.items()}
    return LeftOutTable(TASK, "accuracy", named, first, others, head_start)


def estimates(found):
    return list(found.estimates(lambda members: (TASK, found.columns[members])).values())


def test_a_lead_counts_by_its_paired_error():
    """Ten more right answers have an error of 3 points if they are all that differs, and else of over 7."""
    first = column(a=right_on(60))
    assert table(first=first, other=column(a=right_on(70))).choice == ("other",)
    assert table(first=first, other=column(a=right_on(70)[::-1])).choice == ("first",)


def test_a_lead_at_one_site_and_a_loss_at_the_other_change_no_choice():
    first, other = column(a=right_on(60), b=right_on(60)), column(a=right_on(90), b=right_on(55))
    assert table(first=first, other=other).choice == ("first",)


def test_a_head_start_holds_against_a_small_lead_only():
    def choice(right):
        return table(0.05, first=column(a=right_on(70)), other=column(a=right_on(right))).choice

    assert (choice(80), choice(90)) == (("first",), ("other",))


def test_a_member_is_dropped_only_if_it_is_well_behind_the_best_and_beyond_the_noise():
    def choice(drops=True, **members):
        columns = {(name,): column(a=each, b=each) for name, each in members.items()}
        return LeftOutTable(TASK, "accuracy", columns, tuple(members), drops_members=drops).choice

    members = {"best": right_on(90), "close": right_on(87), "behind": right_on(80)}  # leads of 40, 37 and 30
    assert choice(**members) == ("best", "close")
    assert choice(drops=False, **members) == ("best", "close", "behind")
    assert choice(best=right_on(14, of=20), unlucky=right_on(12, of=20)[::-1]) == ("best", "unlucky")


def test_a_model_of_one_site_is_not_made_surer_than_its_networks():
    outcomes = [column(a=right_on(98, sure=0.7))]
    found = [TASK.calibrator.fit(outcomes, 0.95, one_site=each)[0][-1].value for each in (False, True)]
    assert found[0] < 0.5 and found[1] == 1


def test_each_sites_estimate_is_of_what_the_other_sites_would_choose():
    steady = column(**dict.fromkeys("abc", right_on(70)))
    lucky = column(a=right_on(95), b=right_on(95), c=right_on(60))
    assert [each.value for each in estimates(table(steady=steady, lucky=lucky))] == [0.7, 0.7, 0.6]


def test_a_site_at_which_no_auc_is_defined_is_not_scored():
    def site(name, has):
        samples = (Sample(f"{name}{n}", (), name, labels=Labels(("u",) * own, None)) for n, own in enumerate(has))
        return [
            Outcome(e, e.name, None, None, 0, np.array([0.1 + 0.8 * own])) for e, own in zip(samples, has, strict=True)
        ]

    columns = {("x",): site("a", [0, 1, 1]) + site("b", [0, 0, 0])}
    found = LeftOutTable(MultiLabel(["u"], Preprocessing(size=32)), "auc", columns, ("x",))
    assert found.values(("x",)) == {"a": 1} and found.mean(("x",)) == 1


@pytest.mark.parametrize("count", [30, 200])
def test_the_best_of_several_coins_seldom_works(count, monkeypatch):
    monkeypatch.setattr("farfield.metrics.metric.RESAMPLES", 10)
    random, works = np.random.default_rng(0), []
    for _ in range(100):
        coins = {name: column(a=random.random(count // 2), b=random.random(count // 2)) for name in "xyz"}
        works.append(mean_after_choosing(estimates(table(**coins)), had_options=True).works)
    assert np.mean(works) < 0.05


def test_no_error_in_120_samples_does_not_promise_as_much_of_the_next_site():
    low, high = next_site(estimates(table(first=column(**dict.fromkeys("abc", right_on(40, of=40))))))
    assert 0.8 < low < 0.95 and high == 1


@pytest.mark.parametrize("sites", [2, 3, 5])
@pytest.mark.parametrize(("count", "mean"), [(30, 0.7), (100, 0.85), (500, 0.7)])
def test_the_interval_holds_the_next_sites_score_about_four_times_in_five(sites, count, mean):
    """Data sets differ in how much their sites do: by 3 to 15 points."""
    random, labels, held = np.random.default_rng(0), np.arange(count) % 4, []
    for _ in range(200):
        strength = mean * (1 - mean) / random.uniform(0.03, 0.15) ** 2 - 1
        *sources, truth = random.beta(mean * strength, (1 - mean) * strength, sites + 1)
        answers = (np.eye(4)[(labels + (random.random(count) > each)) % 4] for each in sources)
        low, high = next_site([METRICS["accuracy"].estimate(each, labels, np.arange(count)) for each in answers])
        held.append(low <= truth <= high)
    assert 0.7 < np.mean(held) < 0.92
