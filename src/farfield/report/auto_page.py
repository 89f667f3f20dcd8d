"""What `auto` found, in words and as a leaderboard."""

from collections.abc import Sequence

from farfield.automl.summary import AutoSummary
from farfield.core.errors import abridge
from farfield.display.tables import Table
from farfield.metrics.metric import METRICS, percent
from farfield.pipeline.card import ModelCard

FAR_LONGER = 3  # times the steps
MAGNIFIED = 2  # times the size of another site's objects
WIDE = 0.4  # of the way from guessing to a perfect score


def auto_verdict(summary: AutoSummary, card: ModelCard, remarks: Sequence[str] = ()) -> list[str]:
    """The first sentence is the one to read."""
    verdict = [*_expectation(summary, card), *remarks]
    if summary.not_estimated:
        verdict.append(f"There was no time to leave out {abridge(summary.not_estimated)}: give more minutes for that.")
    about = {each.name: each.about for each in summary.tried if each.name in summary.members}
    verdict.append(f"The model is {summary.chosen}{': ' if about else ''}{', averaged with '.join(about.values())}.")
    if steps := [step.kind for step in card.steps if step in card.make_task().calibrator.optional_steps()]:
        verdict.append(f"It takes these further steps, which were tried on left-out data: {', '.join(steps)}.")
    if card.review and card.review.below > 1:
        verdict.append(
            f"No level of confidence is shown to give {percent(card.review.accuracy)} accuracy, "
            "so every picture is marked for review."
        )
    if score := summary.target_score:
        doubt = "" if score.works else f" Guessing reaches {METRICS[score.metric].text(score.guessing)} there."
        verdict.append(
            f"On {'+'.join(summary.target)}, which was kept out of everything, its {score.title} is {score}.{doubt}"
        )
    if summary.target_overlap:
        verdict.append(f"That leaves out {summary.target_overlap:,} samples whose picture or patient the sources have.")
    return verdict


def _expectation(summary: AutoSummary, card: ModelCard) -> list[str]:
    metric = METRICS[summary.metric]
    if not summary.sites or not card.verdict:
        return [f"Nothing is known of how well this model works at a new site. {summary.reason}"]
    score, sites = card.verdict.score, abridge([f"{site} {each}" for site, each in summary.sites.items()])
    if not summary.works:
        return [str(card.verdict), likely_cause(summary)]
    if not summary.interval:
        first = f"This model cannot speak for a new site; on other samples of its own, its {score.title} is {score}."
        return [first, f"{summary.reason} Another site may give a far lower score."]
    low, high = summary.interval
    sentences = [
        f"Expect about {metric.text(score.value)} {metric.title} at a new site. Four sites in five should score "
        f"between {metric.text(low)} and {metric.text(high)}.",
        f"Each site was scored without being trained on, by the candidate that the others would choose: {sites}.",
    ]
    sentences += _short_folds(summary)
    if high - low > WIDE * abs(metric.perfect - score.guessing):
        sentences.append(
            "That range is wide. Another site would narrow it, and so would twenty labels from the new one."
        )
    return sentences


def _short_folds(summary: AutoSummary) -> list[str]:
    folds = {each.name: each.effort.steps for each in summary.tried if each.scores}
    return [
        f"The runs that left a site out had only {steps:,} steps and the model had {effort.steps:,}, so it may well do "
        f"better: give it {_more_minutes(summary)} minutes for a closer estimate."
        for name, effort in summary.members.items()
        if effort.steps and (steps := folds.get(name)) and effort.steps > FAR_LONGER * steps
    ]


def _more_minutes(summary: AutoSummary) -> int:
    return 3 * max(1, round(summary.minutes))


def likely_cause(summary: AutoSummary) -> str:
    if short := _short_folds(summary):
        return short[0]
    within, sizes = summary.within_sites, summary.object_sizes
    if within and within.works:
        small, large = (pick(sizes, key=sizes.__getitem__, default="") for pick in (min, max))
        if sizes and (ratio := sizes[large] / sizes[small]) >= MAGNIFIED:
            return (
                f"Within the sites that it trained on, its {within.title} is {within}. Objects are {ratio:.1f} times "
                f"as large at {large} as at {small}, which is the likely cause: bring the sites to one magnification."
            )
        return (
            f"Within the sites that it trained on, its {within.title} is {within}, so the change of site is the likely "
            "cause: add another site, or label some of the new site's samples for `farfield adapt`."
        )
    if "too little time" in summary.skipped.values() or any(
        e.pictures < summary.pictures for e in summary.members.values()
    ):
        return f"It did not get to every candidate or sample: give it {_more_minutes(summary)} minutes."
    return "It is not shown to work within its own sites either: check the labels with `farfield inspect`, or add data."


def leaderboard(summary: AutoSummary) -> Table:
    """Each candidate once, at its last attempt that finished."""
    latest = {each.name: each for each in sorted(summary.tried, key=lambda each: not each.remark)}
    metric, sites = METRICS[summary.metric], list(summary.sites)
    rows = [
        [
            f"{each.name} (chosen)" if each.name in summary.members else each.name,
            "–" if each.remark or not each.score else str(each.score),
            *(metric.text(each.scores[site]) if site in each.scores else "–" for site in sites),
            *(
                "–" if value is None else f"{value:,.{int(value < 10)}f}"
                for value in (each.milliseconds, each.megabytes)
            ),
            str(each.effort),
        ]
        for each in latest.values()
    ]
    notes = [
        f"The {metric.title} where each column was left out. Candidates are compared on the samples that both have."
    ]
    notes += [f"{each.name}: {each.remark}." for each in latest.values() if each.remark]
    for why in dict.fromkeys(summary.skipped.values()):
        notes.append(f"Not tried ({why}): {', '.join(name for name, own in summary.skipped.items() if own == why)}.")
    notes.append(f"It took {summary.minutes:.1f} minutes, and downloads took {summary.download_minutes:.1f} more.")
    header = ["Candidate", "Mean", *sites, "ms a sample", "MB", "Effort"]
    return Table("tried", "What was tried", header, rows, notes, 1)
