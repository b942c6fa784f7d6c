"""What the sampling kernel is told about one sequence."""

import hashlib
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from abele.errors import AbeleError
from abele.generation.defaults import Defaults
from abele.generation.grammar import Grammar
from abele.generation.settings import Settings
from abele_kernels import NONE_ALLOWED, NOT_FINITE, SamplingOptions

NOT_FINITE_MESSAGE = "The model's logits are NaN or infinite. Its weights may be damaged."
# The kernel works in float32.
_TINY, _HUGE = 1e-30, 1e30


class Sampler:
    """The `options`, `seed`, `bias` and `counts` of `abele_kernels.sample_tokens`, as a reply grows.

    `settings` have the model's defaults filled in. `tokens` are the prompt's, and then the reply's.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        rules: Defaults,
        vocabulary: int,
        grammar: Grammar | None,
    ) -> None:
        self.tokens, self._start = list(prompt), len(prompt)
        self._settings, self._rules, self._vocabulary, self._grammar = settings, rules, vocabulary, grammar
        self.seed = np.frombuffer(hashlib.sha256(hex(settings.seed or 0).encode()).digest()[:8], "<i4")
        self._earliest_end = max(rules.min_length, self._start + (settings.min_tokens or 0))
        self._last = self._start + (settings.max_tokens or 0) - 1
        self._follows_words = any(len(tokens) > 1 for tokens in rules.sequence_bias)
        temperature = settings.temperature or 0
        self._options = SamplingOptions(
            min(temperature, _HUGE) if temperature >= _TINY else 0,
            min(settings.top_k or 0, vocabulary),
            settings.top_p or 1,
            settings.min_p or 0,
            min(max(settings.repetition_penalty or 1, _TINY), _HUGE),
            settings.presence_penalty or 0,
            settings.frequency_penalty or 0,
        )
        # These are made when the first token is drawn, so that a request that waits holds little.
        self._counts: np.ndarray | None = None
        self._fixed_bias: np.ndarray | None = None
        self._bias: np.ndarray | None = None

    @property
    def reach(self) -> int:
        """How many tokens can be drawn before the bias changes."""
        rules, length = self._rules, len(self.tokens)
        if self._grammar or rules.no_repeat_ngram_size or self._follows_words or length == self._start:
            return 1
        changes = self._earliest_end, self._last if rules.forced_last else 0
        return min((change - length for change in changes if change > length), default=sys.maxsize)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._grammar is not None and self._grammar.is_complete

    def prepare(self) -> None:
        """Work out the bias of the next token. This is where a grammar can fail."""
        options = self._options
        if self._fixed_bias is None:
            self._fixed_bias = self._bias_of_single_tokens()
            if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
                self._counts = np.zeros(self._vocabulary, np.int32)
                self._counts[self.tokens] = -1
        changes = list(self._changes())
        self._bias = self._fixed_bias if self._fixed_bias.size else None
        if changes or self._grammar:
            self._bias = np.zeros(self._vocabulary, np.float32) if self._bias is None else self._bias.copy()
            for tokens, value in changes:
                self._bias[[token for token in tokens if 0 <= token < self._vocabulary]] += value
            if self._grammar:
                self._bias = np.where(self._grammar.allowed(), self._bias, np.float32(-np.inf))

    def write(self, options: np.ndarray, bias: np.ndarray, counts: np.ndarray) -> None:
        """Fill a row of each of the kernel's operands. A draft model's may be of another width."""
        is_adjusted = self._bias is not None or self._counts is not None
        options[:] = self._options._replace(is_adjusted=is_adjusted)
        if is_adjusted:
            width = min(len(bias), self._vocabulary)
            bias[:width] = 0 if self._bias is None else self._bias[:width]
            counts[:width] = 0 if self._counts is None else self._counts[:width]

    def accept(self, token: int) -> None:
        """Add what the kernel drew to the reply."""
        if token == NOT_FINITE:
            raise AbeleError(NOT_FINITE_MESSAGE)
        if token == NONE_ALLOWED:
            raise AbeleError("The settings and the grammar, together, rule out every token.")
        self.tokens.append(token)
        if self._counts is not None:
            self._counts[token] = max(self._counts[token], 0) + 1
        if self._grammar:
            self._grammar.accept(token)

    def _bias_of_single_tokens(self) -> np.ndarray:
        """Empty if there is none."""
        own = [(tokens[0], value) for tokens, value in self._rules.sequence_bias.items() if len(tokens) == 1]
        entries = [*own, *(self._settings.logit_bias or {}).items()]
        bias = np.zeros(self._vocabulary if entries else 0, np.float32)
        for token, value in entries:
            if 0 <= token < self._vocabulary:
                bias[token] += value
        return bias

    def _changes(self) -> Iterable[tuple[Iterable[int], float]]:
        """Tokens whose bias depends on what has come so far, and what is added to it."""
        rules, tokens = self._rules, self.tokens
        if rules.forced_last and len(tokens) == self._last:
            yield set(range(self._vocabulary)).difference(rules.forced_last), -np.inf
        elif len(tokens) < self._earliest_end:
            yield rules.stop_tokens, -np.inf
        if rules.not_first and len(tokens) == self._start:
            yield rules.not_first, -np.inf
        for (*before, last), value in rules.sequence_bias.items() if self._follows_words else ():
            if before and tokens[-len(before) :] == before:
                yield [last], value
        if 0 < rules.no_repeat_ngram_size <= len(tokens):
            runs = np.lib.stride_tricks.sliding_window_view(tokens, rules.no_repeat_ngram_size)
            yield runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist(), -np.inf
