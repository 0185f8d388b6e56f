"""What an attached rank has in common with others on its machine: a network, and a mailbox file."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import socket
import tempfile
import uuid
from pathlib import Path

import psutil

from nbdist.wire import descriptors


def network() -> str:
    """Equal for processes that have one loopback interface."""
    try:
        system = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        system = str(uuid.getnode())
    return f"{socket.gethostname()} {system}"


class SharedFile:
    """Ranks that another launcher started inherit no descriptor from us, so they open one file by name.

    Only ranks with the same `identity` are made neighbours. One that could not open the same file is reached
    through the kernel, like a rank on another machine.
    """

    def __init__(self, key: bytes, node: str) -> None:
        name = hmac.digest(key, f"mailbox {network()} {node}".encode(), "sha256").hex()[:32]
        self._path = os.path.join("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir(), f"nbdist-{name}")
        try:
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            facts = os.fstat(self.descriptor)
            if facts.st_uid != os.getuid() or facts.st_mode & 0o077:
                os.close(self.descriptor)
                raise PermissionError
            self.identity = f"{name} {facts.st_dev} {facts.st_ino}"
        except OSError:
            self.descriptor, self.identity = descriptors.anonymous_file(), uuid.uuid4().hex

    def unlink(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def interface_for_gloo(master_addr: str, master_port: int) -> str | None:
    """The interface that leads to rank 0's machine, where gloo's own choice could not work between machines.

    gloo listens on the address of the host's name, and many systems give that as loopback.
    """
    interfaces = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}

    def reaches_out(address: str) -> bool:
        return address in interfaces and not ipaddress.ip_address(address).is_loopback

    with contextlib.suppress(OSError):
        if reaches_out(socket.gethostbyname(socket.gethostname())):
            return None
    with contextlib.suppress(OSError):
        family, *_, place = socket.getaddrinfo(master_addr, master_port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(place)  # only looks up the route: nothing is sent
            if reaches_out(address := probe.getsockname()[0]):
                return interfaces[address]
    return None
