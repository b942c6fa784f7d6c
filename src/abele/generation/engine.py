"""Running one network over the KV cache: `prefill` reads prompts, and `step` draws tokens."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from abele._progress import Progress
from abele.generation.kv_cache import KVCache
from abele.generation.pages import Slot
from abele.generation.programs import MOST_STEPS, MOST_STOPS, Program, prefill_program, step_program
from abele.generation.sampler import Sampler
from abele.network.network import Network
from abele_kernels import kernel_name

# The tokens that one call takes. Padding costs little, so few sizes are compiled, each when it is first used.
# A chunk is whole tiles of the kernels. Each expert sees only some of its tokens, so it is then longer.
CHUNK, _CHUNK_WITH_EXPERTS = 96, 288
# These multiply so fast that unpacking the weights for each chunk shows.
_CHUNK_BY_KERNEL = {"avx512": 192}
STEP_ROWS = 16
# A run takes as many steps as read this many bytes of weights, so that text still flows.
_BYTES_A_RUN = 2**31

_Key: TypeAlias = tuple[Callable[[Network, KVCache, int], Program], int]
_STEP, _BATCHED_STEP = (step_program, 1), (step_program, STEP_ROWS)


class Clock:
    """Seconds, without those spent compiling."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self._lost = progress, 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self._lost

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        stopped_at = self()
        try:
            yield
        finally:
            self._lost = time.perf_counter() - stopped_at


@dataclass(frozen=True)
class Kind:
    """All but the tokens that keys and values depend on. `is_long` is past LongRoPE's switch."""

    network: Network
    is_long: bool


@dataclass(frozen=True)
class Feed:
    """The next `tokens` of a slot, which has room for them. A `sampler` knows of the first, but no others."""

    slot: Slot
    tokens: Sequence[int]
    sampler: Sampler | None = None


@dataclass(frozen=True)
class Stepped:
    """The `tokens` that were drawn for a feed, and the last step's `logits` for each token fed."""

    tokens: list[int]
    logits: np.ndarray


class Engine:
    """Its programs share the network's weights and the `cache`. One thread at a time may use it."""

    def __init__(self, network: Network, cache: KVCache, clock: Clock) -> None:
        self.network, self.cache, self._clock = network, cache, clock
        self.most_steps = min(MOST_STEPS, _BYTES_A_RUN // network.weight_bytes + 1)
        has_experts = any(spec.experts > 1 for spec in network.architecture.weights.values())
        self.chunk = _CHUNK_WITH_EXPERTS if has_experts else _CHUNK_BY_KERNEL.get(kernel_name(()), CHUNK)
        self._programs: dict[_Key, Program] = {}

    def kind(self, length: int) -> Kind:
        """That of the slot of a sequence of `length` tokens."""
        switch = self.network.architecture.rope_switch
        return Kind(self.network, switch is not None and length > switch)

    def reach(self, length: int) -> int:
        """How many tokens in a row can be fed, from the last of `length` on, before its slot is of no use."""
        switch, longest = self.network.architecture.rope_switch or 0, self.cache.longest
        return (min(switch, longest) if length <= switch else longest) - length + 1

    def prefill(self, feeds: Sequence[Feed]) -> None:
        """Put up to `chunk` tokens into the cache."""
        program = self._program((prefill_program, self.chunk))
        self._place(program, feeds)
        program.run()
        for feed in feeds:
            self.cache.pages.append(feed.slot, feed.tokens)

    def step(self, feeds: Sequence[Feed], steps: int = 1, stops: Collection[int] = ()) -> list[Stepped]:
        """Put up to `STEP_ROWS` tokens into the cache, and draw the token after each.

        If each feed has one token, it can go on with those that it draws, for up to `steps` in all. It ends
        early when it draws one of `stops`.
        """
        program = self._program(_STEP if sum(len(feed.tokens) for feed in feeds) == 1 else _BATCHED_STEP)
        arrays, spans = program.arrays, self._place(program, feeds)
        arrays["limit"][()], arrays["stops"][:], arrays["recent"][:], arrays["options"][:] = steps, -1, -1, 0
        known = [token for token in stops if token < self.network.architecture.vocabulary][:MOST_STOPS]
        arrays["stops"][: len(known)] = known
        for feed, span in zip(feeds, spans, strict=True):
            for guessed, row in enumerate(range(span.start, span.stop)) if feed.sampler else ():
                assert feed.sampler
                feed.sampler.write(arrays["options"][row], arrays["bias"][row], arrays["counts"][row])
                arrays["seeds"][row] = feed.sampler.seed
                arrays["recent"][row, :guessed] = feed.tokens[1 : guessed + 1]
        drawn, done, logits = program.run()
        results = [Stepped(drawn[span, :done].ravel().tolist(), logits[span]) for span in spans]
        for feed, result in zip(feeds, results, strict=True):
            self.cache.pages.append(feed.slot, [*feed.tokens, *result.tokens[: done - 1]])
        return results

    def warm_up(self, *, prefill: bool = True, batches: bool = True) -> None:
        """Compile the step for one token, and what else is asked for."""
        self._compile([_STEP, *[(prefill_program, self.chunk)] * prefill, *[_BATCHED_STEP] * batches])

    def _program(self, key: _Key) -> Program:
        self._compile([key])
        return self._programs[key]

    def _compile(self, keys: Sequence[_Key]) -> None:
        if not (missing := [key for key in keys if key not in self._programs]):
            return
        # Instances that share a model make their sessions in one order, and a pool ends with the main thread.
        is_parallel = self.network.replicas == 1 and threading.main_thread().is_alive()
        with self._clock.stopped(), ThreadPoolExecutor(2) as pool:
            # A later one may be compiled in the middle of a line of text.
            if not self._programs:
                self._clock.progress("Compiling", None)
            mapped = pool.map if is_parallel else map
            programs = mapped(lambda key: key[0](self.network, self.cache, key[1]), missing)
            self._programs.update(zip(missing, programs, strict=True))
            if _STEP in missing:
                self._read_weights()

    def _read_weights(self) -> None:
        """Brings mapped weights into memory, so that no prompt is timed with that."""
        pages = self.cache.pages
        if slot := pages.open(self.kind(1), (), 1):
            self.step([Feed(slot, [0])])
            pages.truncate(slot, 0)
            pages.close(slot)

    def _place(self, program: Program, feeds: Sequence[Feed]) -> list[slice]:
        """Write each feed's tokens and their places, and give its rows."""
        arrays, spans, row = program.arrays, [], 0
        arrays["slots"][:] = -1
        for number, feed in enumerate(feeds):
            slot, span = feed.slot, slice(row, row := row + len(feed.tokens))
            assert isinstance(slot.kind, Kind)
            arrays["table"][number, : len(slot.pages)] = slot.page_indices
            arrays["tokens"][span], arrays["slots"][span] = feed.tokens, number
            arrays["positions"][span] = range(slot.length, slot.length + len(feed.tokens))
            arrays["lengths"][span] = self.network.architecture.context if slot.kind.is_long else 0
            spans.append(span)
        return spans
