"""Showing on a terminal that a long compilation is under way."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 3.0
# The text goes after the cursor, which stays where it is, so a line that is half written is kept.
_SAVE, _RESTORE, _ERASE = "\x1b7", "\x1b8", "\x1b[K"


@contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    """If the block takes more than a few seconds, show `activity` and the time so far until it ends."""
    terminal = sys.stderr
    if not (terminal and terminal.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    start, finished = time.monotonic(), threading.Event()

    def show() -> None:
        if finished.wait(_QUIET_SECONDS):
            return
        while not finished.is_set():
            text = f"{activity}: {time.monotonic() - start:.0f} s"
            print(_SAVE, text, _ERASE, _RESTORE, sep="", end="", file=terminal, flush=True)
            finished.wait(1)
        print(_ERASE, end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
