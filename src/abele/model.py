"""A loaded language model."""

import operator
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from abele._memory import refusing_too_large
from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.evaluation import Evaluation, WindowPass, evaluate
from abele.generation.generator import Generator, Serving, Variant
from abele.generation.request import Request
from abele.generation.results import Event, Generation, Load
from abele.generation.settings import Settings
from abele.generation.stream import Stream
from abele.generation.worker import refuse_after_fork
from abele.network.network import Network
from abele.text.messages import Message
from abele.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Message]


class Model:
    """What `abele.load` returns. It compiles on first use, and several threads can share it."""

    def __init__(
        self, network: Network, checkpoint: Checkpoint, progress: Progress, serving: Serving | None = None
    ) -> None:
        self._network, self._progress = network, progress
        self._base, self._serving = Variant(network, checkpoint), serving or Serving()
        self._window_pass = WindowPass(network, progress)
        self._lock = threading.Lock()
        self._started: Generator | None = None

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._network.architecture.context

    @property
    def vocabulary(self) -> int:
        """How many logits it gives for each token."""
        return self._network.architecture.vocabulary

    @property
    def tokenizer(self) -> Tokenizer:
        """Its tokenizer and chat template."""
        return self.tokenizer_of(None)

    @property
    def adapter_names(self) -> tuple[str, ...]:
        """The adapters that a request can choose."""
        return tuple(self._serving.adapters)

    def tokenizer_of(self, adapter: str | None) -> Tokenizer:
        """The tokenizer and chat template that go with one of those."""
        return self._variant(adapter).checkpoint.tokenizer

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        on_text: Callable[[str], object] | None = None,
        adapter: str | None = None,
        **settings: Any,
    ) -> Generation: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, adapter: str | None = None, **settings: Any
    ) -> list[Generation]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        on_text: Callable[[str], object] | None = None,
        adapter: str | None = None,
        **settings: Any,
    ) -> Generation | list[Generation]:
        """Reply to a user's text, or to a conversation of `{"role": ..., "content": ...}` messages.

        A list of texts or of conversations gives a list of replies, which are made together. A model that has
        no chat template continues the text. `on_text` is given each piece of the reply as it is made.
        `settings` are those of `abele.Settings`, and `adapter` is one of `adapter_names`.
        """
        is_list = (
            isinstance(prompt, list | tuple)
            and prompt
            and all(isinstance(p, str | list | tuple) for p in prompt)
        )
        if is_list and on_text:
            raise AbeleError("on_text takes the reply to one prompt. For several, call stream for each.")
        streams = self._streams(prompt if is_list else [prompt], adapter, settings)
        try:
            if on_text:
                for text in streams[0]:
                    on_text(text)
            replies = [stream.result() for stream in streams]
        finally:
            for stream in streams:
                stream.close()
        return replies if is_list else replies[0]

    def stream(self, prompt: Prompt, *, adapter: str | None = None, **settings: Any) -> Stream:
        """As `generate`, but an iterator over the pieces of the text, whose `result()` is the whole reply."""
        return self._streams([prompt], adapter, settings)[0]

    @refusing_too_large()
    def submit(
        self,
        prompt: Iterable[int],
        settings: Settings,
        on_event: Callable[[Event], object],
        *,
        shown: Collection[int] = (),
        adapter: str | None = None,
    ) -> Request:
        """Start to continue these tokens, without waiting. The result can be `cancel`led.

        `on_event` is called in the thread that generates, so it must return at once. It is given the prompt's
        scores if they were asked for, then pieces of the reply, and last a `Generation` or an exception.
        Of the special tokens, the text has only those that are `shown`.
        """
        tokens = self._checked(prompt, "prompt", room=int(settings.max_tokens != 0))
        request = self._generator.request(self._variant(adapter), tokens, settings, on_event, shown)
        self._generator.start([request])
        return request

    @refusing_too_large()
    def warm_up(self) -> None:
        """Compile every program now, and check the model's own settings, so that no request has to."""
        for variant in self._base, *self._serving.adapters.values():
            _ = variant.defaults
        self._generator.warm_up()

    def load(self) -> Load:
        """How busy it is."""
        return self._generator.load()

    @refusing_too_large()
    def evaluate(
        self,
        text: str,
        *,
        context: int | None = None,
        windows: int | None = None,
        reference: "Model | None" = None,
    ) -> Evaluation:
        """Judge the model on up to `windows` consecutive windows of `text`, each of `context` tokens.

        No special tokens are added. By default a window has 512 tokens, or the model's context if less.
        With a `reference`, such as the float model, it also says how far the predictions are from its.
        """
        refuse_after_fork()
        theirs = reference._window_pass if reference else None
        return evaluate(self._window_pass, self.tokenizer, text, context, windows, self._progress, theirs)

    @refusing_too_large()
    def logits(self, tokens: Iterable[int], *, cache: bool = False) -> np.ndarray:
        """The float32 logits `(len(tokens), vocabulary)` of the token after each of `tokens`.

        They come from one pass, which is compiled for this length, or with `cache` from a step for each.
        """
        refuse_after_fork()
        tokens = self._checked(tokens, "input", room=0)
        if not cache:
            return self._window_pass(tokens)
        rows: list[np.ndarray] = []
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        request = self._generator.request(
            self._base, tokens, Settings(max_tokens=0), events.put, (), rows.append
        )
        with Stream(request, events) as stream:
            self._generator.start([request])
            stream.result()
        return np.stack(rows)

    @property
    def _generator(self) -> Generator:
        refuse_after_fork()
        with self._lock:
            self._started = self._started or Generator(self._base, self._serving, self._progress)
            return self._started

    @refusing_too_large()
    def _streams(self, prompts: Iterable[Any], adapter: str | None, given: dict[str, Any]) -> list[Stream]:
        """None starts unless all are sound."""
        settings, variant, requests, streams = Settings(**given), self._variant(adapter), [], []
        if settings.max_tokens == 0 and settings.prompt_logprobs is None:
            raise AbeleError("At least one token must be generated, not 0.")
        for prompt in prompts:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = variant.checkpoint.tokenizer.encode_chat(messages, context=self.context)
            events: queue.SimpleQueue[Event] = queue.SimpleQueue()
            requests.append(
                self._generator.request(
                    variant, self._checked(tokens, "prompt", room=1), settings, events.put
                )
            )
            streams.append(Stream(requests[-1], events))
        self._generator.start(requests)
        return streams

    def _variant(self, adapter: str | None) -> Variant:
        if adapter is not None and adapter not in self._serving.adapters:
            raise AbeleError(
                f"There is no adapter {adapter!r}. Those that were loaded are {list(self.adapter_names)}."
            )
        return self._base if adapter is None else self._serving.adapters[adapter]

    def _checked(self, given: Iterable[int], role: str, room: int) -> list[int]:
        try:
            tokens = [operator.index(token) for token in given]
        except TypeError as error:
            raise AbeleError(f"The {role} must be a list of token ids: {error}.") from error
        if not tokens:
            raise AbeleError(f"The {role} is empty.")
        if len(tokens) + room > self.context:
            raise AbeleError(
                f"The {role} is too long: it has {len(tokens)} tokens, and the model's context of "
                f"{self.context} allows {self.context - room}."
            )
        self._network.architecture.check_tokens(tokens, role)
        return tokens
