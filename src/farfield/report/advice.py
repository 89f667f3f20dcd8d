"""Which method to train for deployment, and how far the evidence goes."""

import json
import shlex
from dataclasses import dataclass

from farfield.report.statistics import LEVEL
from farfield.report.summary import Row, Summary
from farfield.study.records import SHIFT


@dataclass(frozen=True)
class Advice:
    method: str
    headline: str
    reasons: list[str]
    command: str


def advise(summary: Summary) -> Advice:
    sweeps = {sweep.picked_row(summary.targets): sweep for sweep in summary.sweeps}
    rows = [*(row for row in summary.rows if not row.swept), *sweeps]
    rows = [row for row in rows if row.runs and SHIFT not in row.conditions] or summary.rows
    # Rows are compared on the held-out sets that the most complete of them has.
    targets = max(([t for t in summary.targets if row.at(t)] for row in rows), key=len)
    rows = [row for row in rows if row.seeds(targets)] or rows
    winner = max(rows, key=lambda row: summary.mean(row, targets))
    plain = None if winner.method == "erm" else summary.reference(winner, "erm") or summary.reference(winner)

    choice, verdict = winner, f"{winner.label} has the best mean."
    # The winner was picked among several, so the interval is widened for their number (Bonferroni).
    lead = summary.difference(winner, plain, targets, level=1 - (1 - LEVEL) / max(1, len(rows) - 1))
    if len(rows) == 1:
        verdict = "It is the only method here, so nothing was compared."
    elif plain is None or lead is None:
        verdict += "" if winner.method == "erm" else " Add erm to --methods to learn whether it beats plain training."
    elif lead.interval and lead.interval[0] > 0:
        verdict = (
            f"{winner.label} leads {plain.label} by {summary.number(lead.mean)}, which is more than the seeds' noise."
        )
    else:
        doubt = "that is within the seeds' noise" if lead.interval else "one seed cannot tell that from noise"
        choice, verdict = plain, f"{winner.label} leads {plain.label} by {summary.number(lead.mean)}, but {doubt}."

    scores = {target: summary.mean(choice, [target]) for target in targets}
    sites = ", ".join(f"{target} {summary.number(score)}" for target, score in scores.items())
    spread = (
        f": from {summary.number(min(scores.values()))} to {summary.number(max(scores.values()))}"
        if targets[1:]
        else ""
    )
    reasons = [
        f"Its held-out {summary.metric_name} was {sites}{spread}.",
        verdict,
        "A few sites say little about the next, and the winner's score is optimistic: it was picked on these sites.",
    ]
    choice = (choice in sweeps and sweeps[choice].pick(targets)) or choice
    return Advice(choice.method, f"Recommended: {choice.label}", reasons, _train_command(summary, choice))


def _train_command(summary: Summary, row: Row) -> str:
    settings = summary.record(next(iter(row.runs.values()))).provenance.settings
    words = ["farfield", "train", summary.study.data_path, "--method", summary.study.arguments[row.method]]
    words += ["--preset", settings.preset]
    for key in settings.recipe | settings.given:
        value = settings.values.get(key)
        if key in settings.values and key != "data.shifted_classes" and not key.startswith("run."):
            text = "none" if value is None else value if isinstance(value, str) else json.dumps(value)
            words += ["--set", f"{key}={text}"]
    return shlex.join([*words, "--out", str(summary.folder / "deploy")])
