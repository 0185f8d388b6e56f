"""The gate's state machine, free of torch.

Calls pair up in order within a *lane*: a group's collectives, or one sender, receiver and tag. A rank posts
a ticket to its peers before it reads theirs, so the last to arrive never waits. Every member sees the same
posts, and so reaches the same verdict without a second round.

Stopping is the delicate part: if one member walks away from a call that another has launched, that one is
stuck in the backend. So a closed gate posts nothing more and says so, and a waiter is released only when a
peer has said so *without* having posted the call.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nbdist.records.messages import Post

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack

_CLOSED = 0  # the lane of the post that says so
_SPIN_SECONDS = 100e-6
_LEAST_SLEEP = 1e-3
_MODULUS = 2**64


class Released(BaseException):
    """Unwinds a rank whose call will never be answered. No `except Exception` should swallow it."""


class Transport(Protocol):
    backlogged: bool
    longest_sleep: float

    def listen(self) -> None: ...  # from now on, a post ends a sleep
    def sleep(self, seconds: float) -> None: ...
    def send(self, peers: Sequence[int], post: Post) -> None: ...
    def receive(self) -> list[tuple[int, Post]]: ...
    def wake(self) -> None: ...


@dataclass(eq=False, slots=True)
class Ticket:
    lane: int
    peers: tuple[int, ...]
    digest: int  # must be equal on all members
    launch: Callable[[], Any] | None
    balance: int = 0  # must sum to zero over all members
    identity: int = 0  # worth a warning if it differs; 0 is unknown
    layout: int = 0  # worth a warning if it differs
    flawed: bool = False  # wrong whatever the peers pass
    choices: dict[int, int] | None = None  # the lane for each peer, until a receive from any has one
    note: Any = None
    main: bool = True  # made for the cell itself, not by a background thread
    thread: int = 0
    since: float = 0.0  # when it was posted, or when a thread began to wait on it
    detached: bool = False  # its caller has gone on, so any thread may launch it
    launched: bool = False
    # For a call that may finish without all of its members, as a leaf of a gather does.
    has_finished: Callable[[Ticket], bool] | None = None
    go_ahead: bool = False
    refused: bool = False
    settled: bool = False
    released: bool = False
    unlike_identity: bool = False
    unlike_layout: bool = False
    last: int | None = None  # the peer that was heard last
    result: Any = None
    error: Exception | None = None
    on_settled: Callable[[Ticket], None] | None = None


@dataclass(frozen=True)
class OpenTicket:
    ticket: Ticket
    missing: tuple[int, ...]
    first: bool
    blocked_thread: int | None


class Gate:
    def __init__(self, rank: int, world_size: int, transport: Transport, on_refusal: Callable[[], None]) -> None:
        self._everyone = tuple(peer for peer in range(world_size) if peer != rank)
        self._transport, self._on_refusal = transport, on_refusal
        self._lock = threading.RLock()
        self._generation = 0
        self._lanes: dict[int, deque[Ticket]] = {}
        self._heard: dict[tuple[int, int], deque[Post]] = {}
        self._unbound: list[Ticket] = []
        self._blocked: dict[int, Ticket] = {}
        self._gone: set[int] = set()
        self._last_heard: int | None = None
        self._pump_wanted = threading.Event()
        self._pump: threading.Thread | None = None
        self.closed = False
        self.released_main = False
        self.progress = 0

    def post(self, ticket: Ticket) -> None:
        """Raises Released when the gate is closed."""
        ticket.thread, ticket.since = threading.get_ident(), time.perf_counter()
        with self._lock:
            if self.closed:
                raise self._turn_away(ticket)
            if self._unbound:
                self._advance()  # an earlier receive from any rank has the first pick
            if ticket.choices is None:
                self._enter(ticket)
            else:
                self._unbound.append(ticket)
            self._advance(ticket)

    def wait(self, ticket: Ticket, patience: float | None = None) -> bool:
        """True once the call is launched and agreed; False if `patience` seconds pass first."""
        if ticket.released and not self.closed:
            raise RuntimeError("This call was still open when an earlier cell failed, and was dropped. Make it again.")
        try:
            if not ticket.settled:
                self._wait(ticket, patience)
        except BaseException:
            self.detach(ticket)  # by a signal handler of the user's; peers still count on the call
            raise
        if ticket.released:
            raise self._turn_away(ticket)
        return ticket.settled or (ticket.go_ahead and patience is None)

    def detach(self, ticket: Ticket, on_settled: Callable[[Ticket], None] | None = None) -> None:
        """Let the caller go on: the call is launched from here when its peers arrive."""
        with self._lock:
            ticket.detached = True
            if not ticket.settled:
                ticket.on_settled = on_settled or ticket.on_settled
                self._advance(ticket)  # it may have been agreed, and left for its own thread
                self._start_pump()
            elif on_settled:
                on_settled(ticket)

    def let_through(self, ticket: Ticket) -> bool:
        """Launch a call unanswered, to be compared when its peers arrive. Never out of order."""
        with self._lock:
            self._advance(ticket)
            for earlier in self._lanes.get(ticket.lane, ()):
                if earlier.refused or self.closed or (earlier is not ticket and not earlier.launched):
                    return False
                if earlier is ticket:
                    self._launch(ticket)
                    break
            return ticket.launched

    @property
    def backlogged(self) -> bool:
        return self._transport.backlogged

    @property
    def holds_main(self) -> bool:
        """The cell waits here, on the main thread or on autograd's."""
        return any(ticket.main for ticket in self._blocked.copy().values())

    def is_queued_behind(self, ticket: Ticket) -> bool:
        with self._lock:
            queue = self._lanes.get(ticket.lane)
            return bool(queue and queue[0] is not ticket)

    def go_ahead(self, lanes: Collection[int]) -> None:
        """Let the backend decide whether these calls need their missing members."""
        with self._lock:
            self.progress += 1
            for ticket in self._blocked.copy().values():
                ticket.go_ahead |= ticket.lane in lanes and ticket.has_finished is not None
            self._transport.wake()

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self.closed = True
                self._send(self._everyone, (self._generation, _CLOSED, 0, 0, 0, 0))
            self._advance()

    def give_up_on(self, ranks: Iterable[int]) -> None:
        with self._lock:
            self._gone.update(ranks)
            self._advance()

    def drain(self, patience: float) -> None:
        """After `close`: wait until each open call is launched or released."""
        started = time.perf_counter()
        while (self._lanes or self._unbound) and (waited := time.perf_counter() - started) < patience:
            self.give_up_on(())
            time.sleep(_pause(waited))

    def reopen(self, generation: int) -> None:
        """Start afresh. Posts of earlier generations are dropped when they are read."""
        with self._lock:
            self.closed = True
            self.give_up_on(self._everyone)
            self._heard.clear()
            self._gone.clear()
            self._generation, self.closed, self.released_main = generation, False, False

    def open_tickets(self) -> list[OpenTicket] | None:
        """The first of each lane, and those that threads wait on. None while a launch is under way."""
        if not self._lock.acquire(timeout=0.05):
            return None
        try:
            self._advance()
            threads = {ticket: thread for thread, ticket in self._blocked.copy().items()}
            found = [OpenTicket(t, tuple(t.choices or ()), True, threads.get(t)) for t in self._unbound]
            for lane, queue in self._lanes.items():
                for index, ticket in enumerate(queue):
                    if index == 0 or ticket in threads:
                        missing = self._missing(lane, index, ticket)
                        found.append(OpenTicket(ticket, missing, index == 0, threads.get(ticket)))
            return found
        finally:
            self._lock.release()

    def _wait(self, ticket: Ticket, patience: float | None) -> None:
        started, thread = time.perf_counter(), threading.get_ident()
        if patience is None:  # a wait that ends by itself is no part of a deadlock
            self._blocked[thread], ticket.since = ticket, started
        try:
            while True:
                waited = time.perf_counter() - started
                if waited >= _SPIN_SECONDS:  # rings that no sleep takes would pile up, and cut later sleeps short
                    self._transport.listen()
                with self._lock:
                    self._advance(ticket)
                if ticket.settled or (patience is not None and waited >= patience):
                    return
                if ticket.go_ahead and self._went_ahead(ticket):
                    return
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    left = math.inf if patience is None else patience - waited
                    self._transport.sleep(min(max(waited / 50, _LEAST_SLEEP), self._transport.longest_sleep, left))
        finally:
            self._blocked.pop(thread, None)

    def _went_ahead(self, ticket: Ticket) -> bool:
        launched = ticket.launched or self.let_through(ticket)
        return bool(launched and ticket.has_finished and ticket.has_finished(ticket))

    def _turn_away(self, ticket: Ticket) -> Released:
        self.released_main |= ticket.main
        return Released("nbdist released this rank from a call that its peers will not answer")

    def _enter(self, ticket: Ticket) -> None:
        queue = self._lanes.get(ticket.lane)
        if queue is None:
            queue = self._lanes[ticket.lane] = deque()
        queue.append(ticket)
        post = (self._generation, ticket.lane, ticket.digest, ticket.balance, ticket.identity, ticket.layout)
        self._send(ticket.peers, post)

    def _send(self, peers: Sequence[int], post: Post) -> None:
        self.progress += 1
        self._transport.send(peers, post)
        if self._transport.backlogged:
            self._start_pump()

    def _advance(self, mine: Ticket | None = None) -> None:
        lanes = {mine.lane} if mine else set()
        for peer, post in self._transport.receive():
            if post[0] != self._generation:
                continue
            self.progress += 1
            if post[1] == _CLOSED:
                self._gone.add(peer)
                continue
            heard = self._heard.get((post[1], peer))
            if heard is None:
                heard = self._heard[post[1], peer] = deque()
            heard.append(post)
            lanes.add(post[1])
            self._last_heard = peer
        if self._unbound:
            lanes.update(self._bind())
        for lane in lanes:
            self._settle(lane, mine)
        if self.closed:
            self._release_hopeless()

    def _bind(self) -> Iterable[int]:
        """Turn each receive from any rank into one from a peer whose send nobody has taken."""
        for ticket in [] if self.closed else list(self._unbound):
            for peer, lane in (ticket.choices or {}).items():
                if len(self._heard.get((lane, peer), ())) > len(self._lanes.get(lane, ())):
                    ticket.lane, ticket.peers, ticket.choices = lane, (peer,), None
                    self._unbound.remove(ticket)
                    self._enter(ticket)
                    yield lane
                    break

    def _settle(self, lane: int, mine: Ticket | None) -> None:
        queue = self._lanes.get(lane)
        while queue:
            ticket = queue[0]
            if not self._is_agreed(ticket):
                return
            # An attached ticket is launched by its own thread, whose stream and modes it needs.
            if not (ticket is mine or ticket.detached or ticket.launched):
                return
            for peer in ticket.peers:
                heard = self._heard[lane, peer]
                post = heard.popleft()
                if not heard:
                    del self._heard[lane, peer]
                if post[4] != ticket.identity and post[4] and ticket.identity:
                    ticket.unlike_identity = True
                if post[5] != ticket.layout:
                    ticket.unlike_layout = True
            queue.popleft()
            if not queue:
                del self._lanes[lane]
            ticket.last = self._last_heard
            self._launch(ticket)
            self._finish(ticket)

    def _is_agreed(self, ticket: Ticket) -> bool:
        if ticket.refused:
            return False
        complete, differs, balance = True, ticket.flawed, ticket.balance
        for peer in ticket.peers:
            heard = self._heard.get((ticket.lane, peer))
            if heard:
                differs = differs or heard[0][2] != ticket.digest
                balance += heard[0][3]
            else:
                complete = False
        if differs or (complete and balance % _MODULUS):
            ticket.refused = True
            self._on_refusal()
            return False
        return complete

    def _launch(self, ticket: Ticket) -> None:
        launch, ticket.launch = ticket.launch, None
        if launch:
            try:
                ticket.result = launch()
            except Exception as error:
                ticket.error = error
        ticket.launched = True

    def _finish(self, ticket: Ticket) -> None:
        self.progress += 1
        ticket.settled, ticket.launch = True, None
        if ticket.released or ticket.detached:  # its waiter, if any, is another thread
            self._transport.wake()
        notify, ticket.on_settled = ticket.on_settled, None
        if notify:
            notify(ticket)

    def _missing(self, lane: int, index: int, ticket: Ticket) -> tuple[int, ...]:
        return tuple(peer for peer in ticket.peers if len(self._heard.get((lane, peer), ())) <= index)

    def _release_hopeless(self) -> None:
        hopeless, self._unbound = self._unbound, []
        for lane, queue in list(self._lanes.items()):
            for index, ticket in enumerate(queue):
                if ticket.refused or not self._gone.isdisjoint(self._missing(lane, index, ticket)):
                    hopeless += [queue.pop() for _ in range(len(queue) - index)]
                    break
            if not queue:
                del self._lanes[lane]
        for ticket in hopeless:
            ticket.released = True
            self.released_main |= ticket.main and ticket in self._blocked.copy().values()
            self._finish(ticket)

    def _start_pump(self) -> None:
        if self._pump is None:
            self._pump = threading.Thread(target=self._run_pump, name="nbdist-gate", daemon=True)
            self._pump.start()
        self._pump_wanted.set()

    def _run_pump(self) -> None:
        """Moves detached tickets on while the rank's own threads are elsewhere."""
        while self._pump_wanted.wait():
            seen, since = -1, 0.0
            while True:
                with self._lock:
                    self._advance()
                    detached = any(ticket.detached for queue in self._lanes.values() for ticket in queue)
                    if not (detached or self._unbound or self._transport.backlogged):
                        self._pump_wanted.clear()
                        break
                if self.progress != seen:
                    seen, since = self.progress, time.perf_counter()
                time.sleep(max(_pause(time.perf_counter() - since), 200e-6))


def _pause(waited: float) -> float:
    """With nothing to wake it, a sleeper adds a fiftieth to its wait, and a long one costs next to no CPU."""
    return min(waited / 50, 0.025)
