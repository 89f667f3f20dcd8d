"""The commands for a new site."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import farfield
from farfield.cli import options as flag

FILES = {"model": "Model", "report": "Page", "to_label": "To label"}


def check(
    model: flag.ModelFolder,
    paths: Annotated[list[Path], Argument(help="Files, folders (searched at any depth) or a manifest.")],
    as_json: flag.AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for report.html and to-label.csv.")] = None,
    skip_bad: flag.SkipBad = False,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """See how a new site looks to a model, without labels."""
    found = farfield.check(model, paths, out=out, skip_bad=skip_bad, device=device, overwrite=overwrite)
    print(json.dumps(found, indent=1) if as_json else _text(found))
    if as_json:
        return
    data = str(paths[0]) if len(paths) == 1 else "PICTURES"
    if found["unfamiliar_site"] is False and found["model_works"] is not False:
        print(f"To use the model as it is, run `farfield predict {shlex.join([str(model), data])} --out OUT`.")
    else:
        words = shlex.join([str(model), found.get("to_label", data)])
        print(f"To make a model for this site, run `farfield adapt {words} --out OUT`.")


def adapt(
    model: flag.ModelFolder,
    data: Annotated[Path, Argument(help="The site's files, its labelled data, or a manifest with some labels.")],
    out: Annotated[Path, Option(help="The folder for model/ and report.html.")],
    method: Annotated[
        str | None, Option(help="batch-norm, centre, prototypes or uda; with labels, head or finetune. Join with +.")
    ] = None,
    mix: Annotated[
        str | None, Option(help="Roughly how common each class is at the site, as in tumour=0.2 or cat=30%,dog=50%.")
    ] = None,
    minutes: Annotated[float, Option(help="The most time to take.")] = 5,
    source_data: Annotated[Path | None, Option(help="The data that the model was trained on, for uda.")] = None,
    settings: flag.Set = None,
    skip_bad: flag.SkipBad = False,
    device: flag.Device = "auto",
    overwrite: flag.Overwrite = False,
) -> None:
    """Make a model for a new site, from no labels or a few."""
    options: dict[str, Any] = {"method": method, "source_data": source_data, "settings": flag.parse_settings(settings)}
    options |= {"minutes": minutes, "mix": mix}
    done = farfield.adapt(model, data, out=out, skip_bad=skip_bad, device=device, overwrite=overwrite, **options)
    print(_text(done))
    print(f"To use it, run `farfield predict {shlex.quote(done['model'])} PICTURES --out OUT`.")


def serve(
    model: flag.ModelFolder,
    host: Annotated[str, Option(help="Any other address needs a token in FARFIELD_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    site: Annotated[Path | None, Option(help="A new site's files, to label on the page.")] = None,
    out: Annotated[Path | None, Option(help="The folder for that site's labels and its adapted model.")] = None,
    settings: flag.Set = None,
    device: flag.Device = "auto",
) -> None:
    """Answer over HTTP, with a page to try the model or to label a site."""
    chosen = flag.parse_settings(settings)
    farfield.serve(model, host=host, port=port, site=site, out=out, settings=chosen, device=device)


def _text(result: dict[str, Any]) -> str:
    from farfield.display.tables import wrapped

    places = [f"{title}: {result[key]}" for key, title in FILES.items() if key in result]
    return "\n".join([*map(wrapped, result["verdict"]), *places])
