"""A job's replies on their way from the thread that generates to the event loop."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from starlette.types import Receive

from abele.generation.request import Request
from abele.generation.results import Event, Generation, Piece, PromptScores
from abele.model import Model
from abele.server.errors import ApiError, as_api_error
from abele.server.job import Job
from abele.server.metrics import Metrics


class Queue:
    """Counts the replies that run or wait, up to a `limit`. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self.limit, self._taken = limit, 0

    def enter(self, count: int) -> None:
        if self._taken + count > self.limit:
            message = f"The server is busy: it takes at most {self.limit} replies at once. Try again soon."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._taken += count

    def leave(self, count: int) -> None:
        self._taken -= count


class Run:
    """The replies of one `job`. Each holds a place in the `queue` until the model is done with it."""

    def __init__(self, job: Job, streams: bool, queue: Queue, metrics: Metrics) -> None:
        self._job, self._streams, self._queue, self._metrics = job, streams, queue, metrics
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()
        self._count = len(job.prompts) * job.copies
        self._requests: list[Request] = []
        self._has_begun = [False] * self._count
        self._ended = 0
        self._started = time.monotonic()
        self._watcher: asyncio.Task[None] | None = None

    async def start(self, model: Model, adapter: str | None, receive: Receive) -> None:
        """Submit all the replies or none, and cancel them if `receive` says that the client has gone."""
        self._queue.enter(self._count)
        try:
            await asyncio.to_thread(self._submit, model, adapter)
        except BaseException:
            self._queue.leave(self._count - len(self._requests))
            self.cancel()
            raise
        if self._ended < self._count:
            self._watcher = asyncio.create_task(self._watch(receive))

    def cancel(self) -> None:
        for request in self._requests:
            request.cancel()
        # They refer back to this run.
        self._requests = []

    async def batches(self) -> AsyncIterator[list[tuple[int, PromptScores | Piece | Generation]]]:
        """The events that have come, each with its reply's index. One that fails ends the others."""
        left = self._count
        try:
            while left:
                arrived = [await self._events.get()]
                arrived += [self._events.get_nowait() for _ in range(self._events.qsize())]
                batch = []
                for index, event in arrived:
                    if isinstance(event, BaseException):
                        raise as_api_error(event, status=500)
                    left -= isinstance(event, Generation)
                    batch.append((index, event))
                yield batch
        finally:
            self.cancel()

    def _submit(self, model: Model, adapter: str | None) -> None:
        job, seed = self._job, self._job.settings.seed
        for index in range(self._count):
            prompt, copy = divmod(index, job.copies)
            settings = job.settings if seed is None else replace(job.settings, seed=seed + copy)
            listener = functools.partial(self._hand_over, index)
            request = model.submit(job.prompts[prompt], settings, listener, shown=job.shown, adapter=adapter)
            self._requests.append(request)

    def _hand_over(self, index: int, event: Event) -> None:
        """Runs in the thread that generates, which should not wake the loop for pieces that nobody reads."""
        is_first = isinstance(event, Piece) and not self._has_begun[index]
        self._has_begun[index] |= is_first
        if is_first or self._streams or isinstance(event, Generation | BaseException):
            # The loop is closed if the server was stopped by force.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._arrive, index, event, is_first)

    def _arrive(self, index: int, event: Event, is_first: bool) -> None:
        self._events.put_nowait((index, event))
        if is_first:
            self._metrics.first_token.add(time.monotonic() - self._started)
        if isinstance(event, Generation | BaseException):
            self._metrics.duration.add(time.monotonic() - self._started)
            self._metrics.count(event)
            self._queue.leave(1)
            self._ended += 1
            if self._watcher and self._ended == self._count:
                self._watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.cancel()
