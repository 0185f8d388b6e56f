"""Whether a recorded rank still runs, so that its file is a moment of its work and not its last word."""

from __future__ import annotations

import socket
import time

import psutil

from nbdist.explaining.recordings.files import RankFile

_OVERDUE_SECONDS = 90.0  # beyond its next write, after which a file on another host is taken for a dead rank's
_LATE_SECONDS = 2.0  # the same, for a keeper on this host


def is_alive(file: RankFile) -> bool:
    process, facts = file.state.process, file.facts
    if facts.exited or _overdue(file) > _OVERDUE_SECONDS:
        return False
    if process.host != socket.gethostname():
        return True
    try:  # its keeper may have been killed with it
        return bool(psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def may_get_a_last_write(file: RankFile) -> bool:
    """The rank has just gone, and its keeper has yet to say how."""
    return not (file.alive or file.facts.exited) and _overdue(file) < _LATE_SECONDS


def _overdue(file: RankFile) -> float:
    return time.time() - file.facts.written - file.facts.pause
