"""Rendering a page. Each extends `base.html`, and is one file that works offline."""

import base64
import functools
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from farfield.metrics.metric import percent
from farfield.storage.files import write_output


def data_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def with_commands(sentence: str) -> Markup:
    """Sentences are written for a terminal, where a command stands in backticks."""
    return Markup(re.sub(r"`(farfield [^`]*)`", r"<code>\1</code>", str(escape(sentence))))


@functools.cache  # it keeps the compiled templates
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("farfield", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "percent": percent,
        "data_uri": data_uri,
        "shell_word": shlex.quote,
        "with_commands": with_commands,
    }
    return pages


def render(template: str, **values: Any) -> Markup:
    """`template` is a path within the package."""
    return Markup(_pages().get_template(template).render(values))


def write_page(path: Path, template: str, **values: Any) -> None:
    write_output(path, render(template, **values).encode(errors="replace"))
