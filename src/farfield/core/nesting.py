"""A limit on how deeply records and settings are nested, so that no later code runs out of stack on them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

MOST_LEVELS = 50
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
Text = TypeVar("Text", str, bytes)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        containers = {id(each): each for each in level if isinstance(each, list | tuple | Mapping)}.values()
        if not containers:
            return False
        level = [part for each in containers for part in (each.values() if isinstance(each, Mapping) else each)]
    return True


def parse(loads: Callable[[Text], Any], text: Text) -> Any:
    """Read JSON or TOML with `loads`. Too deep a nesting raises `ValueError`, as any other fault of the text does."""
    try:
        value = loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value
