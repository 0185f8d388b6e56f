"""Templates and style sheets. Every value that enters a template is escaped."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nbdist.records import words
from nbdist.views import tables

STATIC = Path(__file__).parent / "static"

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@functools.cache
def style(name: str) -> Markup:
    return Markup((STATIC / name).read_text(encoding="utf-8"))


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(words=words, tables=tables, style=style, **values)
