"""The commands. Each is a thin call to the function of the same name, and imports torch only when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.main import get_command

import farfield
from farfield.cli import options as flag
from farfield.cli import site, text
from farfield.cli.options import parse_settings, parse_sweeps

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"farfield {farfield.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train image models that keep working at a site they have never seen."""


@app.command()
@flag.shared(flag.reading)
def auto(
    data: flag.Data,
    out: flag.Out,
    minutes: Annotated[float, Option(help="The time that it may take, downloads aside.")] = 30,
    target: Annotated[str | None, Option(help="A site to keep out of everything, and to score at the end.")] = None,
    seed: Annotated[int, Option(help="Decides the samples, the splits and the initial weights.")] = 0,
    replay: Annotated[Path | None, Option(help="An earlier summary.json: follow its plan, not the clock.")] = None,
    ray: flag.Ray = None,
    **options: Any,
) -> None:
    """Find the best model that the time allows, and say what to expect of it."""
    print(farfield.auto(data, out=out, minutes=minutes, target=target, seed=seed, replay=replay, ray=ray, **options))


@app.command()
def demo(
    tour: Annotated[bool, Option("--tour", help="Show auto, check and adapt at a new site instead.")] = False,
    out: flag.Out = Path("runs/demo"),
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Compare four methods on built-in drawings, or take a tour of the main commands."""
    if not tour:
        print(farfield.demo(out=out, device=device, overwrite=overwrite))
        return
    from farfield.cli.tour import take_tour

    flags = ["--device", device] * (device != "auto") + ["--overwrite"] * overwrite
    take_tour(out / "tour", flags, lambda words: get_command(app).main(words, "farfield", standalone_mode=False))


@app.command()
def inspect(
    data: flag.Data,
    as_json: flag.AsJson = False,
    settings: flag.Set = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 2 if a problem would stop training.")] = False,
) -> None:
    """Show what a data set holds, and what is wrong with it."""
    from farfield.cli.inspection import print_inspection

    found = farfield.inspect(data, settings=parse_settings(settings))
    print_inspection(found, as_json=as_json)
    if strict and found["problems"]:
        raise farfield.InputError(f"Training would stop. The first problem: {found['problems'][0]}")


@app.command()
@flag.shared(flag.comparing, flag.training, flag.reading)
def benchmark(
    data: flag.Data,
    out: Annotated[Path | None, Option(help="The folder for the results; by default runs/<data>-<preset>.")] = None,
    methods: Annotated[str, Option(help="Names or .py files, between commas. Combine with +.")] = "erm,tafcal",
    seeds: Annotated[int, Option(help="3 means the seeds 0, 1 and 2.")] = 1,
    sweep: Annotated[
        list[str] | None, Option(metavar="NAME=A,B", help="Run each value of a setting. Several are crossed.")
    ] = None,
    search: Annotated[int, Option(metavar="N", help="Try N settings for each method, the defaults first.")] = 1,
    select: Annotated[
        str | None, Option(metavar="validation|left-out|oracle", help="What picks the settings; by default validation.")
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="domainbed", help="Follow DomainBed. Other flags override it.")
    ] = None,
    adapt: Annotated[bool, Option("--adapt", help="Also adapt each model to its held-out site, unlabelled.")] = False,
    **options: Any,
) -> None:
    """Hold out each domain in turn, and compare methods."""
    out = out or Path("runs", "-".join(filter(None, [data.resolve().stem, options["preset"]])))
    options |= {"sweep": parse_sweeps(sweep), "search": search, "select": select, "protocol": protocol}
    report = farfield.benchmark(data, out=out, methods=methods, seeds=seeds, adapt=adapt, **options)
    print(report or "No run is finished yet.")


@app.command()
@flag.shared(flag.training, flag.reading)
def train(
    data: flag.Data,
    out: flag.Out,
    method: Annotated[
        str | None, Option(help="A name or a .py file; by default tafcal, or erm for masks. Combine with +.")
    ] = None,
    seed: Annotated[int, Option(help="Decides the split, the batches and the initial weights.")] = 0,
    target: Annotated[str | None, Option(help="The domain to hold out; A,B for two together.")] = None,
    **options: Any,
) -> None:
    """Train one model; without --target, on all domains."""
    from farfield.training.device import leave_ranks

    model = farfield.train(data, out=out, method=method, seed=seed, target=target, **options)
    if leave_ranks() == 0:
        print(text.trained(model))


@app.command()
@flag.shared(flag.reading)
def evaluate(
    model: flag.ModelOrAnswers,
    data: flag.Data,
    masks: Annotated[Path | None, Option(help="The folder of the masks, if DATA holds only the images.")] = None,
    target: Annotated[str | None, Option(help="The domains to score, between commas; by default all.")] = None,
    by: Annotated[list[str] | None, Option(metavar="A,B", help="Columns of the manifest: score each group.")] = None,
    threshold: flag.Threshold = None,
    against: Annotated[
        Path | None,
        Option(
            metavar="OTHER",
            help="A second model, table or folder of masks to compare with.",
            callback=flag.existing_answers,
        ),
    ] = None,
    as_json: flag.AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for a page and each sample's result.")] = None,
    **options: Any,
) -> None:
    """Score a model, or another tool's answers, on labelled data."""
    options |= {"by": ",".join(by or ()), "threshold": threshold, "against": against}
    scores = farfield.evaluate(model, data, masks=masks, target=target, out=out, **options)
    print(text.as_json(scores) if as_json else text.evaluation(scores))
    if out and not as_json:
        print(f"\nReport: {out / 'report.html'}")


@app.command()
def predict(
    model: flag.ModelFolder,
    paths: Annotated[list[Path], Argument(help="Files, folders (searched at any depth) or a manifest.")],
    out: Annotated[Path, Option(help="predictions.csv, or a folder for masks.")],
    format: Annotated[str | None, Option(help="Write masks as coco, labelme, yolo, geojson or dicom-seg.")] = None,
    explain: Annotated[Path | None, Option(metavar="DIR", help="A folder for a heat map of each answer.")] = None,
    threshold: flag.Threshold = None,
    settings: flag.Set = None,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Classify pictures, or segment pictures and scans."""
    options: dict[str, Any] = {"format": format, "explain": explain, "settings": flag.parse_settings(settings)}
    farfield.predict(model, paths, out=out, threshold=threshold, device=device, overwrite=overwrite, **options)
    print(f"Predictions: {out}")
    if explain:
        print(f"Heat maps: {explain}")


app.command()(site.check)
app.command()(site.adapt)
app.command()(site.serve)


@app.command()
def report(
    folder: Annotated[Path, Argument(help="A benchmark's --out folder.")],
    baseline: flag.Baseline = None,
    overwrite: flag.Overwrite = False,
) -> None:
    """Write a benchmark's tables and report.html again."""
    print(farfield.write_report(folder, baseline=baseline, overwrite=overwrite))


@app.command()
@flag.shared(flag.comparing, flag.training, flag.reading)
def reproduce(
    name: Annotated[str | None, Argument(help="A recipe; without one, they are listed.")] = None,
    data: Annotated[Path | None, Option(help="The recipe's data set.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the results; by default runs/NAME.")] = None,
    methods: Annotated[str | None, Option(help="The rows to run, which may include other methods.")] = None,
    seeds: Annotated[int | None, Option(help="By default the paper's number.")] = None,
    **options: Any,
) -> None:
    """Rerun an experiment of the TAF-Cal or FNN paper."""
    if name is None:
        print(text.recipes(farfield.list_recipes()))
        return
    report = farfield.reproduce(name, data=data, out=out or Path("runs", name), methods=methods, seeds=seeds, **options)
    print(report or "No run is finished yet.")


@app.command()
def export(
    model: flag.ModelFolder,
    out: Annotated[Path, Option(help="model.onnx")],
    threshold: flag.Threshold = None,
    overwrite: flag.Overwrite = False,
) -> None:
    """Write a model as ONNX, checked in onnxruntime."""
    difference = farfield.export(model, out=out, threshold=threshold, overwrite=overwrite)
    print(f"Exported: {out} (onnxruntime agrees with PyTorch to {difference:.1e} in probability)")


@app.command()
def methods(as_json: flag.AsJson = False) -> None:
    """List the methods, with tasks, settings and citations."""
    print((text.as_json if as_json else text.methods)(farfield.list_methods()))
