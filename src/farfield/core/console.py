"""Progress and notices, all on standard error."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

Item = TypeVar("Item")
SECONDS_BETWEEN_LOG_LINES = 30

# Markup is off, so that a class called [red] stays text.
console = Console(
    stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=os.environ.get("RANK", "0") != "0"
)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"Warning: {message}", style="yellow")


def progress(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """A bar on a terminal; a line now and then in a log file."""
    if console.is_terminal:
        yield from track(items, escape(description), total=total, console=console, transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES:
            say(f"{description}: {done} of {total}")
            last_line = time.monotonic()
        yield item
