"""The protocol between the kernel and a rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbdist.records.evidence import Summary
from nbdist.records.frames import Raised, Stack
from nbdist.records.status import Status

# generation, lane, digest, balance, identity, layout: what one rank tells another about a call
Post = tuple[int, int, int, int, int, int]


@dataclass(frozen=True)
class Setup:
    """All that a new rank needs to join its world."""

    rank: int
    world_size: int
    local_rank: int
    device: str  # "cpu", "cuda:1"
    backend: str
    threads: int
    environment: dict[str, str]
    store_port: int | None = None  # None: meet through MASTER_ADDR and MASTER_PORT
    neighbours: tuple[int, ...] = ()  # the ranks that share this host's mailbox, this one included
    cores: tuple[int, ...] = ()  # to be pinned to
    inherited: dict[str, Any] = field(default_factory=dict)  # see wire.inheritance


@dataclass(frozen=True)
class Descriptors:
    """A rank's open files."""

    channel: int
    stdout: int
    stderr: int
    dump: int  # faulthandler writes here
    mailbox: int
    store: int | None = None  # rank 0's listening socket


# Kernel to rank


@dataclass(frozen=True)
class Checks:
    collectives: bool = True
    finite: bool = False
    branches: bool = True


@dataclass(frozen=True)
class Task:
    """Call `nbdist.rank.<action>(rank, *args)` on the main thread, and answer with Done."""

    job: int
    action: str  # "module:function"
    args: tuple[Any, ...] = ()
    checks: Checks | None = None  # None: not the user's own code, so it may issue no collective
    cell: int = 0  # 0 for a look at the ranks, which leaves the last cell's failure as it is


@dataclass(frozen=True)
class Cell:
    filename: str
    label: str
    code: str  # plain Python, each line where the editor has it
    timed: bool = False  # began with %%time
    autoreload: dict[str, Any] | None = None
    flags: int = 0  # of the `__future__` imports in force


@dataclass(frozen=True)
class Surroundings:
    """What has changed in the kernel's process, beside its variables."""

    directory: str | None = None
    path: tuple[str, ...] = ()
    environment: tuple[tuple[str, str | None], ...] = ()
    submodules: tuple[str, ...] = ()  # `import a.b` binds only `a`
    default_dtype: str | None = None
    logging: tuple[int, str] | None = None  # the root logger's level and format


@dataclass(frozen=True)
class Poll:
    job: int
    deep: bool = False  # with library frames and other threads


@dataclass(frozen=True)
class Stop:
    """Interrupt the task."""

    job: int
    close_gate: bool = True


@dataclass(frozen=True)
class Gone:
    """These ranks will not close their own gates: do not wait for them to."""

    job: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    """To a Prompt. With no text, `error` says why."""

    text: str | None
    error: str = ""


@dataclass(frozen=True)
class Shutdown:
    pass


# Either way


@dataclass(frozen=True)
class Relay:
    """A gate post for ranks on other hosts."""

    sender: int
    receivers: tuple[int, ...]
    post: Post


# Rank to kernel


@dataclass(frozen=True)
class Ready:
    pid: int
    host: str
    notices: tuple[str, ...] = ()
    error: Raised | None = None


@dataclass(frozen=True)
class Printed:
    stream: str  # stdout or stderr
    text: str


@dataclass(frozen=True)
class Displayed:
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Cleared:
    wait: bool


@dataclass(frozen=True)
class Notice:
    """A line from nbdist itself. Equal ones from several ranks are shown once."""

    text: str


@dataclass(frozen=True)
class Prompt:
    """The rank waits for an Answer."""

    job: int
    kind: str  # input, password or debugger
    text: str  # the prompt, or what the debugger printed
    stack: Stack = ()


@dataclass(frozen=True)
class Polled:
    job: int
    status: Status
    asked: bool = True  # False: sent at once because a call was refused
    deep: bool = False


@dataclass(frozen=True)
class Done:
    job: int
    state: str  # ok, raised, released or interrupted
    value: Any = None
    exception: Raised | None = None
    stack: Stack = ()  # where it was released or interrupted
    masked: bool = False  # the exception was on its way out when clean-up code made a collective
    open_calls: bool = False  # it left an asynchronous collective unanswered
    summary: Summary = field(default_factory=Summary)


# From the process that watches a rank


@dataclass(frozen=True)
class Exited:
    reason: str  # "was killed by SIGSEGV"
    dump: str = ""  # faulthandler's text


@dataclass(frozen=True)
class Dumped:
    """The stack of a rank that does not answer, in faulthandler's text."""

    dump: str
