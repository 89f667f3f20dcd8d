"""The page of a model, for the person who must trust it. `auto` and `evaluate` write it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield.data.dataset import ONLY_DOMAIN
from farfield.display.html import write_page
from farfield.display.tables import Table
from farfield.metrics.metric import FULL_SITE, METRICS, Estimate
from farfield.pipeline.card import ModelCard
from farfield.tasks.outcomes import Outcome, by_domain

POOLED = "The headline pools all samples, so a large site counts more in it than in the mean of the rows above."
NESTED = (
    f"The headline is a mean over these rows, in which one with under {FULL_SITE} samples counts less. Where the other "
    "sites would have chosen another model for a site, that model's score counts instead, so the two can differ."
)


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
    headline: Estimate | None = None  # the score that the verdict gives
    headline_is: str = ""  # how it comes from the sites' scores, such as `POOLED` or `NESTED`

    def write(self, path: Path) -> None:
        from farfield.report.sections import task_sections  # only a page needs matplotlib

        task = self.card.make_task()
        sites = {site: task.estimate(part, self.metric) for site, part in by_domain(self.outcomes).items()}
        sections = task_sections(task, self.outcomes, self.examples) if self.outcomes else []
        values = {"metric": METRICS[self.metric], "sites": sites, "sections": sections, "unnamed_site": ONLY_DOMAIN}
        write_page(path, "report/model.html", title=self.title, page=self, **values)
