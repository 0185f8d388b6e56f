"""Before a stop: lets ranks that train together reach the same optimizer step."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nbdist.records.steps import Brake, Pace
from nbdist.world.rank_set import RankSet

PATIENCE_SECONDS = 1.0
_ROUND_SECONDS = 0.02
_STILL_ROUNDS = 3  # in which nothing moved, after which nothing will
_LONGEST_LEAD = 2  # ranks that are further apart do not step together


class Alignment:
    """Brakes every rank, so that none begins a further step, and then raises the limit of those behind."""

    def __init__(self, rank_set: RankSet, job: int) -> None:
        self._rank_set, self._job = rank_set, job
        self._paces: dict[int, Pace] = {}
        self._asked_at = 0.0

    def hear(self, rank: int, message: Any) -> None:
        if isinstance(message, Pace) and message.job == self._job:
            self._paces[rank] = message

    def run(
        self, ranks: Collection[int], running: Callable[[], Collection[int]], listen: Callable[[float], None]
    ) -> None:
        """`running` gives the ranks that are still in the cell."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        limits: dict[int, int] = {}
        before: dict[int, Pace] = {}
        still = 0
        while running() and still < _STILL_ROUNDS and time.monotonic() < deadline:
            paces = self._ask({rank: limits.get(rank, 0) for rank in ranks}, deadline, listen)
            limits = targets(paces)
            active = {rank: paces[rank] for rank in running() if rank in paces}
            rescheduled = {pace.peers for pace in paces.values() if pace.rescheduled}
            if all(_has_arrived(pace, limits[rank], pace.peers in rescheduled) for rank, pace in active.items()):
                return
            still = still + 1 if active == before and not any(pace.moving for pace in active.values()) else 0
            before = active
            pause_ends = time.monotonic() + _ROUND_SECONDS
            while (left := pause_ends - time.monotonic()) > 0:
                listen(left)

    def updating(self, ranks: Collection[int]) -> list[int]:
        """Those that were updating parameters when they last answered. Asks them again."""
        if time.monotonic() - self._asked_at > _ROUND_SECONDS:
            self._asked_at = time.monotonic()
            self._rank_set.send(ranks, Brake(self._job))
        return [rank for rank in ranks if rank in self._paces and self._paces[rank].updating]

    def _ask(self, limits: Mapping[int, int], deadline: float, listen: Callable[[float], None]) -> dict[int, Pace]:
        self._paces = {}
        for rank, limit in limits.items():
            self._rank_set.send([rank], Brake(self._job, limit))
        while limits.keys() - self._paces.keys() - self._rank_set.dead.keys() and time.monotonic() < deadline:
            listen(deadline - time.monotonic())
        return self._paces


def _has_arrived(pace: Pace, target: int, a_peer_is_rescheduled: bool) -> bool:
    return pace.whole and pace.begun >= target and (pace.rescheduled or not a_peer_is_rescheduled)


def targets(paces: Mapping[int, Pace]) -> dict[int, int]:
    """For each rank, the step that the foremost of its peers has begun."""
    foremost = {
        peers: max((paces[peer].begun for peer in peers if peer in paces), default=0)
        for peers in {pace.peers for pace in paces.values()}
    }
    return {
        rank: foremost[pace.peers] if 0 < foremost[pace.peers] - pace.begun <= _LONGEST_LEAD else pace.begun
        for rank, pace in paces.items()
    }
