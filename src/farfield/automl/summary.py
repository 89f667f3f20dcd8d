"""`summary.json`: what `auto` tried, what it chose, and what to expect of it."""

from typing import Any

from farfield.automl.entrant import Effort
from farfield.automl.final_model import FinalModel
from farfield.automl.next_site import borrowed
from farfield.automl.plan import minutes_for_an_estimate
from farfield.automl.search import Search
from farfield.automl.shortcuts.finding import Shortcut
from farfield.automl.table import LeftOutTable
from farfield.metrics.metric import Estimate
from farfield.storage.records import Record, Stored

NO_SITE_LEFT_OUT = "No site could be left out, as that takes two sites with their own patients and two classes each."


class Tried(Stored):
    name: str  # of a candidate, or of several joined by +
    about: str
    effort: Effort  # of its folds
    scores: dict[str, float]  # by left-out site
    seconds: float
    remark: str  # why it did not finish
    score: float | None = None  # over all of them
    milliseconds: float | None = None  # to predict one sample
    megabytes: float | None = None


class AutoSummary(Record):
    sources: list[str]
    seed: int
    metric: str
    settings: dict[str, Any] | None = None  # that were given; an earlier release did not note them
    data: dict[str, str] = {}  # a fingerprint of what was read of each site
    chosen: str | None = None
    members: dict[str, Effort] = {}  # of the model, as they were trained on all sites
    samples_used: int | None = None
    samples_given: int | None = None
    works: bool | None = None  # it does clearly better than guessing
    expected: float | None = None  # at a new site
    interval: tuple[float, float] | None = None  # holds the next site's score four times in five
    borrowed: bool = False  # those two rest on other data sets, as no site could be left out
    reason: str | None = None  # why nothing is expected, or why it is borrowed
    range: tuple[float, float] | None = None
    sites: dict[str, Estimate] = {}  # the scores behind `expected`, or those of folds where no site was left out
    within_sites: Estimate | None = None  # of models that had learned from other patients of the same sites
    object_sizes: dict[str, float] = {}  # by site, where masks show them
    not_estimated: list[str] = []  # sites that could not be scored
    guessing: float | None = None
    minutes: float = 0
    minutes_given: float | None = None  # set once the search has ended
    download_minutes: float = 0
    pictures: int = 0  # the most samples of a site that were read
    target: list[str] = []
    target_score: Estimate | None = None
    target_overlap: int = 0  # its samples that were not scored, as the sources have their picture or patient
    target_remarks: list[str] = []  # on how its threshold did there
    target_minutes: float = 0
    tried: list[Tried] = []  # each candidate alone
    averages: list[Tried] = []  # of the first two frozen candidates, the first three, and so on
    skipped: dict[str, str] = {}
    shortcuts: list[Shortcut] = []


def add_findings(summary: AutoSummary, search: Search, final: FinalModel, efforts: dict[str, Effort]) -> None:
    summary.chosen, summary.members = "+".join(efforts), efforts
    summary.samples_used, summary.sites = search.known.samples, final.sites
    if not (verdict := final.model.card.verdict):
        members = [search.candidates[name] for name in efforts]
        minutes = minutes_for_an_estimate(members, search.known, search.clock.used)
        summary.reason = (
            f"Testing it on samples that it has not learned from takes more time: give --minutes {minutes}."
        )
        if not search.folds or search.folded:
            summary.reason = (
                "The samples are too few, or too much alike, to test it on any that it has not learned from."
            )
        return
    summary.works, summary.guessing, summary.interval = verdict.score.works, verdict.score.guessing, verdict.next_site
    summary.within_sites = final.model.task.estimate(final.within, search.metric) if final.within else None
    summary.borrowed, summary.reason = verdict.is_borrowed, None if search.leaves_sites_out else NO_SITE_LEFT_OUT
    if not search.leaves_sites_out:
        summary.expected = borrowed(verdict.score)[0] if verdict.is_borrowed else None
        return
    values, entries = [each.value for each in final.sites.values()], search.pool.entries
    summary.expected, summary.range = verdict.score.value, (min(values), max(values))
    summary.not_estimated = [site for site in search.pool.sites if site not in final.sites]
    sizes = {site: search.task.object_size([e for e in entries if e.sample.domain == site]) for site in final.sites}
    summary.object_sizes = {site: size for site, size in sizes.items() if size}


def add_candidates(summary: AutoSummary, search: Search) -> None:
    summary.tried, summary.averages, summary.skipped = [], [], dict(search.known.skipped)
    for folded in search.folded:
        names, columns = tuple(folded.efforts), folded.left_out.columns
        table = LeftOutTable(search.task, search.metric, columns, names)
        chosen = [search.known.choice] if search.evidence_of(search.known.choice or ("",)) is folded else []
        for members in dict.fromkeys([*columns, *chosen]):
            paces, scores = [search.known.paces[name] for name in members], table.values(members)
            tried = Tried(
                name="+".join(members),
                about=search.candidates[members[0]].about if len(members) == 1 else "their average",
                effort=folded.efforts[members[0]],
                scores=scores,
                seconds=round(folded.seconds, 1),
                remark=folded.remark,
                score=table.mean(members) if scores else None,
                milliseconds=round(1000 * sum(each.sample for each in paces), 1),
                megabytes=round(sum(each.megabytes for each in paces), 1),
            )
            (summary.tried if len(members) == 1 else summary.averages).append(tried)
    summary.averages.sort(key=lambda each: each.name.count("+"))
