"""The flags of the magics."""

from __future__ import annotations

import argparse
import re
import shlex
from typing import Any, NoReturn

from nbdist.errors import UsageError


class Flags(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}. See {self.prog}? for its flags.")

    def read(self, line: str) -> dict[str, Any]:
        """Only the flags that were given."""
        line = re.sub(r"\[[\d,\s-]*\]|\d(\s*,\s*\d+)+", lambda match: match.group().replace(" ", ""), line)
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            self.error(str(error).lower())
        return {name: value for name, value in vars(self.parse_args(words)).items() if value is not None}

    def with_world_options(self) -> Flags:
        self.add_argument("-n", "--num-processes")
        self.add_argument("-g", "--gpus")
        for flag in (
            "--backend",
            "--start-method",
            "--timeout",
            "--collective-timeout",
            "--log-dir",
            "--attach",
            "--host",
        ):
            self.add_argument(flag)
        for switch in ("check", "check-finite", "count-branches", "cpu-affinity"):
            self.add_argument(f"--{switch}", action=argparse.BooleanOptionalAction)
        return self
