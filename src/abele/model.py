"""A loaded language model."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from abele._instances import from_first
from abele._memory import refusing_too_large
from abele._progress import Progress
from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.evaluation import Evaluation, WindowPass, evaluate
from abele.generation.decoder import Decoder
from abele.generation.sampling import Sampler
from abele.network.network import Network
from abele.text.tokenizer import Message
from abele_kernels import kernel_name
from popxl.extend import require_memory

# Each capacity is a program to compile, so they are powers of two from here.
_SMALLEST_CAPACITY = 2048


@dataclass(frozen=True)
class Generation:
    """A model's reply.

    Attributes:
        text: The reply, without the token that ended it.
        tokens: How many tokens were generated, with that one.
        prompt_tokens: How many the prompt had, with the chat template's.
        finish_reason: "stop" if the model ended the reply, or "length" if a limit did.
        tokens_per_second: The speed of decoding alone.
        prompt_tokens_per_second: The speed of reading the part of the prompt that was not cached.
        kernel: The instruction set or device that multiplied by the quantised weights.
    """

    text: str
    tokens: int
    prompt_tokens: int
    finish_reason: str
    tokens_per_second: float
    prompt_tokens_per_second: float
    kernel: str


class Model:
    """What `abele.load` returns. It compiles on first use, and serves one thread at a time."""

    def __init__(self, network: Network, checkpoint: Checkpoint, progress: Progress) -> None:
        self._network, self._tokenizer, self._progress = network, checkpoint.tokenizer, progress
        self._decoder: Decoder | None = None
        self._window_pass = WindowPass(network, progress)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._network.architecture.context

    @refusing_too_large()
    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        max_tokens: int = 256,
        temperature: float = 0.7,
        top_p: float = 1.0,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Reply to a user's text, or to a conversation of `{"role": ..., "content": ...}` messages.

        A model that has no chat template continues the text. A `temperature` of 0 always takes the
        likeliest token. `on_text` is given each piece of the reply as it is made.
        """
        sample = Sampler(temperature, top_p, seed)
        if max_tokens < 1:
            raise AbeleError(f"At least one token must be generated, not {max_tokens}.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokens = self._checked(self._tokenizer.encode_chat(messages, context=self.context), "prompt", room=1)
        max_tokens = min(max_tokens, self.context - len(tokens))
        decoder = self._decoder_for(len(tokens) + max_tokens)
        stops, text_of = self._tokenizer.stop_tokens, self._tokenizer.stream(tokens).push

        unread = tokens[decoder.restart(tokens) :]
        started = time.perf_counter()
        logits = decoder.append(unread)
        prompt_read = time.perf_counter()
        reply: list[int] = []
        shown = ""
        for token in self._drawn(decoder, logits, sample, max_tokens):
            if token not in stops:
                reply.append(token)
                if on_text and (piece := text_of(token)):
                    shown += piece
                    on_text(piece)
        finished = time.perf_counter()

        text = self._tokenizer.decode(reply, tokens)
        if on_text and text[len(shown) :]:
            on_text(text[len(shown) :])
        generated = len(decoder.tokens) - len(tokens)
        return Generation(
            text,
            generated,
            len(tokens),
            "stop" if token in stops else "length",
            generated / (finished - prompt_read),
            len(unread) / (prompt_read - started),
            kernel_name() if self._network.is_quantised else "xla",
        )

    @refusing_too_large()
    def evaluate(self, text: str, *, context: int | None = None, windows: int | None = None) -> Evaluation:
        """Judge the model on up to `windows` consecutive windows of `text`, each of `context` tokens.

        No special tokens are added. By default a window has 512 tokens, or the model's context if less.
        """
        return evaluate(self._window_pass, self._tokenizer, text, context, windows, self._progress)

    @refusing_too_large()
    def logits(self, tokens: Iterable[int], *, cache: bool = False) -> np.ndarray:
        """The float32 logits `(len(tokens), vocabulary)` of the token after each of `tokens`.

        They come from one pass, which is compiled for this length, or with `cache` from a step for each.
        """
        tokens = self._checked([int(token) for token in tokens], "input", room=0)
        if cache:
            decoder = self._decoder_for(len(tokens))
            decoder.restart(tokens[:1])
            return np.stack([decoder.append([token]) for token in tokens])
        return self._window_pass(tokens)

    def _drawn(self, decoder: Decoder, logits: np.ndarray, sample: Sampler, most: int) -> Iterator[int]:
        """The tokens that follow. The last is cached too, for the next turn of a conversation."""
        end = len(decoder.tokens) + most
        while (known := len(decoder.tokens)) < end:
            # Instances that share the model must take the same token.
            draw = partial(sample, logits)
            logits = decoder.append([from_first(draw) if self._network.replicas > 1 else draw()])
            yield from decoder.tokens[known:]
            if decoder.tokens[-1] in self._tokenizer.stop_tokens:
                return

    def _checked(self, tokens: list[int], role: str, room: int) -> list[int]:
        if not tokens:
            raise AbeleError(f"The {role} is empty.")
        if len(tokens) + room > self.context:
            raise AbeleError(
                f"The {role} is too long: it has {len(tokens)} tokens, and the model's context of "
                f"{self.context} allows {self.context - room}."
            )
        self._network.architecture.check_tokens(tokens, role)
        return tokens

    def _decoder_for(self, length: int) -> Decoder:
        if self._decoder is None or self._decoder.capacity < length:
            # Frees the old cache before the new one is made.
            self._decoder = None
            capacity = min(self.context, max(_SMALLEST_CAPACITY, 1 << (length - 1).bit_length()))
            network, size = self._network, self._network.architecture
            # A key and a value, of at least two bytes.
            token_bytes = 4 * size.layers * network.kv_heads * size.head_width
            require_memory(capacity * token_bytes, f"A cache for {capacity:,} tokens of prompt and reply")
            self._progress("Compiling", None)
            self._decoder = Decoder(network, capacity)
        return self._decoder
