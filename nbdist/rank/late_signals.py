"""Makes Python run its signal handlers in a rank that was forked from a thread.

From 3.13 a signal alerts the interpreter of the thread that was the main one before the fork, so a handler
waits until the rank sleeps or prints, and a loop that only computes can never be interrupted.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading

_AFFECTED = sys.version_info >= (3, 13)


def run_handlers_soon() -> None:
    """From another thread. The main thread looks for pending calls whenever it takes the GIL back."""
    if _AFFECTED:
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyErr_CheckSignals, None)


def watch() -> None:
    """Does so for every signal from now on, unless the user's code takes the wakeup descriptor."""
    if not _AFFECTED:
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def forward() -> None:
        while os.read(reading, 64):
            run_handlers_soon()

    threading.Thread(target=forward, name="nbdist-signals", daemon=True).start()
