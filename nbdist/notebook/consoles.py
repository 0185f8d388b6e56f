"""The console that suits the program around us."""

from __future__ import annotations

from nbdist.world import host
from nbdist.world.console.terminal import Console


def default_console() -> Console:
    if host.shell() is None:
        return Console()
    from nbdist.notebook.console import NotebookConsole  # late: a plain script need not load IPython

    return NotebookConsole(host.shell())
