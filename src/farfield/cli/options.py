"""The flags that several commands share."""

import contextlib
import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from farfield.core.errors import InputError
from farfield.core.nesting import parse

Command = Callable[..., None]


def _existing_data(path: Path) -> Path:
    """Said here, a mistyped path does not wait for torch to be imported."""
    if not path.exists():
        raise InputError(f"{path} does not exist: give a folder of <domain>/<class>/<picture>, or a manifest.")
    return path


def _existing_model(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist: give the model/ folder that `farfield auto` or `train` wrote.")
    return path


def existing_answers(path: Path | None) -> Path | None:
    if path and not path.exists():
        raise InputError(f"{path} does not exist: give a model/ folder, or another tool's table or folder of masks.")
    return path


Data = Annotated[
    Path, Argument(help="A folder of domains, a CSV manifest or Parquet.", show_default=False, callback=_existing_data)
]
ModelFolder = Annotated[
    Path, Argument(help="A model folder, such as runs/a/model.", show_default=False, callback=_existing_model)
]
ModelOrAnswers = Annotated[
    Path,
    Argument(
        help="A model folder, or another tool's table or folder of masks.",
        show_default=False,
        callback=existing_answers,
    ),
]
Threshold = Annotated[
    float | None, Option(help="The probability from which on the class train.positive, or each label, is found.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that Farfield did not make. Never an input.")]
Out = Annotated[Path, Option(help="The folder for the results. The same command again continues there.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="A setting, such as tafcal.tau=0.3. Repeatable.")
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Go on without unreadable files.")]
Baseline = Annotated[str | None, Option(help="The method that the others are compared with; by default erm.")]
Ray = Annotated[str | None, Option(metavar="local|ADDRESS", help="Send the runs to Ray.")]


def reading(
    settings: Set = None, skip_bad: SkipBad = False, device: Device = "auto", overwrite: Overwrite = False
) -> None:
    """Of each command that reads a data set."""


def training(
    preset: Annotated[str | None, Option(help="quick (on a CPU), standard (on a GPU), frozen, or a paper's.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings in a file.")] = None,
    backbone: Annotated[str | None, Option(help="A timm name, alexnet, tiny, or a transformers model.")] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME|FILE|none", help="Pretrained weights, or a Farfield model.")
    ] = None,
    size: Annotated[int | None, Option(help="The input's side in pixels.")] = None,
    batch_size: Annotated[int | None, Option(help="Samples of a step.")] = None,
    epochs: Annotated[int | None, Option(help="Length of a run.")] = None,
    steps: Annotated[int | None, Option(help="Length of a run, in place of epochs.")] = None,
    sources: Annotated[str | None, Option(metavar="A,B", help="Train on these domains only.")] = None,
) -> None:
    """Of each command that trains with the user's settings."""


def comparing(
    targets: Annotated[
        list[str] | None, Option("--target", help="A domain to hold out; A,B for two together. Repeatable.")
    ] = None,
    category_shift: Annotated[
        int | None, Option(min=0, help="Also run with so many classes left in one source only.")
    ] = None,
    baseline: Baseline = None,
    ray: Ray = None,
    share: Annotated[
        str | None, Option(metavar="K/N", help="Take every N-th run. A Slurm job array sets this itself.")
    ] = None,
) -> None:
    """Of `benchmark` and `reproduce`."""


def shared(*groups: Command) -> Callable[[Command], Command]:
    """Show typer the groups' flags in place of a command's `**options`, and hand them over as the API takes them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(settings: list[str] | None, skip_bad: bool, **others: Any) -> None:
            command(settings=parse_settings(settings), skip_bad=skip_bad or None, **others)

        own = list(inspect.signature(command).parameters.values())[:-1]
        parameters = own + [each for group in groups for each in inspect.signature(group).parameters.values()]
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    return {name: _value(text) for name, text in (_split(each, "--set tafcal.tau=0.3") for each in assignments or ())}


def parse_sweeps(assignments: list[str] | None) -> dict[str, list[Any]]:
    sweeps = {}
    for name, texts in (_split(each, "--sweep tafcal.tau=0.3,0.5") for each in assignments or ()):
        if name in sweeps:
            raise InputError(f"{name} is swept twice: give all its values in one --sweep.")
        values = _value(texts)
        sweeps[name] = values if isinstance(values, list) else [_value(text.strip()) for text in texts.split(",")]
    return sweeps


def _split(assignment: str, example: str) -> tuple[str, str]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"'{assignment}' has no value: write it as in {example}.")
    return name.strip(), text.strip()


def _value(text: str) -> Any:
    """As in TOML, except that a word needs no quotes and a list of numbers no brackets."""
    for written in (text, f"[{text}]") if text else ():
        with contextlib.suppress(ValueError):
            return parse(tomllib.loads, f"value = {written}")["value"]
    return text
