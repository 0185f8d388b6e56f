"""The `nbdist` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import nbdist
from nbdist.errors import DistributedError, UsageError
from nbdist.records.requests import RunScript
from nbdist.world import options

_SECONDS_BEFORE_KILL = 3.0
_EXAMPLE = """example:
  nbdist run -n 2 --report failure.html train.py --epochs 1

Exit status: 0 on success, 1 on failure, 2 on bad usage, 130 after Ctrl-C and 143 after SIGTERM."""


def main(argv: Sequence[str] | None = None) -> int:
    flags = vars(_parser().parse_args(argv))
    command, is_module, report = flags.pop("command"), flags.pop("module"), flags.pop("report")
    command = command[1:] if command[:1] == ["--"] else command
    try:
        settings = options.resolve(flags)
        _check_target(command, is_module)
        if report is not None:
            _check_report(Path(report).expanduser())
        return _run(settings, command, is_module, report)
    except UsageError as error:
        print(f"nbdist run: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbdist", description="A debugger for distributed PyTorch.")
    parser.add_argument("--version", action="version", version=f"nbdist {nbdist.__version__}")
    run = parser.add_subparsers(required=True, metavar="run").add_parser(
        "run",
        help="run a torchrun-style script with every collective checked",
        usage="nbdist run [OPTION...] (SCRIPT | -m MODULE) [ARG...]",
        description="Run a torchrun-style script on this machine, with every collective checked.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = run.add_argument
    add("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    add("--report", metavar="FILE", help="save the report as .json or .html")
    torchrun_spellings = {"num_processes": ("--nproc-per-node", "--nproc_per_node")}
    for option in options.TABLE.values():
        if not option.attaches:
            option.add_to(run, *torchrun_spellings.get(option.name, ()))
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _check_target(command: list[str], is_module: bool) -> None:
    if not command:
        raise UsageError(f"Name the {'module' if is_module else 'script'} to run, as in `nbdist run -n 2 train.py`.")
    if is_module:
        # Only the top of the name: finding the rest would run the package here.
        top = command[0].partition(".")[0]
        if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))):
            raise UsageError(f"There is no module named {command[0]!r}.")
        return
    try:
        with open(command[0], "rb"):
            pass
    except OSError as error:
        raise UsageError(f"Cannot read {command[0]}: {error.strerror}.") from None


def _check_report(path: Path) -> None:
    """Before the run, which may be long."""
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise UsageError(f"Cannot save a report as {path}: the name must end in .json or .html.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: give a file's name in a folder that exists and is writable.")


def _run(settings: options.Options, command: list[str], is_module: bool, report_path: str | None) -> int:
    # Imported late, so that --help and bad usage need not wait for torch.
    from nbdist.world.console.terminal import Console
    from nbdist.world.coordinator import Coordinator
    from nbdist.world.single_use import for_script

    world: Coordinator | None = None
    stopped_by = signal.SIGINT

    def terminate(number: Any, frame: object) -> None:
        nonlocal stopped_by
        stopped_by = number
        if world is None:
            raise KeyboardInterrupt
        world.interrupt()
        # Nobody is there to interrupt a second time.
        insist = threading.Timer(_SECONDS_BEFORE_KILL, world.interrupt)
        insist.daemon = True
        insist.start()

    usual = signal.signal(signal.SIGTERM, terminate)
    status = 0
    try:
        world = for_script(settings, Console())
        with world:
            try:
                if stopped_by == signal.SIGINT:
                    world.execute(RunScript(command, is_module))
            finally:
                if report_path is not None and (report := nbdist.last_report()):
                    status = _save(report, report_path)
    except DistributedError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, usual)
    return status if stopped_by == signal.SIGINT else 128 + stopped_by


def _save(report: nbdist.Report, path: str) -> int:
    try:
        report.save(path)
    except UsageError as error:  # must not hide the report itself
        print(f"nbdist run: {error}", file=sys.stderr)
        return 1
    return 0
