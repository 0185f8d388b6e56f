"""Whether the user's code would catch a backend's error at a call, and go on."""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Iterable

from nbdist.rank.recorder import syntax

_NARROW = {"RuntimeError", "ValueError", "DistError", "DistBackendError", "DistStoreError", "DistNetworkError"}
_BROAD = {"Exception", "BaseException"}
_CATCHING_MANAGERS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")


class Catch(enum.IntEnum):
    NONE = 0
    BROAD = 1  # catches everything, and so says nothing of what it expects
    NARROW = 2  # names the backend's own kind of error


def catch_around(lines: Iterable[tuple[str, int]]) -> Catch:
    """`lines` are the user's frames, innermost first."""
    return next(filter(None, (_catch_at(filename, line) for filename, line in lines)), Catch.NONE)


@functools.lru_cache(maxsize=4096)
def _catch_at(filename: str, line: int) -> Catch:
    for node in reversed(list(syntax._nodes_at(filename, line))):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            break  # what surrounds a definition does not surround its calls
        if isinstance(node, ast.Try) and node.handlers and line < node.handlers[0].lineno:
            for handler in node.handlers:
                if found := _catch_of([handler.type]) if handler.type else Catch.BROAD:
                    if isinstance(handler.body[-1], ast.Raise):
                        break
                    return found
        elif isinstance(node, ast.With) and line >= node.body[0].lineno:
            for manager in (item.context_expr for item in node.items):
                catches = isinstance(manager, ast.Call) and _name(manager.func) in _CATCHING_MANAGERS
                if catches and isinstance(manager, ast.Call) and (found := _catch_of(manager.args)):
                    return found
    return Catch.NONE


def _catch_of(expressions: Iterable[ast.expr]) -> Catch:
    names = {_name(node) for expression in expressions for node in ast.walk(expression)}
    if names & _BROAD:
        return Catch.BROAD
    return Catch.NARROW if names & _NARROW else Catch.NONE


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
