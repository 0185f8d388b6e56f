"""Templates and style sheets. Every value that enters a template is escaped."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nbdist.records import words
from nbdist.views import tables
from nbdist.views.escaping import printable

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
    """Without comments and line breaks: a notebook saves a copy with each output."""
    text = re.sub(r"/\*.*?\*/", "", (STATIC / name).read_text(encoding="utf-8"), flags=re.DOTALL)
    return Markup(re.sub(r"\s*([{};])\s*", r"\1", text).strip())


def render(template: str, **values: Any) -> str:
    return printable(_environment.get_template(template).render(words=words, tables=tables, style=style, **values))
