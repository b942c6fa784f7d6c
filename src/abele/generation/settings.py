"""What a request may ask of generation."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from abele._numbers import integer, real
from abele.errors import AbeleError

_MOST_STOPS = 64
# The kind of each number, and its least and greatest values.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, math.inf),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0, math.inf),
    "presence_penalty": (float, -100, 100),
    "frequency_penalty": (float, -100, 100),
    "seed": (int, 0, math.inf),
    "logprobs": (int, 0, 20),
    "prompt_logprobs": (int, 0, 20),
}
_NEVER_ZERO = "top_p", "repetition_penalty"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one reply, which are checked when they are made. None means the model's default.

    Attributes:
        max_tokens: The most tokens to generate. A reply also ends with the context.
        min_tokens: So many come before a token that ends the reply.
        temperature: What the logits are divided by. 0 always takes the likeliest token.
        top_k: Draw from so many of the likeliest tokens; 0 for all.
        top_p: Draw from the fewest of those that hold this share of the probability.
        min_p: Draw from the tokens that are at least this likely, relative to the likeliest.
        repetition_penalty: Above 1, it makes the tokens of the prompt and the reply less likely.
        presence_penalty: Is taken off the logit of each token that the reply has.
        frequency_penalty: The same, for each time that the reply has it.
        logit_bias: What is added to the logits of some tokens, by their ids.
        stop: A text or several that end the reply, and are left out of it.
        seed: Makes the reply repeatable.
        logprobs: Give each token's log-probability, and those of so many of the likeliest tokens.
        prompt_logprobs: The same for the prompt.
        json_schema: The reply is JSON that fits this schema.
        regex: The reply matches this regular expression.
        ignore_eos: Go on past the tokens that end a reply.
        speculate: Guess tokens ahead and check them together, which changes only the speed.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    ignore_eos: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_number(name, value, *limits))
        for name, checked in ("logit_bias", _checked_bias), ("stop", _checked_stops):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked(value))
        if not isinstance(self.json_schema, Mapping | None):
            raise AbeleError(f"json_schema must be a JSON object, not {type(self.json_schema).__name__}.")
        if not isinstance(self.regex, str | None):
            raise AbeleError(f"regex must be text, not {type(self.regex).__name__}.")
        if self.json_schema is not None and self.regex is not None:
            raise AbeleError("A reply can be held to a JSON schema or to a regex, but not to both.")

    def over(self, defaults: "Settings") -> "Settings":
        """These settings, with `defaults` for those that are None."""
        unset = (field.name for field in fields(self) if getattr(self, field.name) is None)
        return replace(self, **{name: getattr(defaults, name) for name in unset})


def checked_number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    """`value`, which may be one of NumPy's numbers, as a finite Python number of this `kind`."""
    is_open = name in _NEVER_ZERO
    with contextlib.suppress(AbeleError, OverflowError):
        number = integer(value, name) if kind is int else real(value, name)
        if least <= number <= most and number != math.inf and not (is_open and number == least):
            return number
    lower = f"above {least}" if is_open else f"at least {least}"
    bounds = lower if most == math.inf else f"{lower} and at most {most}"
    flag = f" ({name.replace('_', '-')})" if name in ("top_k", "top_p", "min_p") else ""
    raise AbeleError(f"{name}{flag} must be a {'whole ' * (kind is int)}number, {bounds}, not {value!r}.")


def _checked_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise AbeleError(f"logit_bias must map token ids to numbers, and not be {type(bias).__name__}.")
    return {
        checked_number("A token of logit_bias", token, int, 0, math.inf): (
            -math.inf if value == -math.inf else checked_number("A logit_bias", value, float, -1e30, 1e30)
        )
        for token, value in bias.items()
    }


def _checked_stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not (isinstance(stops, Sequence) and all(isinstance(text, str) and text for text in stops)):
        raise AbeleError("stop must be a text that is not empty, or a list of them.")
    if len(stops) > _MOST_STOPS:
        raise AbeleError(f"stop can have at most {_MOST_STOPS} texts, not {len(stops)}.")
    return tuple(stops)
