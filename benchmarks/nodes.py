"""What checking adds between nodes: real ranks in network namespaces, and many more simulated. Needs root."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Listener
from typing import Any

import nbdist
from benchmarks import overhead, workloads
from benchmarks.figures import Row
from nbdist.rank.gate.agreement import Gate
from nbdist.rank.gate.ticket import Post, Ticket
from nbdist.records.routing import Letter
from nbdist.wire.routing import Router
from tests.support.hosts import NoNamespaces, hosts

Host = list[str]  # the command that runs Python there


def _start(places: Sequence[Host], words: list[str], **environment: str) -> list[subprocess.Popen[bytes]]:
    shared = {"WORLD_SIZE": str(len(places)), "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", **environment}
    shared |= {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    return [
        subprocess.Popen([*host, *words], env=os.environ | shared | {"RANK": str(r)}) for r, host in enumerate(places)
    ]


@contextlib.contextmanager
def _plain(places: Sequence[Host], **environment: str) -> Iterator[overhead.Side]:
    key = secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder, Listener(authkey=key.encode(), backlog=len(places)) as listener:
        words = [workloads.__file__, listener.address, f"file://{folder}/ranks"]
        ranks = _start(places, words, BENCHMARK_KEY=key, **environment)
        with overhead.driving(listener, len(places)) as side:
            yield side
        for rank in ranks:
            rank.wait()


@contextlib.contextmanager
def _checked(places: Sequence[Host]) -> Iterator[overhead.Side]:
    with tempfile.TemporaryDirectory() as folder:
        file, agents = f"{folder}/world.json", []

        def join() -> None:
            while not os.path.exists(file):
                time.sleep(0.05)
            agents.extend(_start(places, ["-m", "nbdist.join", file]))

        threading.Thread(target=join, daemon=True).start()
        with nbdist.World(len(places), namespace={}, attach=file, host="192.0.2.1") as world:
            yield lambda name: statistics.mean(world.call(getattr(workloads, name)))
        for agent in agents:
            agent.wait()


def _on_first_host(nodes: list[Host], each: int) -> Row:
    places = [host for host in nodes for _ in range(each)]
    with _checked(places) as ours, _plain(places) as plain, _plain(places, TORCH_DISTRIBUTED_DEBUG="DETAIL") as detail:
        return overhead.beside_detail(ours, plain, detail, f"{len(places)} ranks on {len(nodes)} nodes", 7, 0.5)


class _Simulation:
    """Real gates and routers, with queues in place of shared memory and sockets."""

    def __init__(self, count: int, each: int) -> None:
        self._each, self._everyone = each, frozenset(range(count * each))
        nodes = [range(node * each, (node + 1) * each) for node in range(count)]
        self._routers = [Router(node, nodes, self._to_node, self._to_rank) for node in range(count)]
        self._inboxes: list[list[tuple[int, Post]]] = [[] for _ in self._everyone]
        self._network: deque[tuple[int, list[Letter]]] = deque()
        self._gates = [Gate(rank, count * each, _Transport(self, rank), lambda: None) for rank in range(count * each)]

    def messages_of_a_collective(self) -> int:
        tickets = [Ticket(99, gate.everyone, 1, None) for gate in self._gates]
        for gate, ticket in zip(self._gates, tickets, strict=True):
            gate.post(ticket)
        messages = 0
        while self._network:
            node, letters = self._network.popleft()
            self._routers[node].take(letters, 0)
            messages += 1
        assert all(gate.wait(ticket, 0) for gate, ticket in zip(self._gates, tickets, strict=True))
        return messages

    def send(self, rank: int, post: Post) -> None:
        node = rank // self._each
        for peer in set(range(node * self._each, (node + 1) * self._each)) - {rank}:
            self._inboxes[peer].append((rank, post))
        self._routers[node].take([Letter(rank, self._everyone, post, (0, post.lane))], 0)

    def receive(self, rank: int) -> list[tuple[int, Post]]:
        posts, self._inboxes[rank] = self._inboxes[rank], []
        return posts

    def _to_node(self, node: int, letters: list[Letter]) -> None:
        self._network.append((node, letters))

    def _to_rank(self, rank: int, letters: list[Any]) -> None:
        self._inboxes[rank] += [(each.sender, each.post) for each in letters]


class _Transport:
    backlogged, longest_sleep = False, 0.0

    def __init__(self, simulation: _Simulation, rank: int) -> None:
        self.send = lambda peers, post: simulation.send(rank, post)
        self.receive = lambda: simulation.receive(rank)
        self.listen = self.wake = self.sleep = lambda *_: None


def measure() -> Iterator[Row]:
    for count in (2, 8, 32, 128):
        simulation, started = _Simulation(count, 8), time.process_time()
        messages = simulation.messages_of_a_collective()
        each = (time.process_time() - started) / (count * 8)
        yield (
            f"{count * 8} ranks on {count} nodes, simulated",
            f"{messages} messages, {each * 1e3:.2f} ms of CPU a rank",
        )
    for count, each in ((2, 1), (4, 4)):
        try:
            with hosts(count) as nodes:
                command = [*nodes[0], "-m", "benchmarks.nodes", json.dumps([nodes, each])]
                label, figure = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
                yield label, figure
        except NoNamespaces as why:
            yield f"{count} real nodes", f"not measured: this user {why}"


if __name__ == "__main__":
    print(json.dumps(_on_first_host(*json.loads(sys.argv[1]))))
