"""Puts a counter into each branch of a syntax tree, which leaves `pdb` and coverage tools their trace function."""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import re
import types
import zlib
from collections import defaultdict
from typing import Any

import torch

from nbdist.records.branches import Branch, Span
from nbdist.wire import sources

# The guard keeps torch.compile from recompiling on every count. The handler lets a function still run
# after it has been pickled to a process without these two builtins.
_COUNTER = """
try:
    if not __nbdist_compiling__():
        __nbdist_taken__[{key}] += 1
except NameError:
    pass
"""
_JUMPS = (ast.Continue, ast.Break, ast.Return)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPILER = re.compile(r"jit|vectorize|stencil|cfunc|kernel")  # Numba and its kind read bytecode

taken: defaultdict[int, int] = defaultdict(int)
known: dict[int, Branch] = {}

vars(builtins).update(__nbdist_taken__=taken, __nbdist_compiling__=torch.compiler.is_dynamo_compiling)


def add_counters(tree: ast.Module, filename: str) -> None:
    _Counters(filename, handed_to_compilers(tree)).visit_block(tree.body, None, None)


def has_counters(code: types.CodeType) -> bool:
    return "__nbdist_taken__" in code.co_names


def handed_to_compilers(tree: ast.Module) -> set[str]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    named = (call for call in calls if isinstance(call.args[0], (ast.Name, ast.Attribute)))
    return {ast.unparse(c.args[0]).rpartition(".")[2] for c in named if _COMPILER.search(ast.unparse(c.func))}


def _span(nodes: list[Any]) -> Span:
    return nodes[0].lineno, nodes[-1].end_lineno or nodes[-1].lineno


def _makes_a_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _as_if(node: ast.stmt) -> ast.If | None:
    """`x = f() if c else y`, or `c and f()`, as the `if` statement that does the same."""
    if not isinstance(node, (ast.Expr, ast.Assign, ast.Return)):
        return None

    def arm(value: ast.expr) -> list[ast.stmt]:
        statement = copy.copy(node)
        statement.value = value
        return [statement]

    value = node.value
    if isinstance(value, ast.IfExp) and (_makes_a_call(value.body) or _makes_a_call(value.orelse)):
        return ast.copy_location(ast.If(value.test, arm(value.body), arm(value.orelse)), node)
    if isinstance(node, ast.Expr) and isinstance(value, ast.BoolOp):
        *guards, last = value.values
        test = guards[0] if len(guards) == 1 else ast.BoolOp(value.op, guards)
        test = ast.UnaryOp(ast.Not(), test) if isinstance(value.op, ast.Or) else test
        return ast.fix_missing_locations(ast.copy_location(ast.If(test, arm(last), []), node))
    return None


class _Counters:
    def __init__(self, filename: str, spared: set[str]) -> None:
        self._filename, self._spared = filename, spared

    def visit_block(self, block: list[ast.stmt], loop: tuple[int, Span] | None, function: Span | None) -> None:
        for index, node in enumerate(list(block)):
            if isinstance(node, _FUNCTIONS):
                decorators = " ".join(map(ast.unparse, node.decorator_list))
                if node.name not in self._spared and not _COMPILER.search(decorators):
                    self.visit_block(node.body, None, _span([node]))
            elif isinstance(node, ast.ClassDef):
                methods: list[ast.stmt] = [each for each in node.body if isinstance(each, (*_FUNCTIONS, ast.ClassDef))]
                self.visit_block(methods, None, None)
            elif isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
                key = self._key(node, "loop")
                known[key] = self._branch(node.lineno, "loop", _span([node]), loop=loop[0] if loop else None)
                self.visit_block(node.body, (key, _span([node])), function)
                self.visit_block(node.orelse, loop, function)
                self._count(node.body, key, node.lineno)
            elif choice := _as_if(node):
                block[index] = choice
                self._visit_choice(choice, loop)
            else:
                self._visit_arms(node, loop, function)

    def _visit_choice(self, node: Any, loop: tuple[int, Span] | None) -> None:
        condition = f"if {ast.unparse(node.test)}"
        for body, label in ((node.body, condition), (node.orelse, f"else of {condition}")):
            if body and _makes_a_call(value := body[0].value):
                key = self._key(value, "choice")
                more: dict[str, Any] = {"whole": _span([node]), "loop": loop and loop[0], "condition": label[:300]}
                branch = self._branch(value.lineno, "choice", _span([value]), **more)
                known[key] = dataclasses.replace(branch, source=ast.unparse(value)[:300])
                self._count(body, key, node.test.lineno)

    def _visit_arms(self, node: Any, loop: tuple[int, Span] | None, function: Span | None) -> None:
        arms: list[tuple[list[ast.stmt], int, Span | None]] = []  # each with its header, and what it skips
        plain = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        if isinstance(node, ast.If):
            is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
            plain = [node.orelse] if is_elif else []
            arms = [(body, node.lineno, None) for body in (node.body, [] if is_elif else node.orelse) if body]
        arms += [(each.body, each.lineno, _span(node.body)) for each in getattr(node, "handlers", [])]
        arms += [(each.body, each.pattern.lineno, None) for each in getattr(node, "cases", [])]
        for block in plain:
            self.visit_block(block, loop, function)
        for body, header, skips in arms:
            last, key = body[-1], self._key(body[0], "arm")
            jumps = isinstance(last, _JUMPS)
            if jumps:
                left = (function if isinstance(last, ast.Return) else loop and loop[1]) or _span([last])
                whole_loop = loop and not isinstance(last, ast.Continue)
                first = loop[1][0] if loop and whole_loop else last.lineno + 1
                skips = (min(first, skips[0]) if skips else first, left[1])
            negated = "else of " if body is getattr(node, "orelse", None) else ""
            known[key] = self._branch(
                (last if jumps else body[0]).lineno,
                "jump" if jumps else "arm",
                _span(body),
                skips=skips,
                whole=_span([node]),
                loop=loop[0] if loop else None,
                condition=negated + self._source(header),
            )
            self.visit_block(body, loop, function)
            self._count(body, key, header)

    def _key(self, node: ast.stmt | ast.expr, kind: str) -> int:
        return zlib.crc32(f"{self._filename}:{node.lineno}:{node.col_offset}:{kind}".encode(errors="replace"))

    def _source(self, line: int) -> str:
        return sources.frame_at(self._filename, line, "").source

    def _branch(self, line: int, kind: str, body: Span, **more: Any) -> Branch:
        return Branch(sources.label(self._filename), line, self._source(line), kind, body, **more)

    def _count(self, block: list[ast.stmt], key: int, header: int) -> None:
        counter = ast.parse(_COUNTER.format(key=key)).body[0]
        for node in ast.walk(counter):  # on the line that has just run, so that a debugger shows no extra stop
            if "lineno" in node._attributes:
                vars(node).update(lineno=header, end_lineno=header, col_offset=0, end_col_offset=0)
        block.insert(0, counter)
