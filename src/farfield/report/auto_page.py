"""What `auto` found, in words and as a table of what it tried."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from farfield.automl.final_model import FinalModel
from farfield.automl.plan import NO_TIME
from farfield.automl.summary import AutoSummary
from farfield.core.errors import abridge
from farfield.display.tables import Table
from farfield.evidence.operating_point import threshold_in_words
from farfield.metrics.metric import METRICS, percent
from farfield.pipeline.card import ModelCard
from farfield.report.model_page import NESTED, ModelPage

FAR_LONGER = 4  # times the steps
MAGNIFIED = 2  # times the size of another site's objects
WIDE = 0.4  # of the way from guessing to a perfect score
FOLDS = "No site could be left out, so the patients were split into parts, called folds. Each fold"
STEPS_IN_WORDS = {
    "mirror": "also looks at each picture's mirror image",
    "closer-look": "looks a second time at a crop around what it found",
    "remove-small": "removes objects that are under a tenth of the largest",
    "drop-unsure": "leaves a mask empty when it is unsure of what it found",
}


def auto_page(summary: AutoSummary, final: FinalModel, title: str, folder: Path) -> ModelPage:
    card, task, by_sites = final.model.card, final.model.task, summary.range is not None
    remarks = [*threshold_in_words(task, final.left_out), *task.calibrator.remarks(final.left_out)]
    verdict = auto_verdict(summary, card, remarks)
    return ModelPage(
        title=title,
        verdict=[*verdict, f"To try it at a new site, run `farfield check {shlex.quote(str(folder))} PICTURES`."],
        works=summary.works is not False,
        card=card,
        metric=summary.metric,
        outcomes=final.left_out,
        scored_on=f"{'Each site' if by_sites else FOLDS} was scored by a model that was made in the same way, but "
        "without its samples.",
        examples=final.examples,
        facts=final.model.facts(),
        tables=[leaderboard(summary)],
        headline=card.verdict.score if card.verdict else None,
        headline_is=NESTED if by_sites else "The headline pools the samples of these folds.",
    )


def auto_verdict(summary: AutoSummary, card: ModelCard, remarks: Sequence[str] = ()) -> list[str]:
    """The first sentence is the one to read."""
    verdict = [*_expectation(summary, card), *remarks]
    if summary.not_estimated:
        verdict.append(f"The samples of {abridge(summary.not_estimated)} could not be scored, so they only taught it.")
    verdict.append(_what_it_is(summary))
    if steps := [STEPS_IN_WORDS[step.kind] for step in card.steps if step.kind in STEPS_IN_WORDS]:
        verdict.append(f"It {' and '.join(steps)}.")
    if card.review and card.review.below > 1:
        verdict.append(
            f"No level of confidence is shown to give {percent(card.review.accuracy)} accuracy, "
            "so every picture is marked for review."
        )
    if score := summary.target_score:
        doubt = "" if score.works else f" Guessing reaches {METRICS[score.metric].text(score.guessing)} there."
        there = f"On {'+'.join(summary.target)}, which was kept out of everything, its {score.title} is {score}.{doubt}"
        verdict.append(" ".join([there, *summary.target_remarks]))  # apart, they would not say which site they are of
    if summary.target_overlap:
        verdict.append(f"That leaves out {summary.target_overlap:,} samples whose picture or patient was trained on.")
    return verdict


def _what_it_is(summary: AutoSummary) -> str:
    names, used, given = list(summary.members), summary.samples_used or 0, summary.samples_given or 0
    about = next((f", {each.about}" for each in summary.tried if each.name == summary.chosen), "")
    alone = f"the candidate `{summary.chosen}`{about}"
    what = f"the average of {len(names)} networks ({', '.join(names)})" if names[1:] else alone
    more = " More --minutes would let it learn from more." if used < given else ""
    return f"The model is {what}. It learned from {used:,} of {given:,} samples.{more}"


def _expectation(summary: AutoSummary, card: ModelCard) -> list[str]:
    metric = METRICS[summary.metric]
    if not summary.sites or not card.verdict:
        return ["The model is ready, but how well it works is not known.", str(summary.reason)]
    score, sites = card.verdict.score, abridge([f"{site} {each}" for site, each in summary.sites.items()])
    if not summary.works or not summary.interval or summary.expected is None:
        return [str(card.verdict), *([] if card.verdict.only_ranks else [likely_cause(summary)])]
    low, high = summary.interval
    expect = (
        f"Expect about {metric.text(summary.expected)} {metric.title} at a new site. Four sites in five should score "
        f"between {metric.text(low)} and {metric.text(high)}."
    )
    if summary.borrowed:
        return [
            f"{expect} These figures are borrowed from other data sets.",
            f"{summary.reason} On samples that it had not learned from, the model's {score.title} is {score}. "
            "The figures above assume that it loses as much at a new site as such models usually do.",
        ]
    sentences = [expect, f"Each site was scored by a model that was trained without it: {sites}."]
    if high - low > WIDE * abs(metric.perfect - score.guessing):
        sentences.append(
            "The range for a new site is wide. Another site would narrow it, as would twenty labels from the new one."
        )
    return sentences + _short_folds(summary)


def _short_folds(summary: AutoSummary) -> list[str]:
    folds = {each.name: each.effort.steps for each in summary.tried if each.scores}
    return [
        f"The runs that left a site out had only {steps:,} steps and the model had {effort.steps:,}, so it may well do "
        f"better: give it {_more_minutes(summary)} minutes for a closer estimate."
        for name, effort in summary.members.items()
        if effort.steps and (steps := folds.get(name)) and effort.steps > FAR_LONGER * steps
    ][:1]


def _more_minutes(summary: AutoSummary) -> int:
    return 3 * max(1, round(summary.minutes))


def likely_cause(summary: AutoSummary) -> str:
    """Why a model is not shown to work, and what to do about it."""
    if short := _short_folds(summary):
        return short[0]
    within, sizes = summary.within_sites, summary.object_sizes
    small, large = (pick(sizes, key=sizes.__getitem__, default="") for pick in (min, max))
    if sizes and (ratio := sizes[large] / sizes[small]) >= MAGNIFIED:
        return (
            f"Objects are {ratio:.1f} times as large at {large} as at {small}, which is the likely cause: bring the "
            "sites to one magnification."
        )
    if within and within.works:
        return (
            f"Within the sites that it trained on, its {within.title} is {within}, so the change of site is the likely "
            "cause: add another site, or label some of the new site's samples for `farfield adapt`."
        )
    if NO_TIME in summary.skipped.values() or summary.samples_used != summary.samples_given:
        return f"It did not get to every network or sample: give it {_more_minutes(summary)} minutes."
    return "Check the labels with `farfield inspect`, or add data."


def leaderboard(summary: AutoSummary) -> Table:
    """Each candidate alone, and then the averages of more and more of them."""
    metric, rows = METRICS[summary.metric], []
    sites = list(dict.fromkeys(site for each in summary.tried for site in each.scores))
    order = [each.name for each in summary.tried]
    for each in [*summary.tried, *summary.averages]:
        names = each.name.split("+")
        name = f"the first {len(names)}, averaged" if names[1:] else each.name
        name = name if names[1:] == order[1 : len(names)] or not names[1:] else f"{len(names)} of them, averaged"
        costs = (
            "–" if value is None else f"{value:,.{int(value < 10)}f}" for value in (each.milliseconds, each.megabytes)
        )
        rows.append(
            [
                f"{name} (the model)" if each.name == summary.chosen else name,
                "–" if each.remark or each.score is None else metric.text(each.score),
                *(metric.text(each.scores[site]) if site in each.scores else "–" for site in sites),
                *costs,
            ]
        )
    notes = [f"Each column gives the {metric.title} of a model that was trained without those samples."] * bool(rows)
    if rows and (summary.settings or {}).get("train.sensitivity") and not metric.ranks:
        notes.append("These scores are from before the threshold was set, so they can differ from those above.")
    if summary.averages:
        notes.append("For a smaller, faster model, add --set auto.milliseconds=N, or name some with auto.candidates.")
    notes += [f"{each.name} was {each.remark}." for each in summary.tried if each.remark]
    for why in dict.fromkeys(summary.skipped.values()):
        names = [name for name, own in summary.skipped.items() if own == why]
        notes.append(f"Not tried ({why}): the candidate{'s' * (len(names) > 1)} {', '.join(names)}.")
    downloads = f", and downloads took {summary.download_minutes:.1f} more" if summary.download_minutes >= 0.1 else ""
    notes.append(f"It took {summary.minutes:.1f} minutes{downloads}.")
    return Table("tried", "What was tried", ["Network", "Mean", *sites, "ms a sample", "MB"], rows, notes, 1)
