"""Keeping Ctrl-C from landing between a run, which takes the state, and the storing of the new state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from popxl._compiler.compile import Executable


def native_call(executable: Executable) -> Executable | None:
    """The C++ function behind an executable that has been called, if JAX made one.

    Python handles signals only in its own frames and after a call in its own code. So if an iterator
    calls this function, and its result is unpacked into place, no handler can run in between.
    """
    call = getattr(executable, "_call", None)
    return None if isinstance(call, FunctionType) else call


@contextmanager
def deferred() -> Iterator[None]:
    """Handle a Ctrl-C that comes during a block at its end. This takes as long as a small run."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
