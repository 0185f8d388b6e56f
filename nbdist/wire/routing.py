"""Which node passes which post on, and when. No sockets and no clock of its own.

Of N nodes, each has a link to those 1, 2, 4... places after it. A post goes from node to node by the binary digits
of the distance, lowest first, so one sender's posts to one receiver take one path and stay in order. A link holds
a collective's posts until it has all that it will carry, and sends them as one message: N log N for the collective.
Holding delays nobody, since no member can launch the call before the last has posted.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nbdist.records.routing import Letter

LINGER_SECONDS = 0.05  # then what is there goes on, so that the others learn who has come and who is missing
_MOST_PLANS = 4096


def strides(count: int) -> list[int]:
    """How many places after a node are those that it has a link to."""
    return [1 << power for power in range((count - 1).bit_length())]


@dataclass(frozen=True)
class _Plan:
    """This node's part in the posts of one set of members."""

    local: tuple[int, ...]
    links: dict[int, list[int]]  # the strides that a post goes on by, by its sender's node
    expected: Counter[int]  # how many members' posts each link carries


@dataclass
class _Link:
    held: list[Letter] = field(default_factory=list)
    since: float = 0.0
    ahead: dict[object, dict[int, int]] = field(default_factory=dict)  # posts beyond whole rounds, by topic and sender


class Router:
    """One node's share of the routing."""

    def __init__(
        self,
        node: int,
        nodes: Sequence[Sequence[int]],
        to_node: Callable[[int, list[Letter]], None],
        to_rank: Callable[[int, list[Letter]], None],
    ) -> None:
        self._node, self._count, self._to_node, self._to_rank = node, len(nodes), to_node, to_rank
        self._home = {rank: index for index, ranks in enumerate(nodes) for rank in ranks}
        self._links = {stride: _Link() for stride in strides(len(nodes))}
        self._plan = functools.lru_cache(_MOST_PLANS)(self._make_plan)
        self._generation = 0

    def take(self, letters: Iterable[Letter], now: float) -> None:
        """From one of this node's ranks, or from another node."""
        arrived: dict[int, list[Letter]] = {}
        ready = set()
        for letter in letters:
            plan, origin = self._plan(letter.members), self._home[letter.sender]
            for rank in plan.local if origin != self._node else ():
                arrived.setdefault(rank, []).append(letter)
            for stride in plan.links[origin]:
                if self._hold(self._links[stride], letter, plan.expected[stride], now):
                    ready.add(stride)
        for stride in ready:
            self._flush(stride)
        for rank, own in arrived.items():
            self._to_rank(rank, own)

    def flush_overdue(self, now: float) -> None:
        for stride, link in self._links.items():
            if link.held and now - link.since >= LINGER_SECONDS:
                self._flush(stride)

    def _hold(self, link: _Link, letter: Letter, expected: int, now: float) -> bool:
        """Whether the link now has a whole round."""
        if not link.held:
            link.since = now
        link.held.append(letter)
        if letter.topic is None:
            return True
        if letter.topic[0] > self._generation:  # the calls that a failure left open will never be completed
            self._generation = letter.topic[0]
            for each in self._links.values():
                each.ahead.clear()
        ahead = link.ahead.setdefault(letter.topic, {})
        ahead[letter.sender] = ahead.get(letter.sender, 0) + 1
        if len(ahead) < expected:
            return False
        link.ahead[letter.topic] = {sender: count - 1 for sender, count in ahead.items() if count > 1}
        if not link.ahead[letter.topic]:
            del link.ahead[letter.topic]
        return True

    def _flush(self, stride: int) -> None:
        link = self._links[stride]
        letters, link.held = link.held, []
        self._to_node((self._node + stride) % self._count, letters)

    def _make_plan(self, members: frozenset[int]) -> _Plan:
        senders = Counter(self._home[rank] for rank in members)
        links = {origin: self._strides_onward(origin, senders) for origin in senders}
        expected: Counter[int] = Counter()
        for origin, onward in links.items():
            expected.update(dict.fromkeys(onward, senders[origin]))
        return _Plan(tuple(rank for rank in members if self._home[rank] == self._node), links, expected)

    def _strides_onward(self, origin: int, wanted: Counter[int]) -> list[int]:
        come = (self._node - origin) % self._count
        return [
            stride
            for stride in self._links
            if stride > come
            and any(
                (origin + distance) % self._count in wanted
                for distance in range(come + stride, self._count, 2 * stride)
            )
        ]
