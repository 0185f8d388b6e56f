"""A c10d call as a ticket for the gate, entered in the ledger."""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from nbdist.rank import frameworks
from nbdist.rank.gate import values
from nbdist.rank.gate.agreement import Ticket
from nbdist.rank.gate.groups import Group
from nbdist.rank.recorder import callsite
from nbdist.rank.recorder.ledger import Ledger, NotedCall
from nbdist.rank.recorder.operations import Operation, tensors_in
from nbdist.records.signatures import Arguments, digest_of, sign

_MOST_SIGNATURES = 4096
_transfer_lane = functools.lru_cache(maxsize=4096)(digest_of)


class TicketMaker:
    def __init__(self, rank: int, ledger: Ledger) -> None:
        self._rank, self._ledger = rank, ledger

    def ticket_for(self, operation: Operation, group: Group, args: Sequence[Any], finite: bool) -> Ticket | None:
        """None for a call that the backend will reject at once, or that involves no other rank."""
        own = [] if operation.own is None else tensors_in(args[operation.own])
        other = [] if operation.other is None else tensors_in(args[operation.other])
        first = own[0] if own else next(iter(tensors_in(args[0])), None)
        device = "cpu" if first is None or first.is_cpu else first.device.type
        kind = group.kinds.get(device)
        transfer = operation.tag is not None
        if kind is None or (transfer and not _can_transfer(operation, group, args, kind)):
            return None

        key = operation.key(args, own, other)
        signature = group.signatures.get(key)
        if signature is None:
            if len(group.signatures) >= _MOST_SIGNATURES:
                group.signatures.clear()
            arguments = operation.arguments(args, own, other, kind == "gloo")
            signature = group.signatures[key] = sign(arguments, group.member, len(group.ranks))

        site = callsite.locate(sys._getframe(1), operation.primitive, own)
        entry = NotedCall(
            signature, group, site, kind, tuple(map(id, own)), operation.own_timeout(args) or group.timeout
        )
        entry.streamed = device != "cpu" or kind == "nccl"
        ticket = Ticket(group.lanes[device], group.peers, signature.digest, None, signature.balance)
        ticket.note, ticket.main, ticket.flawed = entry, site.main, bool(signature.flaw)
        self._ledger.record(entry, 0 if transfer else ticket.lane)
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
        """Members meet in the store under `name`, which torch takes from a count of new_group calls."""
        group = Group(name, ranks, self._rank, {})
        signature = sign(Arguments("new_group", device="", extra=f"{name}{ranks}"), group.member, len(ranks))
        site = callsite.locate(sys._getframe(1), "new_group", [])
        site.api = "new_group"
        entry = NotedCall(signature, group, site, "store", limit=timeout)
        self._ledger.record(entry, 0)
        lane = digest_of("new_group", sorted(ranks))
        return Ticket(lane, group.peers, signature.digest, None, note=entry, main=site.main)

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


def _can_transfer(operation: Operation, group: Group, args: Sequence[Any], kind: str) -> bool:
    tensor = args[0][0]
    if tensor.is_sparse or (kind == "gloo" and not tensor.is_contiguous()):
        return False
    if operation.peer is None:
        return kind != "nccl" and bool(group.peers)
    return bool(args[operation.peer] != group.member and 0 <= args[operation.peer] < len(group.ranks))
