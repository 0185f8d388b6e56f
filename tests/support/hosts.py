"""Network namespaces that stand for hosts."""

import contextlib
import shutil
import subprocess
import sys
import uuid


class NoNamespaces(Exception):
    pass


def _ip(words):
    if not shutil.which("ip") or subprocess.run(["ip", *words.split()], capture_output=True).returncode:
        raise NoNamespaces("may not create network namespaces")


@contextlib.contextmanager
def hosts(count):
    """The command that runs Python on each. Host N has 192.0.2.N, from 1, on `cable`, and reaches only the others."""
    switch, *names = [f"nbdist-{uuid.uuid4().hex[:8]}" for _ in range(count + 1)]
    try:
        for words in (
            f"netns add {switch}",
            f"-n {switch} link add name hub type bridge",
            f"-n {switch} link set hub up",
        ):
            _ip(words)
        for number, name in enumerate(names, 1):
            _ip(f"netns add {name}")
            _ip(f"-n {name} link add name cable type veth peer name port{number} netns {switch}")
            _ip(f"-n {switch} link set port{number} master hub up")
            for words in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {name} {words}")
        yield [["ip", "netns", "exec", name, sys.executable] for name in names]
    finally:
        for name in [switch, *names] if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
