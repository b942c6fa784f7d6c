"""The output of several instances on one stream, with each line labelled."""

import re
import time
from typing import BinaryIO

# An unfinished line, such as a prompt or a reply that is being generated, is shown after this long.
_PATIENCE_SECONDS = 0.3
# gloo prints this whenever a group of devices first talks, and cannot be told not to. It comes in pieces,
# which the threads of two devices may interleave.
_GLOO = b"[Gloo] Rank "
_GLOO_GREETING = re.compile(
    rb"(?:\[Gloo\] Rank |^)(?:\d|\[Gloo\] Rank | is connected to | peer ranks\. )*"
    rb"Expected number of connected peer ranks.*\n",
    re.MULTILINE,
)


class LabelledStream:
    """Writes `[INSTANCE] ` before each line, and never lets two instances share one."""

    def __init__(self, destination: BinaryIO) -> None:
        self._destination = destination
        self._unfinished: dict[int, tuple[bytearray, float]] = {}
        self._last_line_is_of: int | None = None

    def take(self, instance: int, data: bytes) -> None:
        """Accept more of an instance's output."""
        held, since = self._unfinished.pop(instance, (bytearray(), time.monotonic()))
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._write(instance, _GLOO_GREETING.sub(b"", bytes(held) + lines + newline))
            held, since = bytearray(), time.monotonic()
        held += rest
        if held:
            self._unfinished[instance] = held, since

    def show_unfinished(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Write what has waited for its newline for `patience` seconds, unless it is gloo's."""
        for instance, (held, since) in list(self._unfinished.items()):
            if time.monotonic() - since >= patience and not held.startswith(_GLOO):
                del self._unfinished[instance]
                self._write(instance, bytes(held))

    def finish(self) -> None:
        """Write all that is left, and end the line."""
        for instance, (held, _) in self._unfinished.items():
            self._write(instance, bytes(held))
        self._unfinished.clear()
        self._destination.write(b"" if self._last_line_is_of is None else b"\n")
        self._destination.flush()

    def _write(self, instance: int, text: bytes) -> None:
        if not text:
            return
        label = b"[%d] " % instance
        start = {None: label, instance: b""}.get(self._last_line_is_of, b"\n" + label)
        self._destination.write(start + text[:-1].replace(b"\n", b"\n" + label) + text[-1:])
        self._destination.flush()
        self._last_line_is_of = None if text.endswith(b"\n") else instance
