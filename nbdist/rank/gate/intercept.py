"""Takes c10d calls out of torch's dispatcher and through the gate.

Patching torch.distributed's functions would miss callers in C++, such as DDP's reducer.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank import torch_private
from nbdist.rank.gate import work
from nbdist.rank.gate.agreement import Gate
from nbdist.rank.gate.groups import Group, Groups
from nbdist.rank.gate.hold_policy import HoldPolicy
from nbdist.rank.gate.tickets import TicketMaker
from nbdist.rank.recorder import operations
from nbdist.rank.recorder.ledger import Ledger
from nbdist.rank.recorder.operations import Operation
from nbdist.records.messages import Checks

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack


class Interceptor:
    def __init__(self, rank: int, gate: Gate, groups: Groups, ledger: Ledger) -> None:
        self._groups, self._tickets, self._policy = groups, TicketMaker(rank, ledger), HoldPolicy(gate, ledger)
        self._library: torch.library.Library | None = None
        self._operations: dict[str, Operation] = {}
        self._in_batch: set[int] = set()  # threads whose transfers were checked as a whole
        self._main_thread = threading.get_ident()
        self._forked = False
        self.checks = Checks()
        # Sees each checked call before it is launched, and may return a function for its result to go through.
        self.onlooker: Callable[..., Callable[[Any], Any] | None] | None = None
        self.forbidden = False  # while the main thread runs a probe
        os.register_at_fork(after_in_child=functools.partial(setattr, self, "_forked", True))

    def install(self) -> list[str]:
        """Returns what cannot be checked on this torch."""
        if self._library:
            return []
        self._library = torch.library.Library("c10d", "IMPL")
        if lacking := torch_private.missing("collectives"):
            return [f"Collectives are not checked: torch {torch.__version__} has no {lacking[0]}."]
        found, unknown = operations.discover()
        self._operations = {operation.name: operation for operation in found}
        for operation in found:
            self._library.impl(operation.name, self._kernel(operation), "BackendSelect", with_keyset=True)
        work.start_finishing_abandoned_transfers()
        return [f"The tensors of {name} are not compared on torch {torch.__version__}." for name in unknown]

    def agree_on_new_group(self, name: str, ranks: tuple[int, ...], timeout: float | None) -> None:
        if self.checks.collectives and not self._forked:
            self._refuse_if_forbidden("new_group")
            self._policy.enter(self._tickets.ticket_for_new_group(name, ranks, timeout), blocking=True)

    def run_batch(self, launch: Callable[[list[Any]], list[Any]], transfers: list[Any]) -> list[Any]:
        """NCCL starts a batch as one, and an exception inside would leave it half open: check it first."""
        group = self._groups.of(transfers[0].group) if self._operations and transfers else None
        if group is None or group.kinds.get(transfers[0].tensor.device.type) != "nccl":
            return launch(transfers)
        self._refuse_if_forbidden("batch_isend_irecv")
        tickets = []
        for each in transfers if self.checks.collectives else ():
            operation = self._operations["send" if each.op is dist.isend else "recv_"]
            args = ([each.tensor], None, each.group_peer, each.tag)
            if ticket := self._tickets.ticket_for(operation, group, args, self.checks.finite):
                ticket.note.site.api = each.op.__name__
                tickets.append(ticket)
        self._policy.enter_batch(tickets)
        if group.twin is not None:
            transfers = [_on_group(each, dist.ProcessGroup.unbox(group.twin)) for each in transfers]
        self._in_batch.add(threading.get_ident())
        try:
            works = launch(transfers)
        finally:
            self._in_batch.discard(threading.get_ident())
        unanswered = [ticket for ticket in tickets if not ticket.settled or ticket.released]
        return [work.BatchWork(each, unanswered, self._policy.wait) for each in works] if unanswered else works

    def _kernel(self, operation: Operation) -> Callable[..., Any]:
        below, meta = torch_private.keys_below_the_gate(), torch_private.meta_key()
        redispatch, unbox, at = operation.overload.redispatch, dist.ProcessGroup.unbox, operation.group
        transfer = operation.tag is not None

        def kernel(keyset: Any, *args: Any) -> Any:
            keys = keyset & below
            process_group = unbox(args[at])
            group = None if self._forked or keys.has(meta) else self._groups.of(process_group)
            if group is None or (transfer and threading.get_ident() in self._in_batch):
                return redispatch(keys, *args)
            if self.forbidden:
                self._refuse_if_forbidden(operation.primitive)
            if transfer and not args[0][0].is_cpu and group.kinds.get(args[0][0].device.type) == "gloo":
                return _through_the_host(operation, args)
            if group.twin is not None:
                args = (*args[:at], group.twin, *args[at + 1 :])
            checked = self.checks.collectives
            ticket = self._tickets.ticket_for(operation, group, args, self.checks.finite) if checked else None
            if ticket is None:
                return redispatch(keys, *args)
            if ticket.choices is None:
                ticket.launch = functools.partial(redispatch, keys, *args)
            else:
                ticket.launch = lambda: self._receive_from(ticket.peers[0], group, keys, args)
            coalescing = ticket.note.streamed and torch_private.is_coalescing(process_group)
            follow = self.onlooker(operation, ticket.note, args) if self.onlooker else None
            gated = self._policy.enter(ticket, ticket.note.site.blocking or not operation.is_async(args), coalescing)
            result = ticket.result
            if gated is not None:
                result = gated.boxed() if operation.returns == 1 else (args[0], gated.boxed())
            return follow(result) if follow else result

        torch_private.hide_from_dynamo(kernel)
        return kernel

    def _receive_from(self, peer: int, group: Group, keys: Any, args: tuple[Any, ...]) -> Any:
        """The gate has picked the sender for a receive from any rank, so that the two could be compared."""
        tensors, process_group, tag = args
        return self._operations["recv_"].overload.redispatch(keys, tensors, process_group, group.ranks.index(peer), tag)

    def _refuse_if_forbidden(self, name: str) -> None:
        if self.forbidden and threading.get_ident() == self._main_thread:
            raise RuntimeError(f"this would start a collective ({name}), which inspecting never does")


def _on_group(transfer: Any, process_group: Any) -> Any:
    moved = object.__new__(type(transfer))
    vars(moved).update(vars(transfer), group=process_group)
    return moved


def _through_the_host(operation: Operation, args: tuple[Any, ...]) -> Any:
    """gloo's transfers take a raw pointer, which must not be a GPU's."""
    tensor = args[0][0].detach()
    staged = tensor.cpu().contiguous()
    inner = dist.Work.unbox(operation.overload([staged], *args[1:]))
    return work.StagedWork(inner, staged, tensor if operation.primitive == "recv" else None).boxed()
