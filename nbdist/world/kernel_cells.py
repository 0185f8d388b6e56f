"""IPython 7, which Colab and Kaggle have, does not record which cell a function was written in."""

from __future__ import annotations

import linecache
from typing import Any


def record_numbers(shell: Any) -> None:
    """Give the shell's compiler the table that IPython 8 has: each cell's file name, with its number."""
    compiler = shell.compile
    if hasattr(compiler, "_filename_map"):
        return
    earlier = {code: number for number, code in enumerate(shell.history_manager.input_hist_parsed)}
    texts = {name: "".join(entry[2]).rstrip("\n") for name, entry in vars(linecache).get("_ipython_cache", {}).items()}
    numbers = compiler._filename_map = {name: earlier[text] for name, text in texts.items() if text in earlier}
    cache = compiler.cache

    def cache_and_record(code: str, number: int = 0, raw_code: str | None = None) -> str:
        name: str = cache(code, number, raw_code)
        numbers[name] = number
        return name

    compiler.cache = cache_and_record
