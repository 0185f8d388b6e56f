"""Which function of a library wanted a collective, past the layers that only hand it on."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from types import CodeType

_PLUMBING_FILES = ("contextlib.py", "functools.py", "threading.py", "thread.py", "_ops.py")
_WRAPPER = re.compile(r"wrap|inner|decorat|apply|^<|^__(call|enter|exit|get|torch_\w+)__|^_?call")
_HANDS_ON = re.compile(r"broadcast|gather|reduce|scatter|barrier|^_?(send|recv)$|sync_ddp|wait_for_everyone")


def function_behind(frames: Sequence[CodeType]) -> str:
    """`Trainer.log_dir`, given the library's frames between a collective and the user's code, innermost first."""
    named = [code for code in frames if not _is_plumbing(code)]
    telling = [code for code in named if not _HANDS_ON.search(code.co_name)]
    if not telling:
        return _name(named[-1]) if named else ""
    first = telling[0]
    public = (code for code in telling[:2] if code.co_filename == first.co_filename and code.co_name[0] != "_")
    return _name(next(public, first))


def _is_plumbing(code: CodeType) -> bool:
    return os.path.basename(code.co_filename) in _PLUMBING_FILES or bool(_WRAPPER.search(code.co_name))


def _name(code: CodeType) -> str:
    qualified: str = getattr(code, "co_qualname", code.co_name)  # since Python 3.11
    return qualified.partition(".<locals>")[0]
