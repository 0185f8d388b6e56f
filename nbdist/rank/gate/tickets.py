"""A c10d call as a ticket for the gate, entered in the ledger."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from nbdist.rank import frameworks
from nbdist.rank.gate import values
from nbdist.rank.gate.agreement import Ticket
from nbdist.rank.gate.groups import Group
from nbdist.rank.recorder.ledger import Ledger, NotedCall
from nbdist.rank.recorder.noting import Recorder
from nbdist.rank.recorder.operations import Operation
from nbdist.records.signatures import digest_of

_transfer_lane = functools.lru_cache(maxsize=4096)(digest_of)


class TicketMaker:
    def __init__(self, rank: int, ledger: Ledger) -> None:
        self._rank, self._ledger = rank, ledger
        self._recorder = Recorder(rank, ledger)

    def ticket_for(self, operation: Operation, group: Group, args: Sequence[Any], finite: bool) -> Ticket | None:
        """None for a call that the backend will reject at once, or that involves no other rank."""
        entry = self._recorder.note(operation, group, args)
        if entry is None:
            return None
        signature, site, kind, transfer = entry.signature, entry.site, entry.backend, operation.is_transfer
        (own, other), device = operation.tensors(args), operation.device_type(args)
        entry.limit = entry.limit or group.timeout
        ticket = Ticket(group.lanes[device], group.peers, signature.digest, None, signature.balance)
        ticket.note, ticket.main, ticket.flawed = entry, site.main, bool(signature.flaw)
        if transfer:
            self._address(ticket, operation, args)
        elif site.identity and own:
            ticket.identity = zlib.crc32("\0".join(site.identity).encode(errors="replace")) or 1
        if kind == "gloo" and device == "cpu" and group.peers:
            strides, ticket.layout = values.stride_check(operation.primitive, own + other)
            if strides:
                self._ledger.suspect("strided_tensor", site.lines[:1], entry, strides)
        if finite and not self._ledger.suspects("non_finite"):
            self._check_finite(entry, own, other)
        return ticket

    def ticket_for_new_group(self, name: str, ranks: tuple[int, ...], timeout: float | None) -> Ticket:
        entry = self._recorder.note_new_group(name, ranks, timeout)
        lane = digest_of("new_group", sorted(ranks))
        return Ticket(lane, entry.group.peers, entry.signature.digest, None, note=entry, main=entry.site.main)

    def _address(self, ticket: Ticket, operation: Operation, args: Sequence[Any]) -> None:
        entry: NotedCall = ticket.note
        group, backend = entry.group, ticket.lane
        entry.tag = args[operation.tag or 0]
        tag = 0 if entry.streamed else entry.tag  # NCCL pairs transfers in order and ignores their tags
        if operation.peer is None:
            ticket.choices = {peer: _transfer_lane(backend, peer, self._rank, tag) for peer in group.peers}
            return
        entry.peer = peer = group.ranks[args[operation.peer]]
        ends = (self._rank, peer) if operation.primitive == "send" else (peer, self._rank)
        ticket.lane, ticket.peers = _transfer_lane(backend, *ends, tag), (peer,)

    def _check_finite(self, entry: NotedCall, own: list[torch.Tensor], other: list[torch.Tensor]) -> None:
        arguments = entry.signature.arguments
        brought = values.contribution(arguments.primitive, arguments.root == entry.group.member, own, other)
        if found := values.non_finite(brought):
            if entry.site.origin.endswith(".gradients"):
                entry.names = frameworks.non_finite_gradients()
            self._ledger.suspect("non_finite", None, entry, found)
