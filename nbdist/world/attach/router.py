"""A node's router: its sockets and threads. It runs in the node's first agent, which runs none of the user's code."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable

from nbdist.records.routing import Address, Letter, LinkLost, Wired, Wiring
from nbdist.records.words import duration, name_ranks
from nbdist.wire import descriptors, routing
from nbdist.wire.outbox import Outbox
from nbdist.wire.signed import SignedChannel, Silent
from nbdist.world.attach import link

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = link.SILENCE_SECONDS + 2  # a node that is gone is first reported as that, by the kernel
_MOST_AT_THE_DOOR = 64
_SMALL_BUNDLE = 64


class NodeRouter:
    """Listens from its creation until every rank and node that it expects has come."""

    def __init__(self, host: str, family: socket.AddressFamily, key: bytes, report: Callable[[LinkLost], None]) -> None:
        self._key, self._report = key, report
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        descriptors.keep_private(self._listener.fileno())
        self.address: Address = self._listener.getsockname()[:2]
        self._nodes: dict[int, Outbox] = {}
        self._ranks: dict[int, Outbox] = {}
        self._early: dict[int, list[Letter]] = {}  # for ranks that have not connected yet
        self._lock = threading.Lock()
        self._taken = threading.Event()
        self._door = threading.Semaphore(_MOST_AT_THE_DOOR)
        # Each message brings its own copy of a set of members, and one that is known is found much sooner.
        self._known = functools.lru_cache(4096)(lambda members: members)

    def wire(self, wiring: Wiring) -> Wired:
        self._wiring, count = wiring, len(wiring.nodes)
        self._router = routing.Router(wiring.node, wiring.nodes, self._to_node, self._to_rank)
        self._awaited = len(routing.strides(count)) + len(wiring.nodes[wiring.node])
        threading.Thread(target=self._accept, name="nbdist-router-door", daemon=True).start()
        for node in ((wiring.node + stride) % count for stride in routing.strides(count)):
            try:
                connection = socket.create_connection(wiring.addresses[node], _CONNECT_SECONDS)
                channel = SignedChannel(connection, self._key, accepting=False, patience=_CONNECT_SECONDS)
                channel.send(("node", wiring.node))
            except (OSError, EOFError) as error:
                return Wired(
                    f"{name_ranks(wiring.nodes[node])} cannot be reached at {wiring.addresses[node][0]} ({error})"
                )
            self._nodes[node] = Outbox(channel)
        threading.Thread(target=self._keep_time, name="nbdist-router-clock", daemon=True).start()
        return Wired()

    def stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            descriptors.forget(self._listener.fileno())
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
            self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._door.acquire():
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="nbdist-router", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            channel = SignedChannel(connection, self._key, accepting=True, patience=_SILENCE_SECONDS)
            kind, number = channel.receive()
        except EOFError:  # a stranger
            return
        finally:
            self._door.release()
        with self._lock:
            if kind == "rank":
                channel.patience, self._ranks[number] = None, Outbox(channel)
                self._to_rank(number, self._early.pop(number, []))
            self._awaited -= 1
            if not self._awaited:
                self.stop_listening()
        try:
            while True:
                self._take(channel.receive())
        except EOFError as error:
            if kind == "node":
                why = (
                    f"no word for {duration(_SILENCE_SECONDS)}" if isinstance(error, Silent) else "the connection ended"
                )
                self._report(LinkLost(self._wiring.nodes[self._wiring.node], self._wiring.nodes[number], why))

    def _take(self, letters: list[Letter]) -> None:
        if letters:  # an empty message is a heartbeat
            with self._lock:
                known = [each._replace(members=self._known(each.members)) for each in letters]
                self._router.take(known, time.monotonic())
            if not self._taken.is_set():
                self._taken.set()

    def _keep_time(self) -> None:
        beaten = 0.0
        while True:
            if self._taken.wait(link.HEARTBEAT_SECONDS):
                self._taken.clear()
                time.sleep(routing.LINGER_SECONDS)
            with self._lock:
                self._router.flush_overdue(now := time.monotonic())
            if now - beaten >= link.HEARTBEAT_SECONDS:
                beaten = now
                for outbox in self._nodes.values():
                    outbox.send([])

    def _to_node(self, node: int, letters: list[Letter]) -> None:
        self._nodes[node].send(letters, small=len(letters) <= _SMALL_BUNDLE)

    def _to_rank(self, rank: int, letters: list[Letter]) -> None:
        if rank in self._ranks:
            self._ranks[rank].send([(each.sender, each.post) for each in letters], small=len(letters) <= _SMALL_BUNDLE)
        else:
            self._early.setdefault(rank, []).extend(letters)
