"""The backend adapter: takes c10d calls out of torch's dispatcher and through the gate.

Patching torch.distributed's functions would miss callers in C++, such as DDP's reducer.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank import callsite, frameworks, torch_private
from nbdist.rank.frameworks.site import Site
from nbdist.rank.gate import operations, values, work
from nbdist.rank.gate.groups import Group, Groups
from nbdist.rank.gate.ledger import Entry, Ledger
from nbdist.rank.gate.machine import Gate, Ticket
from nbdist.rank.gate.operations import Operation, tensors_in
from nbdist.rank.gate.signatures import Arguments, digest_of, sign
from nbdist.records.messages import Checks

# How long an asynchronous call waits for its peers before its caller goes on without them. Nearly all are
# agreed by then and get the backend's own Work. Where one was not, later ones from that line hardly wait.
HOLD_SECONDS = 0.02
_BRIEF_HOLD_SECONDS = 200e-6
_MOST_SIGNATURES = 4096


class Interceptor:
    def __init__(self, rank: int, gate: Gate, groups: Groups, ledger: Ledger) -> None:
        self._rank, self._gate, self._groups, self._ledger = rank, gate, groups, ledger
        self._library: torch.library.Library | None = None
        self._impatient: set[object] = set()
        self._pid = os.getpid()
        self._main_thread = threading.get_ident()
        self.checks = Checks()
        self.forbidden = False  # while the main thread runs a probe

    def install(self) -> list[str]:
        """Returns what cannot be checked on this torch."""
        if self._library:
            return []
        self._library = torch.library.Library("c10d", "IMPL")
        if lacking := torch_private.missing("collectives"):
            return [f"Collectives are not checked: torch {torch.__version__} has no {lacking[0]}."]
        found, unknown = operations.discover()
        self._receive = next(operation for operation in found if operation.name == "recv_")
        for operation in found:
            self._library.impl(operation.name, self._kernel(operation), "BackendSelect", with_keyset=True)
        work.start_finishing_abandoned_transfers()
        return [f"The tensors of {name} are not compared on torch {torch.__version__}." for name in unknown]

    def agree_on_new_group(self, name: str, ranks: tuple[int, ...], timeout: float | None) -> None:
        """Members meet in the store under `name`, which torch takes from a count of new_group calls."""
        if not self.checks.collectives or os.getpid() != self._pid:
            return
        self._refuse_if_forbidden("new_group")
        group = Group(name, ranks, self._rank, {})
        signature = sign(Arguments("new_group", device="", extra=f"{name}{ranks}"), group.member, len(ranks))
        site = callsite.locate(sys._getframe(1), "new_group", [])
        site.api = "new_group"
        entry = Entry(signature, group, site, limit=timeout)
        self._ledger.record(entry, 0)
        lane = digest_of("new_group", sorted(ranks))
        ticket = Ticket(lane, group.peers, signature.digest, None, note=entry, main=site.main)
        self._gate.post(ticket)
        self._wait(ticket, None)

    def _kernel(self, operation: Operation) -> Callable[..., Any]:
        below, meta = torch_private.keys_below_the_gate(), torch_private.meta_key()
        redispatch, unbox, at = operation.overload.redispatch, dist.ProcessGroup.unbox, operation.group

        def kernel(keyset: Any, *args: Any) -> Any:
            keys = keyset & below
            group = None if keys.has(meta) else self._groups.of(unbox(args[at]))
            if group is None:
                return redispatch(keys, *args)
            if self.forbidden:
                self._refuse_if_forbidden(operation.primitive)
            if group.twin is not None:
                args = (*args[:at], group.twin, *args[at + 1 :])
            if not self.checks.collectives:
                return redispatch(keys, *args)
            return self._check(operation, group, keys, args)

        torch_private.hide_from_dynamo(kernel)
        return kernel

    def _refuse_if_forbidden(self, name: str) -> None:
        if self.forbidden and threading.get_ident() == self._main_thread:
            raise RuntimeError(f"this would start a collective ({name}), which inspecting never does")

    def _check(self, operation: Operation, group: Group, keys: Any, args: tuple[Any, ...]) -> Any:
        own = [] if operation.own is None else tensors_in(args[operation.own])
        other = [] if operation.other is None else tensors_in(args[operation.other])
        first = own[0] if own else next(iter(tensors_in(args[0])), None)
        device = "cpu" if first is None or first.is_cpu else first.device.type
        kind = group.kinds.get(device)
        transfer = operation.tag is not None
        launch = functools.partial(operation.overload.redispatch, keys, *args)
        if kind is None or os.getpid() != self._pid or (transfer and not _can_transfer(operation, group, args)):
            return launch()  # torch's own error, or its own way

        key = operation.key(args, own, other)
        signature = group.signatures.get(key)
        if signature is None:
            if len(group.signatures) >= _MOST_SIGNATURES:
                group.signatures.clear()
            arguments = operation.arguments(args, own, other, kind == "gloo")
            signature = group.signatures[key] = sign(arguments, group.member, len(group.ranks))

        site = callsite.locate(sys._getframe(1).f_back, operation.primitive, own)
        limit = operation.own_timeout(args) or group.timeout
        entry = Entry(signature, group, site, tuple(map(id, own)), limit=limit)
        ticket = Ticket(group.lanes[device], group.peers, signature.digest, launch, signature.balance)
        ticket.note, ticket.main, ticket.flawed = entry, site.main, bool(signature.flaw)
        self._ledger.record(entry, 0 if transfer else ticket.lane)
        if transfer:
            self._address(ticket, operation, keys, args, tagged=kind == "gloo")
        elif site.identity and group.peers:
            ticket.identity = zlib.crc32("\0".join(site.identity).encode(errors="replace")) or 1
        if kind == "gloo" and device == "cpu" and group.peers:
            strides, ticket.layout = values.stride_check(operation.primitive, own + other)
            if strides:
                self._ledger.suspect("strided_tensor", site.lines[:1], entry, strides)
        if self.checks.finite and not self._ledger.suspects("non_finite"):
            self._check_finite(entry, own, other)

        self._gate.post(ticket)
        blocking = site.blocking or not operation.is_async(args)
        if transfer and device == "cpu":
            if blocking:
                self._wait(ticket, None)
            return self._defer(ticket, operation, args)
        if ticket.settled or self._hold(ticket, blocking, on_cpu=device == "cpu"):
            self._conclude(ticket)
            if ticket.error:
                raise ticket.error
            return ticket.result
        return self._defer(ticket, operation, args)

    def _address(self, ticket: Ticket, operation: Operation, keys: Any, args: tuple[Any, ...], tagged: bool) -> None:
        entry: Entry = ticket.note
        group, backend = entry.group, ticket.lane
        entry.tag = args[operation.tag or 0]
        tag = entry.tag if tagged else 0  # NCCL pairs transfers in order and ignores their tags
        if operation.peer is None:
            ticket.choices = {peer: _transfer_lane(backend, peer, self._rank, tag) for peer in group.peers}
            receive = functools.partial(self._receive.overload.redispatch, keys, args[0], args[1])
            ticket.launch = lambda: receive(group.ranks.index(ticket.peers[0]), tag)
            return
        entry.peer = peer = group.ranks[args[operation.peer]]
        ends = (self._rank, peer) if operation.primitive == "send" else (peer, self._rank)
        ticket.lane, ticket.peers = _transfer_lane(backend, *ends, tag), (peer,)

    def _check_finite(self, entry: Entry, own: list[torch.Tensor], other: list[torch.Tensor]) -> None:
        arguments = entry.signature.arguments
        brought = values.contribution(arguments.primitive, arguments.root == entry.group.member, own, other)
        if found := values.non_finite(brought):
            if entry.site.origin.endswith(".gradients"):
                entry.names = frameworks.non_finite_gradients()
            self._ledger.suspect("non_finite", None, entry, found)

    def _hold(self, ticket: Ticket, blocking: bool, on_cpu: bool) -> bool:
        """Wait for agreement, as long as plain torch would have blocked too. False: go on without it."""
        entry: Entry = ticket.note
        # A GPU lane's first call creates its communicator, and so blocks in plain torch.
        if blocking or not (on_cpu or ticket.lane in entry.group.connected):
            return self._wait(ticket, None)
        line = entry.site.lines[:1]
        brief = line in self._impatient or self._gate.is_queued_behind(ticket)
        if self._wait(ticket, min(HOLD_SECONDS, _BRIEF_HOLD_SECONDS) if brief else HOLD_SECONDS):
            return True
        if not entry.site.origin:
            self._impatient.add(line)
        # A GPU call belongs to its caller's stream, so no other thread can launch it later.
        return False if on_cpu or self._gate.let_through(ticket) else self._wait(ticket, None)

    def _defer(self, ticket: Ticket, operation: Operation, args: Sequence[Any]) -> Any:
        site: Site = ticket.note.site
        if ticket.error:
            self._conclude(ticket)
            raise ticket.error
        if launch := ticket.launch:
            ticket.launch = functools.partial(_in_modes, launch, torch.is_inference_mode_enabled())
        gated = work.GatedWork(ticket, self._wait, transfer=operation.tag is not None, for_cpp=not site.api)

        def on_settled(ticket: Ticket) -> None:
            self._conclude(ticket)
            gated.settled()

        self._gate.detach(ticket, on_settled)
        if site.origin == "ddp.gradients" and torch_private.in_backward():
            # The reducer then waits in C++, where nobody sees it. This callback runs just before that.
            torch_private.when_backward_ends(functools.partial(self._wait, ticket, None))
        return gated.boxed() if operation.returns == 1 else (args[0], gated.boxed())

    def _wait(self, ticket: Ticket, patience: float | None) -> bool:
        started = time.perf_counter()
        try:
            return self._gate.wait(ticket, patience)
        finally:
            waited = time.perf_counter() - started
            ticket.note.waited += waited
            if waited > 1e-3 and ticket.main and ticket.last is not None and not ticket.note.is_transfer:
                self._ledger.lost_to[ticket.last] = self._ledger.lost_to.get(ticket.last, 0.0) + waited

    def _conclude(self, ticket: Ticket) -> None:
        entry: Entry = ticket.note
        if ticket.released or ticket.error:
            entry.group.spoiled |= ticket.launched
            return
        if not entry.signature.arguments.device.startswith("cpu"):
            entry.group.connected.add(ticket.lane)
        if ticket.unlike_identity:
            self._ledger.suspect("identity_mismatch", (entry.group.key, entry.serial), entry)
        if ticket.unlike_layout and ticket.layout:
            detail = "its dimensions in another order in memory than a peer's"
            self._ledger.suspect("strided_tensor", entry.site.lines[:1], entry, detail)


def _can_transfer(operation: Operation, group: Group, args: Sequence[Any]) -> bool:
    """False where the backend rejects the call at once, or it involves no other rank."""
    tensor = args[0][0]
    if tensor.is_sparse or (tensor.is_cpu and not tensor.is_contiguous()):
        return False
    if operation.peer is None:
        return bool(tensor.is_cpu and group.peers)
    return bool(args[operation.peer] != group.member and 0 <= args[operation.peer] < len(group.ranks))


_transfer_lane = functools.lru_cache(maxsize=4096)(digest_of)


def _in_modes(launch: Callable[[], Any], inference: bool) -> Any:
    """Launch on any thread as the dispatcher would have on the caller's, below autograd."""
    with torch.inference_mode(inference), torch.no_grad():
        return launch()
