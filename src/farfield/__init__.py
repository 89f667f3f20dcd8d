"""Farfield trains image models that keep working at a site they have never seen."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farfield import functional, metrics, nn
    from farfield.api.data import inspect
    from farfield.api.models import evaluate, export, load, predict
    from farfield.api.studies import benchmark, demo, list_methods, list_recipes, reproduce, train, write_report
    from farfield.core.errors import InputError, RunError
    from farfield.methods.base import Method
    from farfield.nn.attachment import attach

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Method",
    "RunError",
    "attach",
    "benchmark",
    "demo",
    "evaluate",
    "export",
    "functional",
    "inspect",
    "list_methods",
    "list_recipes",
    "load",
    "metrics",
    "nn",
    "predict",
    "reproduce",
    "train",
    "write_report",
]

# Names are imported on first use, so that `farfield --help` does not wait for torch.
_HOMES = {
    "api.data": ["inspect"],
    "api.models": ["evaluate", "export", "load", "predict"],
    "api.studies": ["benchmark", "demo", "list_methods", "list_recipes", "reproduce", "train", "write_report"],
    "core.errors": ["InputError", "RunError"],
    "methods.base": ["Method"],
    "nn.attachment": ["attach"],
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "metrics", "nn"):
        return importlib.import_module(f"farfield.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"farfield.{module}"), name)
    raise AttributeError(f"module 'farfield' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
