"""A world's options, from arguments, `%config` and the environment."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nbdist.errors import UsageError

MOST_LOCAL_RANKS = 128
MOST_RANKS = 4096


@dataclass(frozen=True)
class Options:
    num_processes: int | None = None
    gpus: tuple[int, ...] | None = None
    backend: str | None = None
    start_method: str = "auto"
    timeout: float | None = None
    collective_timeout: float | None = None
    check: bool = True
    check_finite: bool = False
    count_branches: bool = True
    log_dir: str | None = None
    cpu_affinity: bool = False
    attach: str | None = None
    host: str | None = None


def parse_duration(value: Any) -> float:
    match = re.fullmatch(r"\s*([\d.]+(?:e-?\d+)?)\s*(ms|s|m|h|)\s*", str(value).lower())
    try:
        seconds = float(match.group(1)) * {"ms": 0.001, "m": 60, "h": 3600}.get(match.group(2), 1) if match else 0
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise UsageError(f"{value!r} is not a time. Give seconds above zero, or a unit, as in 90s, 5m or 1h.")
    return seconds


def parse_numbers(value: Any) -> tuple[int, ...]:
    """`0,2-3`, `[0, 1]`, a number or a sequence of them, in the order given."""
    text = str(value) if isinstance(value, (str, int)) else ",".join(map(str, value))
    numbers: list[int] = []
    for part in re.sub(r"\s*-\s*", "-", text.strip().strip("[]()")).replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part, re.ASCII)
        if not match or int(match.group(1)) > int(match.group(2) or match.group(1)):
            raise UsageError(f"{text!r} is not a list of numbers such as 0 or 0,2-3.")
        numbers += range(int(match.group(1)), int(match.group(2) or match.group(1)) + 1)
    return tuple(dict.fromkeys(numbers))


def _count(value: Any) -> int:
    if not re.fullmatch(r"\d{1,9}", str(value).strip(), re.ASCII) or not 1 <= int(value) <= MOST_RANKS:
        raise UsageError(f"{value!r} is not a number of ranks from 1 to {MOST_RANKS}.")
    return int(value)


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{value!r} is neither on nor off. Use 1 or 0.")
    return word in ("1", "true", "yes", "on")


def _start_method(value: Any) -> str:
    if value not in ("auto", "fork", "spawn"):
        raise UsageError(f"{value!r} is not a start method. Use auto, fork or spawn.")
    return str(value)


def _path(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(value))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "num_processes": _count,
    "gpus": parse_numbers,
    "backend": lambda value: str(value).lower(),
    "start_method": _start_method,
    "timeout": parse_duration,
    "collective_timeout": parse_duration,
    "check": _switch,
    "check_finite": _switch,
    "count_branches": _switch,
    "log_dir": _path,
    "cpu_affinity": _switch,
    "attach": _path,
    "host": str,
}
# The variables that are spelled as the flags are.
_ALIASES = {"NBDIST_N": "num_processes", "NBDIST_NO_CHECK": "check", "NBDIST_NO_COUNT_BRANCHES": "count_branches"}


def resolve(*layers: Mapping[str, Any]) -> Options:
    """The environment, then each layer over the one before. None means not given."""
    values: dict[str, Any] = {}
    for variable, name in {**_ALIASES, **{f"NBDIST_{name.upper()}": name for name in _PARSERS}}.items():
        if text := os.environ.get(variable):
            value = _parse(name, text, variable)
            values[name] = not value if variable.startswith("NBDIST_NO_") else value
    return override(Options(**values), *layers)


def override(options: Options, *layers: Mapping[str, Any]) -> Options:
    for layer in layers:
        if unknown := layer.keys() - _PARSERS.keys():
            raise UsageError(f"There is no option {min(unknown)!r}. The options are {', '.join(_PARSERS)}.")
        given = {name: _parse(name, value, name) for name, value in layer.items() if value is not None}
        options = dataclasses.replace(options, **given)
    return options


def _parse(name: str, value: Any, label: str) -> Any:
    try:
        return _PARSERS[name](value)
    except (UsageError, TypeError) as error:
        raise UsageError(f"Bad {label.replace('_', ' ') if label.islower() else label}: {error}") from None
