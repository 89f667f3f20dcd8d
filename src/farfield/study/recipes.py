"""The papers' experiments. Each is a TOML file in `recipes/`, with the paper's settings and published figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from farfield.core.assignments import flatten
from farfield.core.errors import InputError
from farfield.core.names import fold, squeeze
from farfield.data.dataset import Dataset, sites_in_words
from farfield.methods.registry import combine
from farfield.storage.records import Stored
from farfield.study.planner import Variant, with_category_shift, with_sweep
from farfield.study.records import Published, PublishedRow
from farfield.study.request import Names, Request, split_names
from farfield.study.resolution import Resolved, packaged_table, packaged_tables
from farfield.tasks import Task

# The papers never balance classes. Left to `auto`, a category shift would change the loss and the metric too.
UNBALANCED = {"train.metric": "accuracy", "train.class_weights": "none"}


class PublishedScores(Stored):
    method: str
    conditions: dict[str, str] = {}
    scores: list[float] = []  # in the order of the targets
    mean: float | None = None


def changed_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str) -> list[str]:
    def shown(value: Any) -> Any:
        return "not set" if value is None else value

    return [
        f"{key} is {shown(value)} here, and {shown(theirs[key])} in {where}."
        for key, value in ours.items()
        if value != theirs.get(key, value) and not key.startswith("run.")
    ]


class PublicDataset(Stored):
    name: str
    domains: dict[str, list[str]]  # with their other usual spellings
    samples: int
    classes: int = 0
    modalities: tuple[str, ...] = ()
    subfolder: str = ""  # of the download, which alone the paper uses
    where: str
    layout: str

    @property
    def how_to_get(self) -> str:
        return f"get {self.name} from {self.where}, and lay it out as {self.layout}"

    def spellings_in(self, dataset: Dataset) -> dict[str, str]:
        """From every spelling of a domain, squeezed, to the data's own."""
        own = {squeeze(domain): domain for domain in dataset.domains}
        found: dict[str, str] = {}
        for name, others in self.domains.items():
            keys = [squeeze(each) for each in (name, *others)]
            if present := next((own[key] for key in keys if key in own), None):
                found |= dict.fromkeys(keys, present)
        return found

    def is_in(self, dataset: Dataset) -> bool:
        return len(set(self.spellings_in(dataset).values())) == len(self.domains)

    def in_own_words(self, dataset: Dataset, sets: Sequence[Names]) -> list[list[str]]:
        spellings = self.spellings_in(dataset)
        return [[spellings.get(squeeze(name), name) for name in split_names(each)] for each in sets]

    def beside(
        self, dataset: Dataset, source: str, sets: list[str], printed: list[PublishedScores], differences: list[str]
    ) -> Published:
        """The `printed` scores for these held-out `sets`, with what differs in the data added to the `differences`."""
        if not self.is_in(dataset):
            differences = [f"The data is not {self.name}, so no published figure applies.", *differences]
            return Published(source=source, targets=[], rows=[], differences=differences)
        of_data = []
        if len(dataset.samples) != self.samples:
            of_data.append(f"The data has {len(dataset.samples):,} samples; {self.name} has {self.samples:,}.")
        if dataset.modalities != self.modalities:
            of_data.append(
                f"The scans are {' and '.join(dataset.modalities)} here, not {' and '.join(self.modalities)}."
            )
        targets = ["+".join(d for d in dataset.domains if d in each) for each in self.in_own_words(dataset, sets)]
        unit = 1 if self.modalities else 100  # the papers print Dice as a fraction, and accuracy in percent
        rows = []
        for each in printed:
            scores = dict(zip(targets, each.scores, strict=True)) if each.scores else {}
            scores |= {"": each.mean} if each.mean else {}
            scores = {target: score / unit for target, score in scores.items()}
            rows.append(PublishedRow(method=each.method, conditions=each.conditions, scores=scores))
        return Published(source=source, targets=targets, rows=rows, differences=of_data + differences)


class RecipeRow(Stored):
    method: str = ""  # empty for a group, which applies to every row
    name: str = ""
    settings: dict[str, Any] = {}
    reuses: bool = False  # the weights of the method's plain row
    optional: bool = False  # only when --methods names it

    @property
    def conditions(self) -> dict[str, str]:
        return {self.name: ""} if self.name else {}


class Recipe(Stored):
    title: str
    source: str
    data: PublicDataset
    preset: str
    seeds: int
    rows: list[RecipeRow]
    targets: list[str] = []  # by default each domain
    settings: dict[str, Any] = {}  # on top of the preset, and dropped with it
    protocol: dict[str, Any] = {}  # kept under any preset
    groups: list[RecipeRow] = []
    sweep: dict[str, list[Any]] = {}
    shifted_classes: int = 0
    published: list[PublishedScores]
    claims: list[tuple[str, str]]  # that one row beats another; a row is its method and its conditions' values
    departures: list[str] = []

    @classmethod
    def named(cls, name: str) -> Self:
        recipe = packaged_table("recipes", "recipe", name)
        return cls.model_validate(recipe | {"data": packaged_tables("recipes/data")[recipe["data"]]})

    def data_folder(self, path: Path | None) -> Path:
        if path is None or not path.exists():
            raise InputError(f"{f'{path} does not exist' if path else 'Give --data'}: {self.data.how_to_get}.")
        return path / self.data.subfolder if (path / self.data.subfolder).is_dir() else path

    def request(self, asked: Request, task: type[Task]) -> Request:
        own_preset = asked.preset in (None, self.preset)
        layer = (flatten(self.settings) if own_preset else {}) | flatten(self.protocol)
        if UNBALANCED["train.metric"] in task.metrics:
            layer |= UNBALANCED
        return replace(asked, preset=asked.preset or self.preset, recipe=layer)

    def variants(self, asked: Request, methods: Sequence[str], dataset: Dataset, shift: int | None) -> list[Variant]:
        rows = [row for row in self.rows if (row.method in methods if methods else not row.optional)]
        rows += [RecipeRow(method=name) for name in methods if name not in {row.method for row in rows}]
        variants = [
            Variant(combine(r.method), r.conditions, flatten(r.settings), reuses={} if r.reuses else None) for r in rows
        ]
        # Groups differ in their backbone, so one that the user chose takes the place of them all.
        if self.groups and "model.backbone" not in asked.given and asked.preset in (None, self.preset):
            variants = [v.under(group.conditions, flatten(group.settings)) for group in self.groups for v in variants]
        swept = {name.partition(".")[0] for key in self.sweep for name in key.split("+")}
        if any(method.name in swept for variant in variants for method in variant.combination.methods):
            variants = with_sweep(variants, self.sweep)
        return with_category_shift(variants, self._shift_for(dataset) if shift is None else shift)

    def _shift_for(self, dataset: Dataset) -> int:
        """The paper's share of the classes, and at least two."""
        classes = len({fold(sample.label or "") for sample in dataset.samples})
        return self.shifted_classes and max(2, round(self.shifted_classes * classes / self.data.classes))

    def held_out(self, dataset: Dataset, targets: Sequence[Names]) -> list[list[str]]:
        if not targets and not self.data.is_in(dataset):
            raise InputError(
                f"The recipe needs the domains {', '.join(self.data.domains)}, not {sites_in_words(dataset.domains)}: "
                f"{self.data.how_to_get}; or give --target to run the recipe on other data."
            )
        return self.data.in_own_words(dataset, targets or self.targets or list(self.data.domains))

    def beside_paper(self, dataset: Dataset, ours: Resolved, papers: Resolved, seeds: int) -> Published:
        differences = changed_settings(ours.values, papers.values, "the paper's recipe")
        if seeds != self.seeds:
            differences.append(f"The number of seeds is {seeds} here, and {self.seeds} in the recipe.")
        sets = self.targets or list(self.data.domains)
        published = self.data.beside(dataset, self.source, sets, self.published, differences + self.departures)
        return published.model_copy(update={"claims": self.claims})
