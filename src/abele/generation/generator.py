"""All that one loaded model generates with: its KV cache, its engines, and the thread that runs them."""

import functools
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from abele._instances import from_first
from abele._memory import TooLarge
from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.generation.defaults import Defaults
from abele.generation.engine import Clock, Engine
from abele.generation.grammar import Grammar, Lexicon
from abele.generation.kv_cache import KVCache
from abele.generation.page_format import ENTRY_TYPES, PageFormat
from abele.generation.reply import ReplyText
from abele.generation.request import Request
from abele.generation.results import Event, Load
from abele.generation.sampler import Sampler
from abele.generation.scheduler import Scheduler
from abele.generation.settings import Settings, checked_number
from abele.generation.speculation import Speculator
from abele.generation.worker import Worker
from abele.network.network import Network
from popxl.extend import require_memory
from popxl.utils import readable

USUAL_BATCH = 16


@dataclass(frozen=True)
class Variant:
    """A network, with or without an adapter, and the tokenizer and settings that go with it."""

    network: Network
    checkpoint: Checkpoint

    @functools.cached_property
    def defaults(self) -> Defaults:
        return Defaults.of(self.checkpoint)

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(
            self.checkpoint.tokenizer, self.network.architecture.vocabulary, self.defaults.stop_tokens
        )


@dataclass(frozen=True)
class Serving:
    """The arguments of `abele.load` that only generation reads."""

    adapters: Mapping[str, Variant] = field(default_factory=dict)
    draft: Variant | None = None
    kv_cache_bytes: int | None = None
    kv_cache_bits: int | None = None
    max_batch: int = USUAL_BATCH

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_batch", checked_number("max_batch", self.max_batch, int, 1, 1024))
        if self.kv_cache_bits not in (None, *ENTRY_TYPES):
            raise AbeleError(f"The KV cache's entries can have 8, 16 or 32 bits, not {self.kv_cache_bits!r}.")
        if self.kv_cache_bytes is not None:
            size = checked_number("kv_cache_bytes", self.kv_cache_bytes, int, 1, 2**62)
            object.__setattr__(self, "kv_cache_bytes", size)


class Generator:
    """Makes requests and runs them, for any number of threads."""

    def __init__(self, base: Variant, serving: Serving, progress: Progress) -> None:
        if serving.draft:
            _check_same_tokens(base, serving.draft)
        networks = [variant.network for variant in (base, serving.draft) if variant]
        forms = [PageFormat.of(network, serving.kv_cache_bits) for network in networks]
        budget, total = serving.kv_cache_bytes, sum(form.nbytes for form in forms)
        caches = [
            KVCache(form, budget and budget * form.nbytes // total, serving.max_batch) for form in forms
        ]
        clock, self._cache = Clock(progress), caches[0]
        variants = base, *serving.adapters.values()
        self._engines = {variant.network: Engine(variant.network, self._cache, clock) for variant in variants}
        self._draft = Engine(networks[1], caches[1], clock) if serving.draft else None
        self._scheduler = Scheduler(caches, serving.max_batch, clock)
        self._worker = Worker(self._scheduler)

    def request(
        self,
        variant: Variant,
        prompt: Sequence[int],
        settings: Settings,
        on_event: Callable[[Event], object],
        shown: Collection[int] = (),
        on_logits: Callable[[np.ndarray], object] | None = None,
    ) -> Request:
        """A request that has been checked, and can be started."""
        defaults = Defaults() if on_logits else variant.defaults
        vocabulary, engine = variant.network.architecture.vocabulary, self._engines[variant.network]
        variant.network.architecture.check_tokens(settings.logit_bias or (), "logit_bias")
        settings = replace(
            settings.over(defaults.settings), max_tokens=self._length(variant, len(prompt), settings)
        )
        if settings.seed is None:
            new_seed = functools.partial(secrets.randbits, 64)
            settings = replace(
                settings, seed=from_first(new_seed) if variant.network.replicas > 1 else new_seed()
            )
        is_held = settings.json_schema is not None or settings.regex is not None
        return Request(
            engine,
            Sampler(
                prompt,
                settings,
                defaults,
                vocabulary,
                Grammar(settings, variant.lexicon) if is_held else None,
            ),
            ReplyText(variant.checkpoint.tokenizer.stream(prompt, shown), settings.stop or ()),
            settings,
            frozenset() if settings.ignore_eos else defaults.stop_tokens,
            Speculator(engine, self._draft) if settings.speculate else None,
            on_event,
            on_logits,
        )

    def start(self, requests: Iterable[Request]) -> None:
        """Queue these together."""
        self._worker.add(requests)

    def warm_up(self) -> None:
        with self._worker.turn:
            for engine in filter(None, (*self._engines.values(), self._draft)):
                engine.warm_up()

    def load(self) -> Load:
        running = self._scheduler.running.copy()
        held = sum(slot.length for request in running if (slot := request.slot))
        return Load(len(running), len(self._scheduler.waiting), held, self._cache.capacity)

    def _length(self, variant: Variant, prompt: int, settings: Settings) -> int:
        """The most tokens that a reply can have. A number that was asked for must fit in the cache."""
        room, asked, cache = variant.network.architecture.context - prompt, settings.max_tokens, self._cache
        if (needed := prompt + min(room, 1 if asked is None else asked)) > cache.capacity:
            size, what = needed * cache.token_bytes, f"A cache for {needed:,} tokens of prompt and reply"
            require_memory(size, what)
            raise TooLarge(
                f"{what} needs {readable(size)}, but the KV cache's budget holds {cache.capacity:,} tokens. "
                "Raise it with --kv-cache or kv_cache_bytes."
            )
        if asked is None:
            defaults = variant.defaults
            asked = defaults.settings.max_tokens or (
                defaults.max_length - prompt if defaults.max_length > prompt else room
            )
        return min(asked, cache.longest - prompt)


def _check_same_tokens(base: Variant, draft: Variant) -> None:
    """By a sample, since a draft that differs elsewhere is only less often right."""
    size = min(variant.network.architecture.vocabulary for variant in (base, draft))
    ours, theirs = base.checkpoint.tokenizer, draft.checkpoint.tokenizer
    sample = range(0, size, size // 200 + 1)
    if sum(ours.token_bytes(token) != theirs.token_bytes(token) for token in sample) > len(sample) // 10:
        raise AbeleError(
            f"{draft.checkpoint.name} cannot draft for {base.checkpoint.name}: their tokenizers differ."
        )
