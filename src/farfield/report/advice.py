"""The recommendation in words, and the command that follows it."""

import shlex
from dataclasses import dataclass

from farfield.core.assignments import assignment
from farfield.metrics.metric import FULL_SITE
from farfield.pipeline.card import Verdict
from farfield.report.results import Results
from farfield.study.comparison import Row
from farfield.study.recommendation import Recommendation, recommend


@dataclass(frozen=True)
class Advice:
    method: str | None
    works: bool
    headline: str
    reasons: str
    command_title: str = ""
    command: str = ""


def advise(results: Results) -> Advice:
    found = recommend(results)
    if found is None:
        return Advice(None, False, "No run finished", "The notes of the table say why.")
    row, works = found.to_train, bool(found.estimate and found.estimate.works)
    reasons = [_scores(results, found), _lead(results, found)]
    if any(each.sources != row.sources for each in results.rows):
        reasons.append(f"Only the rows that train on {row.sources or 'all other domains'} were compared.")
    if found.estimate is None:
        headline = f"The choice is {row.label}, but whether it works is not known"
        verdict = "Its runs stored no interval: `farfield evaluate` on a run's model and its held-out site tells."
    else:
        headline = f"Recommended: {row.label}" if works else "Not recommended for a new site"
        mixed = len({run.metric for run in found.choice.runs.values()}) > 1
        where = "the held-out sites, each by the metric of its own runs," if mixed else "all held-out data"
        verdict = " ".join([str(Verdict(score=found.estimate, on=where)), *_how_it_differs(found)])
    if found.estimate and not works:
        reasons.append("Check the labels with `farfield inspect`, train for longer, or add data.")
    else:
        reasons.append("A few sites say little about the next, and the best of several means on them is optimistic.")
    title = f"To train {row.label} on {'those sources' if row.sources else 'all domains'}:"
    return Advice(row.method, works, headline, " ".join([verdict, *reasons]), title, _train_command(results, row))


def _how_it_differs(found: Recommendation) -> list[str]:
    """Say why the verdict's score is not the table's mean, or its interval not that of `evaluate`."""
    sizes = {min(run.estimates["test"].n, FULL_SITE) for target in found.targets for run in found.choice.at(target)}
    smaller = [f"A site with under {FULL_SITE} samples counts less in that than in the table's mean."]
    wider = [f"The interval is widened, since the best of {found.compared} rows may have been lucky."]
    return smaller * (len(sizes) > 1) + wider * (found.compared > 1)


def _scores(results: Results, found: Recommendation) -> str:
    scores = {target: results.mean(found.choice, [target]) for target in found.targets}
    sites = ", ".join(f"{target} {results.number(score)}" for target, score in scores.items())
    spread = f": from {results.number(min(scores.values()))} to {results.number(max(scores.values()))}"
    whose = "Its" if found.choice is found.to_train else f"In the row {found.choice.label}, the"
    return f"{whose} held-out {results.metric_name} was {sites}{spread if len(scores) > 1 else ''}."


def _lead(results: Results, found: Recommendation) -> str:
    winner, plain, lead = found.winner, found.plain, found.lead
    if found.compared == 1:
        return f"{winner.label} had no rival with scores for the same sites, so nothing was compared."
    if plain is None or lead is None:
        hint = "" if winner.method == "erm" else " Add erm to --methods to learn whether it beats plain training."
        return f"{winner.label} has the best mean.{hint}"
    leads = f"{winner.label} leads {plain.label} by {results.number(results.metric.sign * lead.mean)}"
    if found.beyond_noise:
        return f"{leads}, which is more than the seeds' noise."
    doubt = "that is within the seeds' noise" if lead.interval else "one seed cannot tell that from noise"
    however = f" However, {plain.label} is not shown to work here." if found.choice is winner else ""
    return f"{leads}, but {doubt}.{however}"


def _train_command(results: Results, row: Row) -> str:
    run = next(iter(row.runs.values()))
    settings = results.record(run).provenance.settings
    words = ["farfield", "train", results.study.data_path, "--method", results.study.arguments[row.method]]
    words += ["--preset", settings.preset]
    if row.sources:
        words += ["--sources", ",".join(run.spec.sources)]
    for key in settings.recipe | settings.given:
        if key in settings.values and key != "data.shifted_classes" and not key.startswith("run."):
            words += ["--set", assignment(key, settings.values[key])]
    return shlex.join([*words, "--out", str(results.folder / "deploy")])
