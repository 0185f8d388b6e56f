"""How long each kind of call stays at the gate: never longer than plain torch would have blocked it.

A call on the CPU that its caller need not wait for is launched later, by whichever thread sees it agreed, so
gloo never holds an unanswered call. A call on a GPU belongs to its caller's stream, so it is let through
and compared when its peers arrive.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbdist.rank import torch_private
from nbdist.rank.gate import work
from nbdist.rank.gate.agreement import Gate, Ticket
from nbdist.rank.recorder import syntax
from nbdist.rank.recorder.ledger import Ledger, NotedCall

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack

# How long an asynchronous call waits for its peers before its caller goes on without them. Nearly all are
# agreed by then and get the backend's own Work. Where one was not, later ones from that line hardly wait.
HOLD_SECONDS = 0.02
_BRIEF_HOLD_SECONDS = 200e-6


class HoldPolicy:
    def __init__(self, gate: Gate, ledger: Ledger) -> None:
        self._gate, self._ledger = gate, ledger
        self._impatient: set[object] = set()  # lines
        self._partial: set[object] = set()  # lines whose rooted call had to go ahead without some members

    def enter(self, ticket: Ticket, blocking: bool, coalescing: bool = False) -> work.GatedWork | None:
        """None when the call has been launched and `ticket.result` is the backend's own."""
        entry: NotedCall = ticket.note
        self._gate.post(ticket)
        if not ticket.settled and self._should_time_out_by_itself(ticket):
            self._run_unanswered(ticket)
            return None
        if entry.is_transfer and not entry.streamed:
            if blocking:
                self.wait(ticket, None)
            return self._stand_in(ticket)
        if not (ticket.settled or self._hold(ticket, blocking, coalescing)):
            return self._stand_in(ticket)
        if ticket.settled:
            self._conclude(ticket)
        else:
            self._gate.detach(ticket, self._conclude)
        if ticket.error:
            raise ticket.error
        return None

    def enter_batch(self, tickets: Sequence[Ticket]) -> None:
        """All are posted before any waits, since a batch's order means nothing. The caller launches them."""
        for ticket in tickets:
            self._gate.post(ticket)
        for ticket in tickets:
            if ticket.settled or self._hold(ticket, blocking=False, coalescing=False):
                self._conclude(ticket)
            else:
                self._gate.detach(ticket, self._conclude)

    def wait(self, ticket: Ticket, patience: float | None) -> bool:
        started = time.perf_counter()
        try:
            return self._gate.wait(ticket, patience)
        finally:
            waited = time.perf_counter() - started
            ticket.note.waited += waited
            if waited > 1e-3 and ticket.main and ticket.last is not None and not ticket.note.is_transfer:
                self._ledger.lost_to[ticket.last] = self._ledger.lost_to.get(ticket.last, 0.0) + waited

    def _should_time_out_by_itself(self, ticket: Ticket) -> bool:
        """Code that catches monitored_barrier's error must get it, and only the backend can raise it."""
        entry: NotedCall = ticket.note
        return (
            entry.signature.arguments.primitive == "monitored_barrier"
            and any(syntax.is_in_try(filename, line) for filename, line in entry.site.lines)
            and not (ticket.refused or self._gate.is_queued_behind(ticket))
        )

    def _run_unanswered(self, ticket: Ticket) -> None:
        """The call blocks, so it runs outside the gate's lock. It is still compared when its peers arrive."""
        launch, ticket.launch, ticket.launched = ticket.launch, None, True
        self._gate.detach(ticket, self._conclude)
        ticket.result = launch() if launch else None

    def _hold(self, ticket: Ticket, blocking: bool, coalescing: bool) -> bool:
        """False: the caller goes on with a stand-in for the call's Work."""
        entry: NotedCall = ticket.note
        line = entry.site.lines[:1]
        if entry.signature.arguments.root is not None and not entry.streamed:
            ticket.has_finished, ticket.go_ahead = _has_finished, line in self._partial
        if coalescing:  # nothing starts until the block ends, so nothing in it may wait
            return not self._gate.let_through(ticket) and self.wait(ticket, None)
        # NCCL's first call on a group or pair creates its communicator, and so blocks in plain torch.
        if blocking or (entry.backend == "nccl" and ticket.lane not in entry.group.connected):
            return self.wait(ticket, None)
        brief = line in self._impatient or self._gate.is_queued_behind(ticket)
        if self.wait(ticket, min(HOLD_SECONDS, _BRIEF_HOLD_SECONDS) if brief else HOLD_SECONDS):
            return True
        if not entry.site.origin:
            self._impatient.add(line)
        return entry.streamed and not self._gate.let_through(ticket) and self.wait(ticket, None)

    def _stand_in(self, ticket: Ticket) -> work.GatedWork:
        entry: NotedCall = ticket.note
        if ticket.error:
            self._gate.detach(ticket, self._conclude)
            raise ticket.error
        if launch := ticket.launch:
            if entry.signature.arguments.primitive.startswith("reduce_scatter"):
                launch = _with_inputs_copied(launch)
            ticket.launch = functools.partial(_in_modes, launch, torch.is_inference_mode_enabled())
        on_host = entry.is_transfer and not entry.streamed
        gated = work.GatedWork(ticket, self.wait, transfer=on_host, for_cpp=not entry.site.api)

        def on_settled(ticket: Ticket) -> None:
            self._conclude(ticket)
            gated.settled()

        self._gate.detach(ticket, on_settled)
        if entry.site.origin in ("ddp.gradients", "ddp.hook") and torch_private.in_backward():
            # The reducer then waits in C++, where nobody sees it. This callback runs just before that.
            torch_private.when_backward_ends(functools.partial(self.wait, ticket, None))
        return gated

    def _conclude(self, ticket: Ticket) -> None:
        entry = ticket.note
        if ticket.released or ticket.error:
            entry.group.spoiled |= ticket.launched
            return
        if ticket.go_ahead:
            self._partial.add(entry.site.lines[:1])
        if entry.streamed:
            entry.group.connected.add(ticket.lane)
        if ticket.unlike_identity:
            self._ledger.suspect("identity_mismatch", (entry.group.key, entry.serial), entry)
        if ticket.unlike_layout and ticket.layout:
            detail = "its dimensions lie in another order in memory than a peer's"
            self._ledger.suspect("strided_tensor", entry.site.lines[:1], entry, detail)


def _has_finished(ticket: Ticket) -> bool:
    return bool(ticket.error or work.backend_work(ticket.result).is_completed())


def _with_inputs_copied(launch: Any) -> Callable[[], Any]:
    """gloo copies these in the call, and code that was tested on it reuses them at once."""

    def copy(value: Any) -> Any:
        return [copy(each) for each in value] if isinstance(value, list) else value.detach().clone()

    keys, outputs, inputs, *rest = launch.args
    return functools.partial(launch.func, keys, outputs, copy(inputs), *rest)


def _in_modes(launch: Callable[[], Any], inference: bool) -> Any:
    """Launch on any thread as the dispatcher would have on the caller's, below autograd."""
    with torch.inference_mode(inference), torch.no_grad():
        return launch()
