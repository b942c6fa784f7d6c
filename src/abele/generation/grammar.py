"""Holding a reply to a JSON schema or a regular expression, through llguidance."""

import json
from collections.abc import Collection

import numpy as np

from abele.errors import AbeleError
from abele.generation.settings import Settings
from abele.text.tokenizer import Tokenizer

# Given the choice, a small model may write white space for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lexicon:
    """A vocabulary of `size` tokens as llguidance needs it, which takes a moment to make."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        # Most replies have no grammar, and need not wait for the import.
        import llguidance

        source = tokenizer.to_json()
        parsed = json.loads(source)
        known = len(parsed["model"]["vocab"]) + len(parsed["added_tokens"])
        # A model with no stop token gets one past its vocabulary, which is never drawn.
        total = max(size, known) + 1
        stops = sorted(token for token in stop_tokens if 0 <= token < size) or [total - 1]
        try:
            self.tokenizer = llguidance.LLTokenizer(source, n_vocab=total, eos_token=stops)
        except ValueError as error:
            raise AbeleError(f"This model's tokenizer cannot be held to a grammar: {error}") from error
        self.size = size


class Grammar:
    """Follows one reply through the `json_schema` or the `regex` of its settings."""

    def __init__(self, settings: Settings, lexicon: Lexicon) -> None:
        from llguidance import LLMatcher

        self._size, self._kind = lexicon.size, "JSON schema" if settings.regex is None else "regex"
        try:
            if settings.regex is None:
                source = LLMatcher.grammar_from_json_schema(dict(settings.json_schema or {}), _JSON_STYLE)  # type: ignore[arg-type]
            else:
                source = LLMatcher.grammar_from_regex(settings.regex)
        except (ValueError, TypeError, RecursionError) as error:
            raise AbeleError(f"The {self._kind} cannot be used: {error}") from error
        self._matcher = LLMatcher(lexicon.tokenizer, source, log_level=0)
        self._check()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> np.ndarray:
        """Whether each token may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("<state>")[0].strip()
            raise AbeleError(f"The {self._kind} cannot be used: {reason}")
