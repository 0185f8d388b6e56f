"""Counters in the user's branches, compared between ranks after a failure.

They are put into the syntax tree, which leaves `pdb` and coverage tools their trace function.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import linecache
import re
import sys
import types
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbdist.records.branches import Branch, Span
from nbdist.records.words import grouped
from nbdist.wire import names, sources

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
_CALL_VARIANTS = ("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL", "EXTENDED_ARG")
_LARGEST_FILE = 5000  # lines
_MOST_MODULES = 200

taken: defaultdict[int, int] = defaultdict(int)
known: dict[int, Branch] = {}
_seen_modules: set[str] = set()
_seen_functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()

vars(builtins).update(__nbdist_taken__=taken, __nbdist_compiling__=torch.compiler.is_dynamo_compiling)


def add_counters(tree: ast.Module, filename: str) -> None:
    _Counters(filename, _handed_to_compilers(tree)).visit_block(tree.body, None, None)


def count_in_existing(values: Iterable[Any]) -> None:
    """Give counters to the user's functions that were compiled elsewhere: plain cells and local modules."""
    values = list(values)
    if len(_seen_modules) != len(sys.modules):
        fresh = [module for name, module in list(sys.modules.items()) if name not in _seen_modules]
        _seen_modules.update(sys.modules)
        files = ((m, vars(m).get("__file__")) for m in fresh if type(m) is types.ModuleType)
        local = [module for module, file in files if isinstance(file, str) and sources.is_users(file)]
        values += [value for module in local[:_MOST_MODULES] for value in list(vars(module).values())]
    for filename, functions in grouped(_unseen_functions(values), lambda f: f.__code__.co_filename).items():
        plain, counted = _compile(filename, False), _compile(filename, True)
        for function in functions:
            code, place = function.__code__, _place(function.__code__)
            # They differ when the file has changed since its import, or another tool rewrote the function.
            if place in counted and _essence(plain[place]) == _essence(code):
                function.__code__ = counted[place]


def spare_from_compilers(tree: ast.Module, namespace: dict[str, Any]) -> None:
    """Take the counters out of functions that this cell hands to Numba or the like."""
    for name in _handed_to_compilers(tree):
        function = namespace.get(name)
        if type(function) is types.FunctionType:
            code = function.__code__
            plain = _compile(code.co_filename, False).get(_place(code))
            if plain and "__nbdist_taken__" in code.co_names:
                function.__code__ = plain
            _seen_functions.add(function)


def _unseen_functions(values: list[Any]) -> Iterator[types.FunctionType]:
    for value in values:
        if issubclass(type(value), type) and not _is_users_class(value):
            continue
        for function in names.functions_in(value):
            code = function.__code__
            if function not in _seen_functions and sources.is_users(code.co_filename):
                _seen_functions.add(function)
                if "__nbdist_taken__" not in code.co_names:
                    yield function


def _is_users_class(cls: type) -> bool:
    home = vars(cls).get("__module__")
    file = getattr(sys.modules.get(home), "__file__", None) if isinstance(home, str) else None
    return home == "__main__" or (isinstance(file, str) and sources.is_users(file))


def _place(code: types.CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _compile(filename: str, counted: bool) -> dict[tuple[str, int], types.CodeType]:
    lines = linecache.getlines(filename)
    found: dict[tuple[str, int], types.CodeType] = {}
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        tree = ast.parse("".join(lines) if len(lines) <= _LARGEST_FILE else "")
        if counted:
            add_counters(tree, filename)
        pending = [compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
        while pending:
            code = pending.pop()
            pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            if code.co_name != "<lambda>":  # several may share a line, and none has a branch
                found[_place(code)] = code
    return found


def _essence(code: types.CodeType) -> tuple[Any, ...]:
    # IPython compiles statement by statement, which changes how Python 3.11 calls a module's functions.
    operations = [op.opname for op in dis.get_instructions(code) if op.opname not in _CALL_VARIANTS]
    constants = [_essence(each) if isinstance(each, types.CodeType) else repr(each) for each in code.co_consts]
    return operations, constants, code.co_names, code.co_varnames, code.co_freevars


def _handed_to_compilers(tree: ast.Module) -> set[str]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    named = (call for call in calls if isinstance(call.args[0], ast.Name))
    return {ast.unparse(call.args[0]) for call in named if _COMPILER.search(ast.unparse(call.func))}


def _span(nodes: list[Any]) -> Span:
    return nodes[0].lineno, nodes[-1].end_lineno or nodes[-1].lineno


class _Counters:
    def __init__(self, filename: str, spared: set[str]) -> None:
        self._filename, self._spared = filename, spared

    def visit_block(self, block: list[ast.stmt], loop: tuple[int, Span] | None, function: Span | None) -> None:
        for node in list(block):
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
            else:
                self._visit_arms(node, loop, function)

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

    def _key(self, node: ast.stmt, kind: str) -> int:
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
