"""Gives branch counters to the user's functions that were compiled without them: in plain cells and in modules."""

from __future__ import annotations

import ast
import contextlib
import dis
import linecache
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from nbdist.rank.branches.rewriting import add_counters, handed_to_compilers, has_counters
from nbdist.records.words import grouped
from nbdist.wire import sources
from nbdist.wire.namespace import names

_CALL_VARIANTS = ("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL", "EXTENDED_ARG")
_LARGEST_FILE = 5000  # lines
_MOST_MODULES = 200

_seen_modules: set[str] = set()
_seen_functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
_spared: set[str] = set()  # names of functions that were handed to a compiler


def count_in_existing(values: Iterable[Any]) -> None:
    """In the functions behind `values`, and in the user's modules that are new since the last call."""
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


def count_in_imports(wanted: bool) -> None:
    """A cell or script may import its training loop and run it at once."""
    _finder.allowance = _MOST_MODULES * wanted
    if wanted and _finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)


def spare_from_compilers(tree: ast.Module, namespace: dict[str, Any]) -> None:
    """Keep counters out of functions that this code hands to Numba or the like."""
    handed = handed_to_compilers(tree)
    if not handed:
        return
    _spared.update(handed)
    for function in [*map(namespace.get, handed), *(each for each in _seen_functions if each.__name__ in handed)]:
        if type(function) is types.FunctionType:
            code = function.__code__
            if has_counters(code):
                function.__code__ = _compile(code.co_filename, False).get(_place(code), code)
            _seen_functions.add(function)


class _CountingLoader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, ImportError):  # the import will say
            spare_from_compilers(ast.parse(self.get_source(self.name) or ""), {})
        super().exec_module(module)
        count_in_existing(vars(module).values())


class _CountingFinder:
    allowance = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if self.allowance > 0 else None
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and sources.is_users(spec.origin):
            self.allowance -= 1
            spec.loader = _CountingLoader(name, spec.origin)
        return spec


_finder = _CountingFinder()


def _unseen_functions(values: list[Any]) -> Iterator[types.FunctionType]:
    for value in values:
        if issubclass(type(value), type) and not _is_users_class(value):
            continue
        for function in names.functions_in(value):
            code = function.__code__
            if function not in _seen_functions and sources.is_users(code.co_filename):
                _seen_functions.add(function)
                if not has_counters(code) and function.__name__ not in _spared:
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
