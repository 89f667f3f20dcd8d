"""One call to the best model that the time allows."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farfield.core.assignments import flatten, take_section
from farfield.core.errors import InputError
from farfield.core.settings import AutoSettings, PageSettings
from farfield.display.tables import plain, wrapped
from farfield.storage.files import PathLike, locked

if TYPE_CHECKING:
    from farfield.data.layouts.rows import Source


@dataclass(frozen=True)
class AutoResult:
    """What `auto` made. Printing it gives the verdict and what was tried.

    Attributes:
        model: the model folder, and `path` its page.
        chosen: the name of the candidate, or of several that are averaged, joined by +.
        metric: `accuracy`, `balanced_accuracy` for very uneven classes, `dice`, or `object_f1`.
        expected: the score to expect at a new site, as a fraction; None where the model could not be tested.
            With one site it is borrowed from other data sets.
        interval: holds the score at a new site four times in five; None likewise.
        range: the least and the greatest score of a left-out site.
        works: it does better than guessing, by more than chance explains; None if nothing was scored.
        minutes: that it took, without downloads and the scoring of a target.

    Example:
        result = farfield.auto("my-data", out="runs/best", minutes=15)
        model = farfield.load(result.model)
    """

    model: Path
    path: Path
    chosen: str
    metric: str
    expected: float | None
    interval: tuple[float, float] | None
    range: tuple[float, float] | None
    works: bool | None
    minutes: float
    _text: str
    _html: str

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return f"AutoResult({str(self.model)!r}, chosen={self.chosen!r}, expected={self.expected})"


def auto(
    data: "Source",
    *,
    out: PathLike,
    minutes: float = 30,
    target: str | Sequence[str] | None = None,
    seed: int = 0,
    replay: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    device: str = "auto",
    ray: str | None = None,
    overwrite: bool = False,
) -> AutoResult:
    """Train the best model that the minutes allow, test it by leaving each site out, and say what to expect of it.

    It writes `out/model`, `out/report.html`, `out/summary.json` and `out/suspect-labels.csv`. A `target` site is kept
    out of everything and scored at the end. The same call with more minutes goes on from what was done. `replay` is an
    earlier summary.json, whose plan and settings are followed in place of the clock.

    Example:
        print(farfield.auto("my-data", out="runs/best", minutes=15))
    """
    started = time.time()  # the imports below count toward the minutes
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes cannot be {minutes}: give a positive number, such as 30.")
    from farfield.automl import folder
    from farfield.automl.clock import Clock
    from farfield.automl.shortcuts.search import search_pool
    from farfield.automl.summary import AutoSummary
    from farfield.automl.suspects import SUSPECTS_FILE, suspect_labels, write_suspects
    from farfield.display.notebook import as_html
    from farfield.report.auto_page import auto_page, leaderboard
    from farfield.report.data_faults import with_data_faults
    from farfield.study.cluster import open_runner
    from farfield.study.planner import Planner, find_domains, make_fold
    from farfield.study.records import SUMMARY_FILE
    from farfield.study.request import Request

    if replay and not Path(replay).is_file():
        raise InputError(f"{replay} does not exist: give --replay the summary.json that `farfield auto` wrote.")
    replayed, path = AutoSummary.read(Path(replay)) if replay else None, Path(out).absolute()
    if replayed and not replayed.members:
        raise InputError(f"{replay} holds no plan, as its search did not end or is from an earlier release.")
    settings = ((replayed and replayed.settings) or {}) | flatten(settings or {})
    request = Request.of({"settings": settings, "skip_bad": skip_bad or None, "device": device, "overwrite": overwrite})
    given = dict(request.given)
    own, page = take_section(request.given, "auto", AutoSettings), take_section(request.given, "page", PageSettings)
    clock, seed = Clock(started, math.inf if replayed else 60 * minutes), replayed.seed if replayed else seed
    with open_runner(device, ray) as runner:
        planner = Planner(data, request, runner)
        fold = make_fold(planner.dataset, find_domains(target, planner.dataset), ())
        earlier = folder.earlier_summary(planner, fold.sources, seed, path)
        search = folder.new_search(
            planner, fold.sources, seed, path, runner, clock, own, earlier.pictures if earlier else 0
        )
        search.examples = page.mistakes
        shortcuts = search_pool(search.pool, search.task, clock)
        with locked(path):
            summary, final = folder.run_search(search, given, replayed)
            summary.shortcuts = [each.shortcut for each in shortcuts or ()]
            suspects = suspect_labels(final, search.pool.entries)
            write_suspects(path / SUSPECTS_FILE, suspects)
            summary.minutes, summary.download_minutes = round(clock.used / 60, 2), round(clock.downloading / 60, 2)
            summary.write(path / SUMMARY_FILE)
            if fold.target:
                folder.score_target(search, final.model, fold.target, summary)
                summary.write(path / SUMMARY_FILE)
            report = auto_page(summary, final, f"A model for {planner.path.name}", Path(out, "model"))
            report = with_data_faults(report, shortcuts, suspects, Path(out, SUSPECTS_FILE), page.mistakes)
            report.verdict.extend(folder.ask_for_outlines(search, final.model))
            report.write(path / folder.PAGE_FILE)
    places = Path(out, "model"), Path(out, folder.PAGE_FILE)
    parts = [wrapped(report.verdict[0]), "\n".join(map(wrapped, report.verdict[1:])), plain(leaderboard(summary))]
    text = "\n\n".join([*parts, "Model: {}\nReport: {}".format(*places)])
    figures = summary.model_dump(include={"chosen", "metric", "expected", "interval", "range", "works", "minutes"})
    return AutoResult(*places, **figures, _text=text, _html=as_html(report.verdict, [leaderboard(summary)]))
