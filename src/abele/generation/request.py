"""One sequence, from its prompt to its last event."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from abele.errors import AbeleError
from abele.generation.engine import Engine
from abele.generation.pages import Slot
from abele.generation.reply import ReplyText
from abele.generation.results import Event, Generation, Piece, PromptScores, Token
from abele.generation.sampler import NOT_FINITE_MESSAGE, Sampler
from abele.generation.settings import Settings
from abele.generation.speculation import Speculator


class Request:
    """A reply in the making. Any thread may `cancel` it; all the rest is for the scheduler.

    `settings` have the model's defaults filled in. With `on_logits`, the prompt is read a token at a time,
    and that is given the logits after each.
    """

    def __init__(
        self,
        engine: Engine,
        sampler: Sampler,
        text: ReplyText,
        settings: Settings,
        stop_tokens: frozenset[int],
        speculator: Speculator | None,
        on_event: Callable[[Event], object],
        on_logits: Callable[[np.ndarray], object] | None = None,
    ) -> None:
        self.engine, self.sampler, self.speculator = engine, sampler, speculator
        self.tokens, self.stop_tokens, self.on_logits = sampler.tokens, stop_tokens, on_logits
        self._text, self._settings, self._on_event = text, settings, on_event
        self._prompt_length = len(self.tokens)
        self.slot: Slot | None = None
        self.is_cancelled = self.is_finished = False
        # How many tokens of the prompt have given their logits, and how many must.
        self.scored = 0
        self.to_score = len(self.tokens) if on_logits else (len(self.tokens) - 1) * self._scores_prompt
        self._prompt = [Token(self.tokens[0])]
        self._reply: list[Token] = []
        self._end_token: Token | None = None
        self._cached = self._speculated = 0
        self._started: float | None = None
        self._prompt_seconds = self._decoding_from = self._decoding_seconds = 0.0

    def cancel(self) -> None:
        """End the reply after the step that is under way, and free its slot."""
        self.is_cancelled = True

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def remaining(self) -> int:
        """How many more tokens it may have."""
        return (self._settings.max_tokens or 0) - self.generated

    @property
    def is_scoring(self) -> bool:
        return self.scored < self.to_score

    @property
    def known(self) -> Sequence[int]:
        """The tokens whose logits are not needed, so that they can be prefilled or come from the cache."""
        return self.tokens[: self.scored if self.is_scoring else -1]

    @property
    def unread(self) -> int:
        """How many of those the slot lacks."""
        return (self.scored if self.is_scoring else len(self.tokens) - 1) - (
            self.slot.length if self.slot else 0
        )

    @property
    def wants_logprobs(self) -> bool:
        return self._settings.logprobs is not None

    @property
    def _scores_prompt(self) -> bool:
        return self._settings.prompt_logprobs is not None

    def start(self, slot: Slot, now: float) -> None:
        """Take a slot, at first or after giving one up."""
        self.slot = slot
        if self._started is None:
            self._started, self._cached = now, slot.length
            self.score(np.empty(0))

    def score(self, logits: np.ndarray) -> None:
        """Take the logits after the next tokens of the prompt."""
        for row in logits:
            self.scored += 1
            if self.on_logits:
                self.on_logits(row)
            elif np.isfinite(row.max()):
                self._prompt.append(
                    Token.scored(self.tokens[self.scored], row, self._settings.prompt_logprobs or 0)
                )
            else:
                raise AbeleError(NOT_FINITE_MESSAGE)
        if not self.is_scoring:
            if self._scores_prompt:
                self._emit(PromptScores(tuple(self._prompt)))
            if not self.remaining:
                self.finish("length")

    def take(
        self, tokens: Sequence[int], logits: np.ndarray, were_guessed: bool, span: tuple[float, float]
    ) -> None:
        """Add the `tokens` that a step drew from `logits`, between the two times of `span`."""
        if not self.generated:
            self._prompt_seconds, self._decoding_from = span[1] - (self._started or 0), span[0]
        self._decoding_seconds = span[1] - self._decoding_from
        first, reason, top = len(self._reply), None, self._settings.logprobs
        for index, token in enumerate(tokens):
            self.sampler.accept(token)
            self._speculated += were_guessed and index > 0
            drawn = Token(token) if top is None else Token.scored(token, logits[index], top)
            if token in self.stop_tokens:
                self._end_token = drawn
            else:
                self._reply.append(drawn)
                self._text.push(token)
            has_ended = token in self.stop_tokens or self._text.has_stopped or self.sampler.is_complete
            if reason := "stop" if has_ended else None if self.remaining else "length":
                break
        if fresh := self._reply[first:]:
            self._emit(Piece(self._text.take(), tuple(fresh)))
        if reason:
            self.finish(reason)

    def finish(self, reason: str) -> None:
        text = self._text.finish()
        if rest := self._text.take():
            self._emit(Piece(rest, ()))
        self.end_with(
            Generation(
                text,
                self.generated,
                self._prompt_length,
                reason,
                self.generated / self._decoding_seconds if self.generated else 0.0,
                (self._prompt_length - self._cached) / self._prompt_seconds if self.generated else 0.0,
                self.engine.network.kernel,
                self._cached,
                self._speculated,
                tuple(token.id for token in self._reply),
                tuple(self._reply) if self.wants_logprobs else None,
                tuple(self._prompt) if self._scores_prompt else None,
                self._end_token,
            )
        )

    def end_with(self, last: Generation | BaseException) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._emit(last)

    def _emit(self, event: Event) -> None:
        try:
            self._on_event(event)
        except Exception:
            logging.getLogger(__name__).exception("A request's listener failed, so it is cancelled.")
            self.cancel()
