"""What a request gives back."""

from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np


@dataclass(frozen=True)
class Token:
    """A token's `id`, and if asked for its `logprob` and the `top` ids with theirs, likeliest first.

    Log-probabilities are the model's own, before any temperature, penalty or cut.
    """

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()

    @classmethod
    def scored(cls, token: int, logits: np.ndarray, top: int) -> Self:
        """`token`, with the `top` likeliest, by the `logits` that came before it."""
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        best = np.argpartition(-logprobs, min(top, len(logits)) - 1)[:top].tolist() if top else []
        best.sort(key=lambda other: (-logprobs[other], other))
        return cls(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in best))


@dataclass(frozen=True)
class Piece:
    """The next `tokens` of a reply, and the `text` that is now sure, which may be none."""

    text: str
    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class PromptScores:
    """The prompt's `tokens`. The first has no log-probability."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Generation:
    """A model's reply.

    Attributes:
        text: The reply, without the token or the stop string that ended it.
        tokens: How many tokens were generated, with that one.
        prompt_tokens: How many the prompt had, with the chat template's.
        finish_reason: "stop" if the reply came to its end, "length" if a limit cut it, or "cancelled".
        tokens_per_second: The speed of decoding alone.
        prompt_tokens_per_second: The speed of reading the part of the prompt that was not cached.
        kernel: The instruction set or device that multiplied by the weights, or "xla" for plain JAX.
        cached_tokens: How many of the prompt's tokens the prefix cache held.
        speculated_tokens: How many of the reply's were guessed right, and so took no step of their own.
        token_ids: The reply's tokens, without an end-of-sequence token that ended it.
        logprobs: Those tokens with their log-probabilities, if they were asked for.
        prompt_logprobs: The same for the prompt.
        end_token: The end-of-sequence token that ended the reply, if one did.
    """

    text: str
    tokens: int
    prompt_tokens: int
    finish_reason: str
    tokens_per_second: float
    prompt_tokens_per_second: float
    kernel: str
    cached_tokens: int = 0
    speculated_tokens: int = 0
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Token, ...] | None = None
    prompt_logprobs: tuple[Token, ...] | None = None
    end_token: Token | None = None


# A request gives its `PromptScores` if asked, any number of pieces, and then a `Generation` or an error.
Event: TypeAlias = PromptScores | Piece | Generation | BaseException


@dataclass(frozen=True)
class Load:
    """How many requests are `running` and `waiting`, and how many tokens of the KV cache the running hold."""

    running: int
    waiting: int
    kv_tokens: int
    kv_capacity: int
