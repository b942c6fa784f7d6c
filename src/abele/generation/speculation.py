"""Guessing a sequence's next tokens, so that one step can check several.

A step draws the token after each guess just as plain decoding would, with the noise of that position, and
a guess counts only if it is the token that was drawn before it. So guesses change only the speed.
"""

import itertools
import sys
from collections.abc import Sequence

from abele.generation.engine import CHUNK, Engine, Feed
from abele.generation.pages import Slot
from abele.generation.sampler import Sampler

# How many tokens must have repeated before a guess: after one that paid, at first, and at most.
_SHORTEST_MATCH, _FIRST_MATCH, _LONGEST_MATCH = 3, 12, 32
# In plain steps: what any guessing adds to the step that checks it, and what each guess adds.
_CHECK_COST, _ROW_COST = 0.4, 0.15
# How many steps a draft model may lose before it rests.
_MOST_CREDIT = 5.0
_LONGEST_REST = 256


class NgramGuesser:
    """Guesses that tokens which repeat earlier ones go on as those did. Bad guesses make it wary."""

    def __init__(self) -> None:
        # A character for each token, since Python searches text quickly.
        self._text = ""
        self._needed = _FIRST_MATCH
        self._paid_at: int | None = None

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text, matched, source = self._text, 0, 0
        for length in range(self._needed, max(self._needed, most) + 1):
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found < 0:
                break
            matched, source = length, found + length
        # The match may overlap its source, as in a loop.
        return [tokens[source + i % (len(tokens) - source)] for i in range(min(most, matched))]

    def judge(self, guessed: int, right: int) -> None:
        if right > _CHECK_COST + _ROW_COST * guessed:
            self._needed, self._paid_at = _SHORTEST_MATCH, len(self._text) + right
        else:
            self._needed = min(2 * self._needed, _LONGEST_MATCH)

    def patience(self, length: int) -> int:
        """How many plain steps may pass before it looks again. A copy often goes on after a small change."""
        return sys.maxsize if self._paid_at is None else max(2, (length - self._paid_at) // 2)


class DraftGuesser:
    """Guesses with a smaller model, which draws with the same noise. It rests while it fails."""

    def __init__(self, engine: Engine, target: Engine) -> None:
        self._engine, self._vocabulary = engine, target.network.architecture.vocabulary
        self._cost = _ROW_COST + engine.network.weight_bytes / target.network.weight_bytes
        self._slot: Slot | None = None
        self._written: list[int] = []
        self._count, self._credit = 3, _MOST_CREDIT
        self._length, self._rest, self._wakes_at = 0, 16, 0

    def guess(self, sampler: Sampler, most: int) -> list[int]:
        tokens, engine = sampler.tokens, self._engine
        self._length, count = len(tokens), min(most, self._count, engine.reach(len(tokens)))
        if count < 1 or len(tokens) < self._wakes_at or not (slot := self._slot_for(tokens, count)):
            return []
        # One chunk at a time, so that other sequences do not wait for a long prompt.
        if unread := tokens[slot.length : -1][:CHUNK]:
            (engine.prefill if len(unread) > 1 else engine.step)([Feed(slot, unread)])
        if slot.length < len(tokens) - 1:
            return []
        (stepped,) = engine.step([Feed(slot, tokens[-1:], sampler)], count)
        # Another slot could share the guesses' pages before they are checked.
        engine.cache.pages.truncate(slot, len(tokens))
        self._written = stepped.tokens[:-1]
        return list(itertools.takewhile(lambda token: 0 <= token < self._vocabulary, stepped.tokens))

    def judge(self, guessed: int, right: int) -> None:
        if self._slot:
            self._engine.cache.pages.append(self._slot, self._written[:right])
        self._count = self._count + 2 if right == self._count else max(2, (self._count + right + 1) // 2)
        self._credit = min(self._credit + right - _CHECK_COST - self._cost * guessed, _MOST_CREDIT)
        if self._credit < 0:
            self._credit, self._wakes_at = 1, self._length + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST)

    def patience(self, length: int) -> int:
        return max(1, self._wakes_at - length)

    def close(self) -> None:
        if self._slot:
            self._engine.cache.pages.close(self._slot)
        self._slot = None

    def _slot_for(self, tokens: Sequence[int], count: int) -> Slot | None:
        pages, kind, length = (
            self._engine.cache.pages,
            self._engine.kind(len(tokens)),
            len(tokens) + count - 1,
        )
        if self._slot and not (self._slot.kind == kind and pages.reserve(self._slot, length)):
            self.close()
        self._slot = self._slot or pages.open(kind, tokens[:-1], length)
        return self._slot


class Speculator:
    """One sequence's guesses: from its own n-grams where they repeat, and otherwise from a `draft` model."""

    def __init__(self, target: Engine, draft: Engine | None) -> None:
        self._ngrams, self._draft = NgramGuesser(), DraftGuesser(draft, target) if draft else None
        self._last: NgramGuesser | DraftGuesser = self._ngrams

    def guess(self, sampler: Sampler, most: int) -> list[int]:
        """Up to `most` tokens to follow those of `sampler`."""
        guesses, self._last = self._ngrams.guess(sampler.tokens, most), self._ngrams
        if guesses or not self._draft:
            return guesses
        self._last = self._draft
        return self._draft.guess(sampler, most)

    def judge(self, guessed: int, right: int) -> None:
        """Take note that the first `right` of the last `guessed` tokens were right."""
        if guessed:
            self._last.judge(guessed, right)

    def patience(self, length: int) -> int:
        """How many plain steps may be taken before the next call of `guess`."""
        return min(guesser.patience(length) for guesser in (self._ngrams, self._draft) if guesser)

    def close(self) -> None:
        """Give up the draft model's pages."""
        if self._draft:
            self._draft.close()
