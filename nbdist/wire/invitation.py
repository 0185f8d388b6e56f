"""The connection file: where a kernel waits for ranks, and the key that lets them in."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass, field

from nbdist.errors import UsageError

_MARK = "nbdist connection file"
_LARGEST_FILE = 4096
KEY_BYTES = 32


@dataclass(frozen=True)
class Invitation:
    """The contents of a connection file."""

    address: str
    port: int
    key: bytes = field(repr=False)
    kernel_host: str


def write(path: str, invitation: Invitation) -> None:
    """Replaces an earlier connection file, and nothing else."""
    if os.path.lexists(path):
        try:
            read(path)
        except UsageError:
            if not os.path.isfile(path) or os.path.getsize(path):
                raise UsageError(f"{path} exists and is not a connection file. Give --attach another name.") from None
    text = json.dumps({"kind": _MARK, **vars(invitation), "key": invitation.key.hex()}, indent=1)
    draft = ""
    try:
        # Private from its first byte, and renamed into place so that no rank reads half of it.
        descriptor, draft = tempfile.mkstemp(prefix=".nbdist-", dir=os.path.dirname(path))
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text + "\n")
        os.replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def read(path: str) -> Invitation:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            data = json.loads(file.read(_LARGEST_FILE) or b"")
        found = Invitation(data["address"], data["port"], bytes.fromhex(data["key"]), str(data["kernel_host"]))
        typed = type(found.address) is str and type(found.port) is int
        if data["kind"] == _MARK and typed and 0 < found.port < 65536 and len(found.key) == KEY_BYTES:
            return found
    except FileNotFoundError:
        raise UsageError(
            f"There is no connection file {path}. Run `%dist_init -n N --attach FILE` first, and copy the file here "
            "if this machine does not share its folder. A stale file is removed when its ranks stop."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UsageError(f"{path} is damaged, or not a connection file from `%dist_init --attach`.")


def withdraw(path: str, invitation: Invitation) -> None:
    """Unless another kernel has written its own there since."""
    with contextlib.suppress(UsageError, OSError):
        if read(path) == invitation:
            os.unlink(path)
