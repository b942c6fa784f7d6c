"""The thread that takes a scheduler's turns, for as long as it has requests."""

import atexit
import os
import threading
from collections.abc import Iterable

from abele.errors import AbeleError
from abele.generation.request import Request
from abele.generation.scheduler import Scheduler

_BUSY: set["Worker"] = set()
_first_process: list[int] = []


def refuse_after_fork() -> None:
    """Call this before any run. A fork copies XLA's state but not its threads, so a run would hang."""
    if not _first_process:
        _first_process.append(os.getpid())
    if _first_process[0] != os.getpid():
        raise AbeleError(
            "This process is a fork of one that had already run a model, and XLA's threads do not survive a "
            'fork. Use threads, or start processes with multiprocessing.get_context("spawn").'
        )


class Worker:
    """Callers only wait for events, so Ctrl-C or an error in one of them cannot interrupt a turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        # Whoever holds this may use the engines between two turns.
        self.turn = threading.Lock()

    def add(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._scheduler.waiting.extend(requests)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="abele-generation", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Cancel every request, and wait for the thread."""
        while (thread := self._thread) and thread.is_alive():
            for request in [*self._scheduler.waiting.copy(), *self._scheduler.running]:
                request.cancel()
            thread.join(0.1)

    def _run(self) -> None:
        _BUSY.add(self)
        while True:
            with self._lock:
                if not (self._scheduler.waiting or self._scheduler.running):
                    self._thread = None
                    _BUSY.discard(self)
                    return
            with self.turn:
                self._scheduler.take_turn()


@atexit.register
def _stop_all() -> None:
    """Python must not end while XLA runs."""
    for worker in _BUSY.copy():
        worker.stop()
