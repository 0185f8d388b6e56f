"""A report as static HTML."""

from __future__ import annotations

import html

from nbdist.records.outcome import Outcome
from nbdist.views.text import render_text


def render_html(report: Outcome) -> str:
    return f"<pre>{html.escape(render_text(report))}</pre>"


def render_page(report: Outcome) -> str:
    return f'<!doctype html><meta charset="utf-8"><title>nbdist report</title>{render_html(report)}'
