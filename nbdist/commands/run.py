"""`nbdist run`: a torchrun-style script, with every collective checked."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
import threading
from importlib.machinery import PathFinder
from typing import Any

import nbdist
from nbdist.commands import reports
from nbdist.errors import DistributedError, UsageError
from nbdist.records.requests import RunScript
from nbdist.world import options

_SECONDS_BEFORE_KILL = 3.0
_EXAMPLE = """example:
  nbdist run -n 2 --report failure.html train.py --epochs 1

Exit status: 0 on success, 1 on failure, 2 on bad usage, 130 after Ctrl-C and 143 after SIGTERM."""


def add_to(commands: Any) -> argparse.ArgumentParser:
    run: argparse.ArgumentParser = commands.add_parser(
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
    return run


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    settings = options.resolve({name: value for name, value in vars(arguments).items() if name in options.TABLE})
    _check_target(command, arguments.module)
    if arguments.report is not None:
        reports.check(arguments.report)
    return _run(settings, command, arguments.module, arguments.report)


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
                    status = 0 if reports.save(report, report_path, "run") else 1
    except DistributedError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, usual)
    return status if stopped_by == signal.SIGINT else 128 + stopped_by
