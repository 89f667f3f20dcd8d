"""A model's files, from a folder or from the Hugging Face Hub."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils import filter_repo_objects, tqdm

from farfield.core.errors import InputError

DESCRIPTION = ["config.json", "*processor_config.json", "README.md"]
WEIGHTS_FILES = {  # the preferred first, and an index with its shards
    "model.safetensors": [],
    "model.safetensors.index.json": ["model-*.safetensors"],
    "pytorch_model.bin": [],
    "pytorch_model.bin.index.json": ["pytorch_model-*.bin"],
}
SECONDS_TO_ANSWER = 10


def folder(model: str, *weights: str) -> Path:
    """The folder with the model's description, and with the first of these files of weights that it has."""
    return Path(model) if Path(model).is_dir() else _snapshot(model, weights)


def first_file(place: Path, *names: str) -> Path | None:
    return next((place / name for name in names if (place / name).is_file()), None)


def weights_of(model: str, *names: str) -> Path:
    """The file of weights, or the index of several, which then lie beside it."""
    if file := first_file(folder(model, *names, *WEIGHTS_FILES), *names, *WEIGHTS_FILES):
        return file
    raise _unavailable(model, f"huggingface.co/{model}", "no model.safetensors")


def from_address(name: str, url: str) -> Path:
    """Weights that are not on the Hub, kept where torchvision and timm keep them."""
    file = Path(torch.hub.get_dir()) / "checkpoints" / Path(urlparse(url).path).name
    if not file.is_file():
        with _downloading(name, url):
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(file))
    return file


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or download it again.") from error


@functools.cache
def _snapshot(model: str, weights: tuple[str, ...]) -> Path:
    files = _listing(model)
    chosen = [[name, *WEIGHTS_FILES.get(name, [])] for name in weights if name in files]
    patterns = [*DESCRIPTION, *(chosen[0] if chosen else [])]
    bars: Any = functools.partial(tqdm, delay=1, disable=None)  # none for files that are there already
    with _downloading(model, f"huggingface.co/{model}"):
        if not files:
            return Path(snapshot_download(model, allow_patterns=[], local_files_only=True))
        # File by file, since a mirror may list a model and yet lack the tree that a whole snapshot asks for.
        for name in list(filter_repo_objects(files, allow_patterns=patterns)) or files[:1]:
            file = Path(hf_hub_download(model, name, tqdm_class=bars))
        return file.parents[name.count("/")]


@functools.cache
def _listing(model: str) -> list[str]:
    """Empty without the Hub, for which `snapshot_download` would wait with no limit."""
    try:
        return [file.rfilename for file in model_info(model, timeout=SECONDS_TO_ANSWER).siblings or ()]
    except Exception:
        return []


@contextmanager
def _downloading(name: str, home: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the clients' errors for no network, no access and no such name share no other base
        raise _unavailable(name, home, type(error).__name__) from error


def _unavailable(name: str, home: str, cause: str) -> InputError:
    return InputError(
        f"Cannot get the weights '{name}' ({cause}): check the name, your access to it and the network, "
        f"or download them from {home} and give their folder as --backbone or their file as --weights."
    )
