"""Numba and `datasets`, which read a function's bytecode, on ranks that count branches."""

import pytest

import nbdist

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

CLIP = "def {}(x):\n    for _ in range(2):\n        if x > 2:\n            return twice(2)\n    return twice(x)\n"


def test_numba_compiles_a_function_however_it_gets_it():
    pytest.importorskip("numba")
    with nbdist.World(1, namespace={"__name__": "__main__"}) as world:
        world.run("""
import numba, numpy
from numba import njit as fast, vectorize as each
from numba.experimental import jitclass as record
from numba.extending import overload, register_jitable as usable
def speed_up(function):
    return fast(function)
twice = fast(lambda x: 2 * x)
""")
        world.run(CLIP.format("earlier"))
        world.run(f"""
@fast
{CLIP.format("aliased")}
@speed_up
{CLIP.format("helped")}
@usable
{CLIP.format("inner")}
@each
{CLIP.format("elementwise")}
@record([("x", numba.int64)])
class Held:
    def __init__(self, x):
        self.x = x
    def clipped(self):
        if self.x > 2:
            self.x = inner(1)
        return twice(self.x)
def stub(x):
    raise NotImplementedError
@overload(stub)
def choose(x):
    def implementation(x):
        if x > 2:
            return twice(2)
        return x
    return implementation
results = [aliased(5), helped(5), speed_up(earlier)(5), Held(5).clipped(), fast(lambda x: stub(x))(5)]
results.append(elementwise(numpy.array([5])).item())
""")
        assert world.pull("results") == [[4] * 6]


def test_a_fingerprint_is_the_same_on_every_run_and_rank_and_without_counters():
    pytest.importorskip("datasets")
    cell = """
from datasets.fingerprint import Hasher
def words(text):
    return print(end="") or text.split() if text else []
class Cleaner:
    def __call__(self, row):
        for word in words(row["text"]):
            if word.istitle():
                row["is_title"] = True
        return row
def prepare(row):
    return Cleaner()(row) if row else row
for _ in range(rank):
    prepare({"text": "A b"})
fingerprint = Hasher.hash(prepare)
"""
    found = set()
    for count_branches in (True, False):
        with nbdist.World(2, namespace={"__name__": "__main__"}, count_branches=count_branches) as world:
            for _ in range(2):
                world.run(cell)
                found.update(world.pull("fingerprint"))
    assert len(found) == 1
