"""The names that views show, such as `net.0.weight` and `step(): loss`, and the Python that each stands for."""

from __future__ import annotations

import ast
import keyword
import re
import warnings

LOCALS = "__nbdist_locals__"  # by function, while an expression is evaluated

_TOKENS = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"  # a string
    | (?P<function>[^\W\d][\w.<>]*|<\w+>)\(\):\ ?(?P<local>\w+)
    | [^\W\d]\w*  # a name
    | (?<![\w\])])\d*\.?\d+  # a number
    | \.(?P<index>\d\w*)""",
    re.VERBOSE,
)


def local_name(function: str, name: str) -> str:
    return f"{function}(): {name}"


def child_name(key: str) -> str:
    """What follows a module's name to select its submodule, parameter or buffer."""
    is_word = re.fullmatch(r"\w+", key) and not keyword.iskeyword(key)
    return f".{key}" if is_word else f"[{key!r}]"


def as_python(text: str) -> str:
    """Text that is Python already stays as it is."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return _TOKENS.sub(_rewritten, text)
    return text


def _rewritten(token: re.Match[str]) -> str:
    if token["function"]:
        return f"{LOCALS}[{token['function']!r}][{token['local']!r}]"
    if token["index"]:
        return f".__getattr__({token['index']!r})"
    return token.group()
