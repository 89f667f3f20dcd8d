"""The minutes of one call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from farfield.core.console import say


@dataclass
class Clock:
    started: float  # a `time.time()`
    seconds: float
    downloading: float = 0.0  # seconds that do not count

    @property
    def used(self) -> float:
        return time.time() - self.started - self.downloading

    @property
    def left(self) -> float:
        return self.seconds - self.used

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.downloading += time.time() - start

    def say(self, message: str) -> None:
        say(f"[{self.used / 60:.1f} min] {message}")
