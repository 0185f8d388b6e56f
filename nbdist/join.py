"""`torchrun ... -m nbdist.join FILE`: become a rank of the notebook that wrote FILE."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from nbdist.errors import DistributedError, UsageError
from nbdist.wire import invitation


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m nbdist.join",
        description="Become a rank of the notebook that ran `%dist_init -n N --attach FILE`. "
        "Under srun or mpirun, run `python -m nbdist.join FILE` with MASTER_ADDR and MASTER_PORT set.",
    )
    parser.add_argument("file", metavar="FILE", help="the connection file that the notebook wrote")
    path = parser.parse_args(argv).file
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        invited = invitation.read(path)
        if os.stat(path).st_mode & 0o077:
            _tell(f"Other users can open {path}, and its key lets them run code as you. Use `chmod 600`.")
        from nbdist.world.attach.agent import Agent

        Agent(path, invited).serve()
    except (UsageError, DistributedError, OSError) as error:
        _tell(str(error))
        return 1
    except KeyboardInterrupt as stop:
        return 128 + signal.Signals[str(stop) or "SIGINT"]
    return 0


def _stop(number: int, frame: object) -> None:
    raise KeyboardInterrupt(signal.Signals(number).name)


def _tell(text: str) -> None:
    sys.stderr.write(f"nbdist.join: {text}\n")  # in one write, since the ranks of a node share the stream


if __name__ == "__main__":
    sys.exit(main())
