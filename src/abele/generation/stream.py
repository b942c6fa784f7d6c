"""Waiting for a request's events."""

import queue
from typing import Self

from abele._memory import refusing_too_large
from abele.generation.request import Request
from abele.generation.results import Event, Generation, Piece


class Stream:
    """An iterator over the text of a reply, as it is made. Closing it, or dropping it, cancels the reply."""

    def __init__(self, request: Request, events: "queue.SimpleQueue[Event]") -> None:
        self._request, self._events = request, events
        self._last: Generation | BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._last is None:
            event = self._events.get()
            if isinstance(event, Generation | BaseException):
                self._last = event
            elif isinstance(event, Piece) and event.text:
                return event.text
        if isinstance(self._last, BaseException):
            with refusing_too_large():
                raise self._last
        raise StopIteration

    def result(self) -> Generation:
        """Wait for the whole reply."""
        for _ in self:
            pass
        assert isinstance(self._last, Generation)
        return self._last

    def close(self) -> None:
        """Cancel what is left of the reply."""
        self._request.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    __del__ = close
