"""Sending small messages from a thread that must not wait."""

from __future__ import annotations

import contextlib
import queue
import select
import threading
from typing import Any

from nbdist.wire.channel import Channel

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack


class Outbox:
    """Sends at once while the socket has room, and otherwise leaves it to a thread. Keeps the order.

    A channel that has failed is for its reader to notice.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._room = select.poll()
        self._room.register(channel, select.POLLOUT)
        self._lock = threading.Lock()
        self._backlog: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unsent = 0
        threading.Thread(target=self._drain, name="nbdist-outbox", daemon=True).start()

    def send(self, message: Any, small: bool = True) -> None:
        with self._lock, contextlib.suppress(OSError):
            if small and not self._unsent and self._room.poll(0):
                self._channel.send(message)
            else:
                self._unsent += 1
                self._backlog.put(message)

    def _drain(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._channel.send(self._backlog.get())
                with self._lock:
                    self._unsent -= 1
