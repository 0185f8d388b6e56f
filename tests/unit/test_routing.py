"""Posts between nodes, through real routers on a simulated network."""

import math
import random
from collections import defaultdict, deque

import pytest

from nbdist.records.routing import Letter
from nbdist.wire.routing import LINGER_SECONDS, Router


class Network:
    def __init__(self, nodes):
        self.home = {rank: node for node, ranks in enumerate(nodes) for rank in ranks}
        self.links, self.heard, self.messages = defaultdict(deque), defaultdict(list), 0
        self.routers = [Router(node, nodes, self.link_from(node), self.to_rank) for node in range(len(nodes))]

    def link_from(self, node):
        return lambda other, letters: self.links[node, other].append(letters)

    def to_rank(self, rank, letters):
        self.heard[rank] += letters

    def post(self, sender, members, post, lane=99):
        self.routers[self.home[sender]].take([Letter(sender, members, post, (0, lane))], 0)

    def carry(self, choose=lambda busy: busy):
        busy = [link for link, messages in self.links.items() if messages]
        for link in choose(busy) if busy else ():
            self.messages += 1
            self.routers[link[1]].take(self.links[link].popleft(), 0)
        return bool(busy)

    def settle(self, linger=False):
        while True:
            for router in self.routers if linger else ():
                router.flush_overdue(LINGER_SECONDS)
            if not self.carry():
                return


def nodes_of(count, size):
    return [range(node * size, (node + 1) * size) for node in range(count)]


@pytest.mark.parametrize(("count", "size"), [(2, 1), (3, 2), (4, 4), (13, 3), (128, 8)])
def test_a_collective_takes_n_log_n_messages_and_waits_for_no_timer(count, size):
    network, everyone = Network(nodes_of(count, size)), frozenset(range(count * size))
    for rank in everyone:
        network.post(rank, everyone, (rank,))
    network.settle()
    assert network.messages == count * math.ceil(math.log2(count))
    assert {len(network.heard[rank]) for rank in everyone} == {(count - 1) * size}


@pytest.mark.parametrize("seed", range(30))
def test_every_post_arrives_once_and_in_order_whoever_is_missing(seed):
    chance = random.Random(seed)
    count, size = chance.randint(2, 9), chance.randint(1, 3)
    network = Network(nodes_of(count, size))
    groups = [frozenset(chance.sample(range(count * size), chance.randint(2, count * size))) for _ in range(4)]
    expected = defaultdict(list)
    for number in range(80):
        lane = chance.randrange(len(groups))
        sender = chance.choice(sorted(groups[lane]))
        network.post(sender, groups[lane], (number,), lane)
        for rank in groups[lane]:
            if network.home[rank] != network.home[sender]:
                expected[sender, rank].append((number,))
        network.carry(lambda busy: [chance.choice(busy)])
    network.settle(linger=True)
    arrived = defaultdict(list)
    for rank, letters in network.heard.items():
        for letter in letters:
            arrived[letter.sender, rank].append(letter.post)
    assert arrived == expected
