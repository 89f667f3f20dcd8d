"""The page of a new site: how it looks to a model, or what adapting to it did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farfield.display.html import write_page
from farfield.metrics.metric import METRICS, Estimate


@dataclass(frozen=True)
class SitePage:
    kind: str  # the command that made it
    title: str
    verdict: list[str]  # the first sentence leads the page
    calm: bool  # if not, the verdict is shown as a warning
    facts: Mapping[str, str]
    shares: Mapping[str, Mapping[str, float]]  # of the classes, by whose answers they are
    pictures: Sequence[tuple[str, float, bytes]] = ()  # name, distance from the sources, and JPEG
    has_threshold: bool = True  # for unfamiliar input; if not, the distances only rank the pictures
    scores: Mapping[str, Estimate] = field(default_factory=dict)
    gain: tuple[float, float] | None = None  # of the new model over the parent, and its margin
    compared: Sequence[tuple[str, Sequence[tuple[str, bytes]]]] = ()  # a sample's name, and both answers with a JPEG

    def write(self, path: Path) -> None:
        write_page(path, "report/site.html", title=self.title, page=self, metrics=METRICS)


def is_site_page(path: Path, kind: str) -> bool:
    return f'<main data-page="{kind}">'.encode() in path.read_bytes()
