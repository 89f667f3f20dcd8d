"""Training, comparing and reporting."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from farfield.core.assignments import flatten
from farfield.core.console import say
from farfield.core.errors import InputError, RunError
from farfield.core.search import ranges
from farfield.data.drawings import write_drawings
from farfield.data.layouts.rows import Source
from farfield.methods import registry
from farfield.report import page
from farfield.report.page import Report
from farfield.storage.files import PathLike, make_output_folder
from farfield.storage.outputs import Guard
from farfield.study.benchmark import Benchmark, claim_report, run_benchmark
from farfield.study.cluster import open_runner
from farfield.study.planner import Planner, Variant, stored_settings, with_category_shift, with_sweep
from farfield.study.recipes import Recipe
from farfield.study.records import FAILURE_FILE, Select, has_outcome, read_failures, read_study
from farfield.study.request import Names, Options, Request, split_names
from farfield.study.resolution import packaged_tables, resolve
from farfield.study.single_run import run_one
from farfield.study.trial import Trial

Targets = str | Sequence[Names] | None


def train(
    data: Source,
    *,
    out: PathLike,
    method: str | None = None,
    seed: int = 0,
    target: Names | None = None,
    **options: Unpack[Options],
) -> Path:
    """Train one model on all domains but the `target`, and return its folder. The same call again continues it.

    `data` is a folder, a manifest, or a manifest's rows as a pandas table or a list of dictionaries.
    The default `method` is tafcal for classes and erm for masks.

    Example:
        model = farfield.train("my-data", out="runs/a", method="tafcal", settings={"tafcal.tau": 0.3})
    """
    run_one(data, Request.of(options), Path(out).absolute(), method, target, seed)
    return Path(out) / "model"


def benchmark(
    data: PathLike,
    *,
    out: PathLike,
    methods: Names = "erm,tafcal",
    seeds: int = 1,
    targets: Targets = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    search: int = 1,
    select: Select | None = None,
    protocol: str | None = None,
    adapt: bool = False,
    category_shift: int | None = None,
    baseline: str | None = None,
    ray: str | None = None,
    share: str | None = None,
    **options: Unpack[Options],
) -> Report | None:
    """Hold out each of the `targets` in turn, by default each domain, and compare the methods.

    `search` tries so many settings for each method, the defaults first. `select` picks among them, and among a
    sweep's values: by "validation" on the sources, by each source "left-out" in turn, or also by the "oracle".
    `protocol="domainbed"` follows DomainBed. The folder remembers these two.
    `adapt` adds a row for each run's model after `farfield.adapt` on its held-out site, without the labels.

    Returns the report, or None from a `share` that ends before any run is finished. If runs failed, other than a
    search's drawn trials, it raises `RunError` after the report is written.

    Example:
        print(farfield.benchmark("my-data", out="runs/compare", methods="erm,tafcal", seeds=3))
    """
    variants = [Variant(registry.combine(name)) for name in split_names(methods)]
    variants = with_category_shift(with_sweep(variants, flatten(sweep or {})), category_shift or 0)
    title, held_out = f"Benchmark of {_on_disk(data).absolute().name}", _listed(targets)
    asked = Benchmark(title, variants, held_out, seeds, baseline, search, select, protocol, adapt)
    request, folder = Request.of(options), Path(out).absolute()
    with open_runner(request.device, ray) as runner:
        planner = Planner(Path(data), request, runner, stored_settings(folder))
        trials = run_benchmark(planner, runner, asked, folder, share)
    return _report_if_any(Path(out), trials)


def reproduce(
    name: str,
    *,
    data: PathLike | None,
    out: PathLike,
    methods: Names | None = None,
    seeds: int | None = None,
    targets: Targets = None,
    category_shift: int | None = None,
    baseline: str | None = None,
    ray: str | None = None,
    share: str | None = None,
    **options: Unpack[Options],
) -> Report | None:
    """Run one of `list_recipes()`, as `benchmark` would. `methods` chooses its rows, and may add others.

    Example:
        farfield.reproduce("tafcal-pacs-resnet18", data="PACS", out="runs/pacs", seeds=1)
    """
    recipe, asked, folder = Recipe.named(name), Request.of(options), Path(out).absolute()
    path = recipe.data_folder(None if data is None else _on_disk(data))
    with open_runner(asked.device, ray) as runner:
        planner = Planner(path, asked, runner, stored_settings(folder))
        dataset, seeds = planner.dataset, recipe.seeds if seeds is None else seeds
        planner.request = recipe.request(planner.request, planner.task)
        variants = recipe.variants(asked, split_names(methods), dataset, category_shift)
        held_out, combinations = recipe.held_out(dataset, _listed(targets)), [each.combination for each in variants]
        unchanged = recipe.request(Request(given={"train.precision": "float32"}), planner.task)
        papers = resolve(unchanged, planner.task.family, [m for each in combinations for m in each.methods], runner)
        published = recipe.beside_paper(dataset, planner.resolve(combinations), papers, seeds)
        rerun = Benchmark(recipe.title, variants, held_out, seeds, baseline, select="validation", published=published)
        trials = run_benchmark(planner, runner, rerun, folder, share)
    return _report_if_any(Path(out), trials)


def demo(*, out: PathLike = "runs/demo", device: str = "auto", overwrite: bool = False) -> Report | None:
    """Draw a small four-domain data set into `out`, and benchmark the papers' methods on it.

    Example:
        print(farfield.demo())
    """
    data = Path(out) / "drawings"
    claim_report(Path(out), Guard([], overwrite))
    make_output_folder(Path(out))
    if not data.exists():
        say(f"Drawing five shapes in four styles into {data}.")
        write_drawings(data)
    return benchmark(data, out=out, methods="erm,tafcal,fnn,cfnn", preset="demo", device=device, overwrite=overwrite)


def write_report(folder: PathLike, *, baseline: str | None = None, overwrite: bool = False) -> Report:
    """Write `results.csv`, `tables/` and `report.html` again from a benchmark's finished runs.

    Example:
        print(farfield.write_report("runs/compare", baseline="mixstyle"))
    """
    study, _ = read_study(Path(folder))
    claim_report(Path(folder), Guard([Path(study.data_path)], overwrite))
    return page.write_report(Path(folder), baseline)


def list_methods() -> list[dict[str, Any]]:
    """List each method with its citation and settings, family by family.

    Example:
        [method["name"] for method in farfield.list_methods() if method["try_first"]]
    """
    return [
        {
            "name": method.name,
            "family": str(method.family),
            "try_first": method.name in registry.TRY_FIRST,
            "idea": method.idea,
            "citation": method.citation,
            "tasks": list(method.tasks),
            "needs_domains": method.needs_domains,
            "needs_frozen": method.needs_frozen,
            "cost": method.cost,
            "settings": {
                name: {
                    "default": field.get_default(call_default_factory=True),
                    "description": field.description or "",
                    "search": str(ranges(method.Settings).get(name, "")),
                }
                for name, field in method.Settings.model_fields.items()
            },
        }
        for method in registry.by_family()
    ]


def list_recipes() -> dict[str, str]:
    """List each recipe's name and title.

    Example:
        farfield.list_recipes()["tafcal-ablation"]
    """
    return {name: recipe["title"] for name, recipe in packaged_tables("recipes").items()}


def _on_disk(data: PathLike) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            "A benchmark needs its data on disk, since its report gives commands that read it again: give a folder, "
            'or save your table with table.to_csv("data.csv") and give that file.'
        )
    return Path(data)


def _listed(targets: Targets) -> list[Names]:
    return [targets] if isinstance(targets, str) else list(targets or ())


def _report_if_any(out: Path, trials: Sequence[Trial]) -> Report | None:
    study, results = read_study(out)
    report = page.write_report(out) if has_outcome(results, read_failures(out, study)) else None
    # A drawn setting that diverges is a finding of the search.
    if failed := [each.spec.title for each in trials if not each.spec.trial and (each.folder / FAILURE_FILE).exists()]:
        say(str(report))
        raise RunError(f"{len(failed)} of {len(trials)} runs failed (such as {failed[0]}): see {out / 'report.html'}.")
    return report
