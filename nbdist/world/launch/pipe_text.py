"""What a rank's native code writes to a pipe, as text, without the lines that nbdist brought about."""

from __future__ import annotations

import codecs
import re

_OUR_DOING = re.compile(
    # torch 2.10 prints this for every group, ours included.
    r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. Expected number[a-z :]+\d+\n"
    # The profiler prints this, and then works, since a rank is not forked from the thread that imported torch.
    r"|ERROR: External init callback must run in same thread as registerClient \(-?\d+ != -?\d+\)\n"
)
# An unbuffered gloo writes its line a few words at a time.
_UNFINISHED = re.compile(r"\[Gloo\] Rank [^\n]{0,120}\Z")


class PipeText:
    """The text of one pipe, which arrives in pieces."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def take(self, data: bytes) -> str:
        """What can be shown now. Empty `data` is the end of the pipe."""
        text = _OUR_DOING.sub("", self._held + self._decoder.decode(data, final=not data))
        unfinished = _UNFINISHED.search(text) if data else None
        shown = unfinished.start() if unfinished else len(text)
        self._held = text[shown:]
        return text[:shown]
