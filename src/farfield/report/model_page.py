"""The page of a model, for the person who must trust it. `auto` and `evaluate` write it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield.display.html import write_page
from farfield.display.tables import Table
from farfield.metrics.metric import METRICS
from farfield.pipeline.card import ModelCard
from farfield.tasks.outcomes import Outcome, by_domain


@dataclass(frozen=True)
class ModelPage:
    title: str
    verdict: list[str]  # the first sentence leads the page
    works: bool  # if not, the verdict is shown as a warning
    card: ModelCard
    metric: str
    outcomes: Sequence[Outcome]
    scored_on: str  # a sentence on where the outcomes come from
    examples: Mapping[str, bytes]
    facts: Mapping[str, str]
    tables: Sequence[Table] = ()

    def write(self, path: Path) -> None:
        from farfield.report.sections import task_sections  # only a page needs matplotlib

        task = self.card.make_task()
        sites = {site: task.estimate(part, self.metric) for site, part in by_domain(self.outcomes).items()}
        sections = task_sections(task, self.outcomes, self.examples) if self.outcomes else []
        values = {"metric": METRICS[self.metric], "sites": sites, "sections": sections}
        write_page(path, "report/model.html", title=self.title, page=self, **values)
