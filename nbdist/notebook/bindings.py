"""Tells the world of a plain cell's assignments as they run.

`step = 0` is a new assignment even where the kernel's `step` was 0 already, and comparing objects cannot
show that.
"""

from __future__ import annotations

import ast
from typing import Any

from nbdist.notebook.session import Session
from nbdist.wire.namespace import names

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Bindings:
    """An IPython AST transformer. It changes nothing while no ranks run."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def visit(self, tree: Any) -> Any:
        if self._session.world and isinstance(tree, ast.Module):
            self._mark(tree.body, top=True)
        return tree

    def _mark(self, block: list[ast.stmt], top: bool) -> None:
        assert self._session.world
        for index, statement in reversed(list(enumerate(block))):
            for node in () if isinstance(statement, _SCOPES) else (statement, *_clauses(statement)):
                for field in ("body", "orelse", "finalbody"):
                    self._mark(getattr(node, field, []), top=False)
            if not isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
                continue
            bound = names.bound_by(statement)
            pulled = "run_line_magic('dist_pull'" in ast.unparse(statement)
            if not (top or pulled):  # loops are spared, except where a rank's own value is at stake
                bound &= self._session.world.sync.assigned_on_ranks()
            if bound:
                note = ast.parse(f"get_ipython()._nbdist_session.note_bound({sorted(bound)}, {pulled})").body[0]
                for part in ast.walk(note):
                    ast.copy_location(part, statement)
                # IPython can be set to display a cell's last assignment, which must then stay last.
                is_shown = top and self._session.shell.ast_node_interactivity == "last_expr_or_assign"
                block.insert(index + (not (is_shown and index == len(block) - 1)), note)


def _clauses(statement: ast.stmt) -> list[Any]:
    return [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
