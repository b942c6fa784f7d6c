"""Keeping Ctrl-C from landing between a run, which takes the state, and the storing of the new state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Ctrl-C, and what schedulers send before they end a job. Programs save checkpoints in their handlers.
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def deferred() -> Iterator[None]:
    """Handle a request to stop that comes during a block at its end. This takes as long as a small run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _STOPS if callable(handler := signal.getsignal(number))}
    received: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for stop, frame in received.items():
            handlers[signal.Signals(stop)](stop, frame)
