"""The signed channel, the connection file and a launcher's variables: what attaching rests on."""

import contextlib
import json
import os
import pickle
import socket
import stat
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbdist.errors import UsageError
from nbdist.wire import invitation
from nbdist.wire.invitation import Invitation
from nbdist.wire.signed import Forged, SignedChannel, Silent
from nbdist.world.attach import allocation

KEY = bytes(range(32))


class Recorded(socket.socket):
    """Keeps what is sent, and while `held` does not send it."""

    held = False

    def sendall(self, data):
        vars(self).setdefault("sent", []).append(bytes(data))
        if not self.held:
            super().sendall(data)

    def inject(self, data):
        super().sendall(data)


class Witness:
    """Leaves a folder behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def sockets():
    with contextlib.ExitStack() as stack:

        def connected():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                joining = socket.create_connection(listener.getsockname())
                ends = listener.accept()[0], joining
            return [stack.enter_context(Recorded(fileno=end.detach())) for end in ends]

        yield connected


def shake(ends, keys=(KEY, KEY)):
    with ThreadPoolExecutor(2) as pool:
        return [
            pool.submit(SignedChannel, end, key, accepting=end is ends[0], patience=30)
            for end, key in zip(ends, keys, strict=True)
        ]


@pytest.fixture
def link(sockets):
    """The kernel's channel, the agent's, and their sockets."""
    ends = sockets()
    channels = [each.result() for each in shake(ends)]
    yield (*channels, *ends)
    for channel in channels:
        channel.close()


def test_large_buffers_survive_being_sent_on(link):
    kernel, agent, *_ = link
    writable, fixed = bytearray(os.urandom(3_000_001)), os.urandom(10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel.send, [pickle.PickleBuffer(writable), pickle.PickleBuffer(fixed), "end"])
        pool.submit(agent.send, agent.receive())
        assert kernel.receive() == [writable, fixed, "end"]


def test_a_wrong_key_is_named_at_both_ends(sockets):
    assert [type(each.exception()) for each in shake(sockets(), (KEY, bytes(32)))] == [Forged, Forged]


def test_a_changed_message_is_never_unpickled(link, tmp_path):
    kernel, agent, _, wire = link
    wire.held = True
    agent.send(Witness(tmp_path / "a"))
    wire.inject(wire.sent[-1].replace(os.fsencode(tmp_path / "a"), os.fsencode(tmp_path / "b")))
    with pytest.raises(Forged):
        kernel.receive()
    assert list(tmp_path.iterdir()) == []


def test_a_repeated_message_is_refused(link):
    kernel, agent, _, wire = link
    agent.send("once")
    wire.inject(wire.sent[-1])
    assert kernel.receive() == "once"
    with pytest.raises(Forged):
        kernel.receive()


def test_a_message_sent_back_to_its_author_is_refused(link):
    kernel, _, kernels_wire, wire = link
    kernel.send("echo")
    wire.inject(kernels_wire.sent[-1])
    with pytest.raises(Forged):
        kernel.receive()


def test_a_recorded_session_cannot_be_played_again(link, sockets):
    accepting, joining = sockets()
    joining.inject(b"".join(link[3].sent))
    with pytest.raises(Forged):
        SignedChannel(accepting, KEY, accepting=True, patience=30)


def test_an_unsigned_size_gets_no_memory(link):
    kernel, _, _, wire = link
    wire.inject(struct.pack("!I", 2**32 - 1) + bytes(32))
    tracemalloc.start()
    try:
        with pytest.raises(Forged):
            kernel.receive()
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_a_silent_peer_is_given_up_on(sockets):
    with pytest.raises(Silent):
        SignedChannel(sockets()[0], KEY, accepting=True, patience=0.05)


INVITED = Invitation("127.0.0.1", 4000, KEY, "here")


def test_the_file_is_private_and_replaces_only_its_kind(tmp_path):
    path, notes = tmp_path / "world.json", tmp_path / "notes.json"
    invitation.write(str(path), Invitation("127.0.0.1", 1, bytes(32), "earlier"))
    path.chmod(0o644)
    invitation.write(str(path), INVITED)
    assert (stat.S_IMODE(path.stat().st_mode), invitation.read(str(path))) == (0o600, INVITED)
    notes.write_text("{}")
    for taken in (notes, tmp_path):
        with pytest.raises(UsageError, match="exists and is not a connection file"):
            invitation.write(str(taken), INVITED)
    invitation.withdraw(str(path), Invitation("127.0.0.1", 1, bytes(32), "earlier"))
    assert sorted(tmp_path.iterdir()) == [notes, path]
    invitation.withdraw(str(path), INVITED)
    assert not path.exists()


@pytest.mark.parametrize("change", [{"key": "00"}, {"key": 1}, {"port": "1"}, {"port": 70000}, {"kind": "other"}])
def test_a_damaged_file_is_named(tmp_path, change):
    path = tmp_path / "world.json"
    invitation.write(str(path), INVITED)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match="damaged"):
        invitation.read(str(path))


def variables(text):
    return dict(pair.split("=") for pair in f"MASTER_ADDR=node-0 MASTER_PORT=29500 {text}".split())


SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SRUN, (5, 8, 1)),
        (f"{SRUN} RANK=3 WORLD_SIZE=4 LOCAL_RANK=0", (3, 4, 0)),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2", (2, 6, 2)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", (1, 2, None)),
    ],
)
def test_the_innermost_launcher_gives_the_numbers(text, expected):
    found = allocation.read(variables(text))
    assert (found.rank, found.world_size, found.local_rank) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No launcher"),
        ("RANK=0", "WORLD_SIZE is not set"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is '-1'"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but WORLD_SIZE is only 2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=9", "LOCAL_RANK is 9"),
        (f"{SRUN} MASTER_ADDR=", "MASTER_ADDR is not set"),
        (f"{SRUN} MASTER_PORT=0", "not a port"),
    ],
)
def test_bad_variables_are_named(text, message):
    with pytest.raises(UsageError, match=message):
        allocation.read(variables(text))
