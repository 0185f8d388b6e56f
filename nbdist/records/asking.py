"""What every request to a rank has in common."""

from __future__ import annotations

from typing import ClassVar, Generic, TypeVar

Reply = TypeVar("Reply", covariant=True)


class Request(Generic[Reply]):
    """Work for a rank's main thread, which answers with a `Reply`. `rank/handlers.py` says what does it."""

    # It may evaluate the user's expressions, so the gate must be there to refuse a collective.
    inspects: ClassVar[bool] = False


class Probe(Request[Reply]):
    """A look at idle ranks, which changes nothing and may start no collective."""

    inspects = True
