"""How `auto` spends its minutes: the shipped portfolio on made-up machines, with no network and no clock."""

from types import SimpleNamespace

import pytest

from farfield.automl.plan import Fill, Learn, LeaveOut, Open, Pace, Progress, Skip, minutes_for_an_estimate, next_work
from farfield.automl.portfolio import shortlist

SAMPLE = {
    "dinov2-small": 0.11,
    "convnext-object": 0.05,
    "convnext-tiny": 0.09,
    "dinov2-base": 0.43,
    "siglip2-base": 0.59,
}
SAMPLE |= {"dinov2-small-decoder": 0.2, "dinov2-base-decoder": 0.7}
START_UP = 15


def pace_of(candidate, speed):
    """Seconds on a slow core, divided by the `speed`."""
    sample = SAMPLE.get(candidate.name, 0.05) / speed
    if not candidate.steps:
        return Pace(sample, sample, 0.01 * sample, megabytes=200)
    step = (0.07 if candidate.frozen else 0.25) / speed
    return Pace(sample, sample, 0.006 / speed * candidate.frozen, step, 0.04 / speed, 50 * sample, megabytes=100)


def simulate(task, minutes, speed, samples, *, folds=3, pictures=True, slower=1.0):
    """Work takes `slower` times as long as its pace says, and the team stays the choice."""
    listed = shortlist(task, "cpu", None, {}, plain_pictures=pictures)
    candidates, known = {each.name: each for each in listed}, Progress(60 * minutes, samples, folds)
    used, done = START_UP / speed, []
    while work := next_work(listed, known, known.seconds - used):
        done.append(work)
        assert len(done) < 100
        match work:
            case Open(name):
                known.paces[name], used = pace_of(candidates[name], speed), used + 4 / speed
                views = candidates[name].settings.get("train.views", 2 if task == "segmentation" else 0)
                known.missing |= {name: [known.samples] * (1 + views)} if candidates[name].frozen else {}
            case Skip(name, why):
                known.skipped[name] = why
            case Fill(name, view, seconds):
                each = known.paces[name].view * slower
                count = min(known.missing[name][view], max(4, int(seconds / each)))
                known.missing[name][view], used = known.missing[name][view] - count, used + count * each
                if not known.team:
                    known.samples, known.missing[name] = count, [0] + [count] * (len(known.missing[name]) - 1)
                known.team += (name,) * (name not in known.team and not known.missing[name][0])
            case LeaveOut(members, steps):
                used += seconds_of(known, members, steps, folds, 1 - 1 / folds) * slower
                used += sum(known.samples * known.paces[each].answer + known.paces[each].trying for each in members)
                known.folded, known.choice = known.folded | set(members), known.choice or members
            case Learn(members, steps, early):
                used += seconds_of(known, members, steps, 1, 1) * slower + 2
                known.has_model, known.learned = True, () if early else members
    final = [each for each in done if isinstance(each, Learn)][-1]
    return SimpleNamespace(known=known, used=used, done=done, final=final, candidates=candidates)


def seconds_of(known, members, steps, fits, share):
    rows = {name: sum(known.samples - each for each in known.missing.get(name, [0])) for name in members}
    return fits * sum(share * rows[e] * known.paces[e].row + (steps or 0) * known.paces[e].step for e in members)


@pytest.mark.parametrize("task", ["classification", "segmentation"])
@pytest.mark.parametrize("minutes", [1, 2, 5, 30])
@pytest.mark.parametrize("speed", [1, 4])
@pytest.mark.parametrize("samples", [60, 273, 5000])
def test_the_data_comes_first_and_the_minutes_are_kept(task, minutes, speed, samples):
    run = simulate(task, minutes, speed, samples)
    first = next(iter(run.known.paces.values()))
    affordable = (60 * minutes - 40 / speed - 6) / first.view  # after the start, the shortest fit and the page
    assert run.known.samples >= min(samples, 0.8 * affordable)
    assert not run.final.early and run.used <= 1.05 * 60 * minutes


def test_two_minutes_on_a_slow_core_learn_masks_from_every_one_of_273_pictures():
    run = simulate("segmentation", 2, 1, 273)
    assert run.known.samples == 273 and run.used > 0.95 * 120


@pytest.mark.parametrize("task", ["classification", "segmentation"])
@pytest.mark.parametrize("samples", [273, 1000])
def test_five_minutes_are_used_while_there_is_work(task, samples):
    assert 0.93 * 300 < simulate(task, 5, 1, samples).used < 1.05 * 300


def test_a_machine_that_slows_down_costs_views_and_not_the_deadline():
    assert simulate("classification", 5, 1, 273, slower=1.4).used < 1.05 * 300


def test_more_minutes_add_members_and_never_take_one_away():
    teams = [simulate("classification", minutes, 1, 300).final.members for minutes in (1, 2, 5, 15)]
    assert [len(each) for each in teams] == sorted(map(len, teams)) and (len(teams[0]), len(teams[-1])) == (1, 5)


@pytest.mark.parametrize(("minutes", "pictures"), [(2, True), (15, False)])
def test_starved_folds_are_left_out_and_the_minutes_that_it_names_have_room_for_them(minutes, pictures):
    short = simulate("segmentation", minutes, 1, 273, pictures=pictures)
    assert not short.known.folded
    needed = minutes_for_an_estimate([short.candidates[each] for each in short.final.members], short.known, short.used)
    assert simulate("segmentation", needed, 1, 273, pictures=pictures).known.folded
    assert pictures or short.final.steps * 0.25 > 0.9 * 60 * minutes  # the one network has had the time
