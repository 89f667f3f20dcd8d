"""The two kinds of failure that are not bugs, and the usual ways to word them."""

import difflib
import importlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import ModuleType

LISTED_PROBLEMS = 50
LISTED_ALIKE = 3
# What differs between messages of one cause: a row, a remark in brackets, a cell's text, a number or a file.
PARTICULAR = re.compile(r"row \d+(?: of sheet [^:]+)?|\(.*?\)|(?<=is )'.*?'|\S*(?:[\d/\\]|\.\w)\S*")


class InputError(ValueError):
    """A fault in what the user gave. The message names the cause and the remedy.

    Example:
        try:
            farfield.train("my-data", out="runs/a")
        except farfield.InputError as error:
            print(error)
    """


class RunError(RuntimeError):
    """Work had to stop for a reason that is neither the input nor a bug, such as a diverged loss.

    Example:
        with contextlib.suppress(farfield.RunError):  # the report is written all the same
            farfield.benchmark("my-data", out="runs/rates", sweep={"optimizer.lr": [0.001, 1000]})
    """


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = list(known)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    remedy = f"did you mean '{close[0]}'? The choices are" if close else "choose from"
    return InputError(f"Unknown {kind} '{name}': {remedy} {abridge(choices, 30)}.")


def abridge(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def by_cause(messages: Iterable[str]) -> list[str]:
    """The messages, with many of one cause told as the first of them, a count and the places of the others."""
    causes = defaultdict(list)
    for message in dict.fromkeys(messages):
        causes[PARTICULAR.sub("\0", message)].append(message)
    lines = []
    for alike in causes.values():
        if len(alike) <= LISTED_ALIKE:
            lines += alike
            continue
        particulars = zip(*map(PARTICULAR.findall, alike), strict=False)
        places = max(particulars, key=lambda each: len(set(each)))
        others = abridge([place.rstrip(":,;.") for place in places[1:]])
        lines.append(f"{alike[0]} Likewise for {len(alike) - 1} more: {others}.")
    return lines


def by_note(notes: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a sample's name and a note on it, one message for each kind of note."""
    names = defaultdict(list)
    for name, note in notes:
        text, _, detail = note.partition(": ")
        names[text].append(f"{name} ({detail})" if detail else name)
    return [f"{abridge(own, 3)}: {text}." for text, own in names.items()]


def raise_problems(problems: Sequence[str], remedy: str = "") -> None:
    """Report all problems together, so that the user mends them in one round."""
    if not (causes := by_cause(problems)):
        return
    if len(causes) == 1:
        raise InputError(f"{causes[0]} {remedy}".strip())
    lines = [f"{len(problems)} problems. {remedy}".strip(), *causes[:LISTED_PROBLEMS]]
    if len(causes) > LISTED_PROBLEMS:
        lines.append(f"... and {len(causes) - LISTED_PROBLEMS} more.")
    raise InputError("\n  ".join(lines))


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}): run pip install \".[{extra}]\" in Farfield's source folder."
        ) from error
