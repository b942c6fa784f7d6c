"""Continuous batching: which sequences are read and which take a step, in each turn."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from abele.generation.engine import CHUNK, STEP_ROWS, Clock, Engine, Feed, Stepped
from abele.generation.kv_cache import KVCache
from abele.generation.pages import Slot, shared_length
from abele.generation.programs import MOST_SEQUENCES
from abele.generation.request import Request

# A request waits for another to be read if that will cache at least this many more of its tokens.
_WORTH_WAITING = 16


class Scheduler:
    """Runs up to `max_batch` requests together. Any thread may add to `waiting`; one takes the turns.

    A turn reads one chunk of the prompts, shortest first, and takes a step for each reply. When the cache is
    full, requests wait in order, and the newest that is running gives its pages to the older ones.
    """

    def __init__(self, caches: Sequence[KVCache], max_batch: int, clock: Clock) -> None:
        self._caches, self._cache, self._max_batch, self._clock = caches, caches[0], max_batch, clock
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def take_turn(self) -> None:
        try:
            self._retire(self.waiting)
            for work in self._admit, self._prefill, self._score, self._decode:
                work()
                self._retire(self.running)
        except BaseException as error:
            # A run that fails may have destroyed the caches.
            failed, self.running = self.running, []
            for cache in self._caches:
                cache.clear()
            for request in failed:
                request.end_with(error)

    def _retire(self, requests: list[Request] | deque[Request]) -> None:
        for request in requests.copy():
            if request.is_cancelled and not request.is_finished:
                request.finish("cancelled")
            if request.is_finished:
                self._take_slot_from(request)
                requests.remove(request)
        for request in self.running[::-1]:
            if request.slot and request.slot.kind != request.engine.kind(len(request.tokens)):
                self._put_back(request)

    def _admit(self) -> None:
        while (
            self.waiting and len(self.running) < self._max_batch and not self._awaits_prefix(self.waiting[0])
        ):
            request, spare = self.waiting[0], len(self.running)
            self.running.append(request)
            self.waiting.popleft()
            request.engine.warm_up(prefill=request.unread > 0, batches=False)
            length, now = len(request.tokens), self._clock()
            slot = self._cache.pages.open(request.engine.kind(length), request.known, length, spare)
            if slot is None:
                self._put_back(request)
                return
            request.start(slot, now)

    def _awaits_prefix(self, request: Request) -> bool:
        reading = [other for other in self.running if other.unread > 0 and other.engine is request.engine]
        if not reading:
            return False
        known = request.known
        cached = self._cache.pages.cached_length(request.engine.kind(len(request.tokens)), known)
        return any(shared_length(other.known, known) >= cached + _WORTH_WAITING for other in reading)

    def _prefill(self) -> None:
        reading = sorted((request for request in self.running if request.unread > 0), key=lambda r: r.unread)
        # Replies that are under way wait for the chunk.
        feeds, room = [], reading[0].engine.chunk if reading and len(reading) == len(self.running) else CHUNK
        for request in reading[:MOST_SEQUENCES]:
            if room and request.engine is reading[0].engine:
                slot, count = _slot_of(request), min(room, request.unread)
                feeds.append(Feed(slot, request.tokens[slot.length : slot.length + count]))
                room -= count
        if feeds:
            reading[0].engine.prefill(feeds)

    def _score(self) -> None:
        """A chunk of one prompt whose logits are wanted."""
        request = next((r for r in self.running if r.is_scoring and not r.unread), None)
        for _ in range(CHUNK // STEP_ROWS):
            if request and request.is_scoring and not request.is_finished:
                end = min(request.to_score, request.scored + (1 if request.on_logits else STEP_ROWS))
                (stepped,) = request.engine.step(
                    [Feed(_slot_of(request), request.tokens[request.scored : end])]
                )
                with _failing_alone(request):
                    request.score(stepped.logits)

    def _decode(self) -> None:
        by_engine: dict[Engine, list[Request]] = {}
        for request in self.running.copy():
            if request.slot and not (request.unread or request.is_scoring) and self._has_room(request):
                with _failing_alone(request):
                    request.sampler.prepare()
                    by_engine.setdefault(request.engine, []).append(request)
        for engine, ready in by_engine.items():
            for first in range(0, len(ready), STEP_ROWS):
                self._step(engine, ready[first : first + STEP_ROWS])

    def _has_room(self, request: Request) -> bool:
        """Whether its next token has a place, which newer requests make way for."""
        while request.slot and not self._cache.pages.reserve(request.slot, len(request.tokens)):
            self._put_back(self.running[-1])
        return request.slot is not None

    def _step(self, engine: Engine, batch: Sequence[Request]) -> None:
        started, feeds = self._clock(), []
        for request in batch:
            most = self._reach(request, STEP_ROWS // len(batch)) - 1
            guesses = request.speculator.guess(request.sampler, most) if request.speculator and most else []
            feeds.append(Feed(_slot_of(request), [request.tokens[-1], *guesses], request.sampler))
        is_plain = all(len(feed.tokens) == 1 for feed in feeds)
        steps = self._steps_for(engine, batch) if is_plain else 1
        results = engine.step(feeds, steps, frozenset().union(*(request.stop_tokens for request in batch)))
        span = started, self._clock()
        for request, feed, stepped in zip(batch, feeds, results, strict=True):
            with _failing_alone(request):
                self._deliver(request, feed.tokens[1:], stepped, span)

    def _deliver(
        self, request: Request, guesses: Sequence[int], stepped: Stepped, span: tuple[float, float]
    ) -> None:
        tokens = stepped.tokens
        if guesses and request.speculator:
            right = shared_length(guesses, tokens)
            request.speculator.judge(len(guesses), right)
            tokens = tokens[: right + 1]
        self._cache.pages.truncate(_slot_of(request), len(request.tokens) + len(tokens) - 1)
        request.take(tokens, stepped.logits, bool(guesses), span)

    def _reach(self, request: Request, most: int) -> int:
        """How many tokens, up to `most`, it can draw at once. It is given room for them."""
        length = len(request.tokens)
        most = min(most, request.remaining, request.sampler.reach, request.engine.reach(length))
        return most if self._cache.pages.reserve(_slot_of(request), length + most - 1) else 1

    def _steps_for(self, engine: Engine, batch: Sequence[Request]) -> int:
        """Several steps in one run save time, but keep other requests, and a first token, waiting."""
        if len(batch) < len(self.running) or any(r.wants_logprobs or not r.generated for r in batch):
            return 1
        patience = (r.speculator.patience(len(r.tokens)) for r in batch if r.speculator)
        steps = min([max(1, engine.most_steps // len(batch)), *patience])
        return min(self._reach(request, steps) for request in batch)

    def _put_back(self, request: Request) -> None:
        """It will go on from whatever of its tokens the prefix cache still has."""
        self._take_slot_from(request)
        self.waiting.appendleft(request)
        self.running.remove(request)

    def _take_slot_from(self, request: Request) -> None:
        if request.slot:
            self._cache.pages.close(request.slot)
            request.slot = None
        if request.speculator:
            request.speculator.close()


def _slot_of(request: Request) -> Slot:
    assert request.slot
    return request.slot


@contextlib.contextmanager
def _failing_alone(request: Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        request.end_with(error)
