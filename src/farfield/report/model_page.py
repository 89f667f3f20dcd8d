"""The page of a model, for the person who must trust it. `auto` and `evaluate` write it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from farfield.data.dataset import ONLY_DOMAIN
from farfield.display.html import render, write_page
from farfield.display.tables import Table
from farfield.evidence.examples import Explained
from farfield.metrics.metric import FULL_SITE, METRICS, Estimate
from farfield.pipeline.card import ModelCard
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, by_domain

if TYPE_CHECKING:
    from farfield.display.figures import Figure

POOLED = "The headline pools all samples, so a large site counts more in it than in the mean of the rows above."
NESTED = (
    f"The headline is the mean of the sites' scores. A site with under {FULL_SITE} samples counts less. So that a "
    "lucky choice of networks cannot flatter it, that choice was made again for each site, from the other sites' "
    "scores alone. The headline can therefore differ from the mean of the rows above."
)


@dataclass(frozen=True)
class ModelPage:
    title: str
    verdict: list[str]  # the first sentence leads the page
    works: bool  # if not, the verdict is shown as a warning
    card: ModelCard | None
    metric: str
    outcomes: Sequence[Outcome]
    scored_on: str  # a sentence on where the outcomes come from
    examples: Mapping[str, bytes]
    facts: Mapping[str, str]
    tables: Sequence["Table | Figure"] = ()
    headline: Estimate | None = None  # the score that the verdict gives
    headline_is: str = ""  # how it comes from the sites' scores, such as `POOLED` or `NESTED`
    task: Task | None = None  # in place of the card's, which another tool's answers lack
    heat_maps: Sequence[Explained] = ()
    not_tested: Sequence[str] = ()
    record: Mapping[str, str] = field(default_factory=dict)  # what was scored, so that it can be done again

    def write(self, path: Path) -> None:
        from farfield.report.sections import task_sections  # only a page needs matplotlib

        task = self.task or (self.card and self.card.make_task())
        assert task
        sites = {site: task.estimate(part, self.metric) for site, part in by_domain(self.outcomes).items()}
        sections = task_sections(task, self.outcomes, self.examples) if self.outcomes else []
        sections += [render("report/sections/heat_maps.html", examples=self.heat_maps)] if self.heat_maps else []
        values = {"metric": METRICS[self.metric], "sites": sites, "sections": sections, "unnamed_site": ONLY_DOMAIN}
        write_page(path, "report/model.html", title=self.title, page=self, **values)
