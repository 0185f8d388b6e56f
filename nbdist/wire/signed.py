"""A channel over TCP, in which every byte is signed with a shared key and verified before it is used.

Both ends prove the key over fresh random numbers, which also give each direction a key of its own. The stream
is then cut into numbered records of bounded size, so a recording cannot be replayed, reordered or reflected,
and a message's announced sizes are verified before memory is set aside for them. Nothing is encrypted.
"""

from __future__ import annotations

import hmac
import secrets
import select
import socket
import struct

from nbdist.wire.channel import Channel

_GREETING = b"nbdist/1"
_TOKEN_BYTES = 32  # of a random number, and of a signature
_LARGEST_RECORD = 1 << 20
_SIZE = struct.Struct("!I")
_NUMBER = struct.Struct("!Q")


class Forged(EOFError):
    """The other end does not have the key, or something between has changed the bytes."""


class Silent(EOFError):
    """Nothing has come for the channel's `patience`."""


class SignedChannel(Channel):
    """A channel to a peer that has proved the shared key."""

    def __init__(self, connection: socket.socket, key: bytes, *, accepting: bool, patience: float) -> None:
        """Raises EOFError, with the socket closed, unless the other end proves that it has `key`."""
        super().__init__(connection)
        self.patience: float | None = patience  # seconds that a read may wait for its next byte
        self._sent = self._received = 0
        self._verified = memoryview(b"")
        try:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._readable = select.poll()
            self._readable.register(connection, select.POLLIN)
            self._shake_hands(key, accepting)
        except (OSError, EOFError) as error:
            self.close()
            raise (error if isinstance(error, EOFError) else EOFError(str(error))) from None

    def _shake_hands(self, key: bytes, accepting: bool) -> None:
        ours = secrets.token_bytes(_TOKEN_BYTES)
        self._socket.sendall(_GREETING + ours)
        if super()._read(len(_GREETING)) != _GREETING:
            raise EOFError("it does not speak nbdist's protocol")
        theirs = bytes(super()._read(_TOKEN_BYTES))
        randoms = ours + theirs if accepting else theirs + ours
        keys = [hmac.digest(key, side + randoms, "sha256") for side in (b"accepting", b"joining")]
        self._sending_key, self._receiving_key = keys if accepting else reversed(keys)
        # An empty record is the proof. The side that listens gives none to a stranger.
        if not accepting:
            self._write_record(b"")
        try:
            self._read_record(most=0)
        except EOFError as error:
            raise (error if accepting or isinstance(error, Silent) else Forged("it refused the key")) from None
        if accepting:
            self._write_record(b"")

    def _write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _LARGEST_RECORD):
            self._write_record(view[start : start + _LARGEST_RECORD])

    def _write_record(self, data: bytes | memoryview) -> None:
        signature = _sign(self._sending_key, self._sent, data)
        self._sent += 1
        self._socket.sendall(b"".join([_SIZE.pack(len(data)), signature, data]))

    def _read(self, size: int) -> bytearray:
        data = bytearray()  # grown as records come, so that no one step holds the GIL for long
        while len(data) < size:
            if not self._verified:
                self._verified = memoryview(self._read_record(_LARGEST_RECORD))
            wanted = size - len(data)
            data += self._verified[:wanted]
            self._verified = self._verified[wanted:]
        return data

    def _read_record(self, most: int) -> bytearray:
        header = super()._read(_SIZE.size + _TOKEN_BYTES)
        (size,) = _SIZE.unpack_from(header)
        if size <= most:
            data = super()._read(size)
            if hmac.compare_digest(header[_SIZE.size :], _sign(self._receiving_key, self._received, data)):
                self._received += 1
                return data
        raise Forged("a message had a wrong signature")

    def _await_data(self) -> None:
        # Not the socket's own timeout, which would also limit a long send.
        if self.patience is not None and not self._readable.poll(self.patience * 1000):
            raise Silent("it does not answer")


def _sign(key: bytes, number: int, data: bytes | bytearray | memoryview) -> bytes:
    signature = hmac.new(key, _NUMBER.pack(number), "sha256")
    signature.update(data)
    return signature.digest()
