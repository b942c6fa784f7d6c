"""How a model asks to be run, in generation_config.json or, if it has none, in config.json.

Each key that transformers reads is honoured here or is in `_ONLY`, but for those that cannot change a reply:
its caches, compilation, outputs and assisted decoding, the settings of a beam search that is off, the ids of
padding and of the first token, `renormalize_logits`, and `remove_invalid_values`, since NaN is an error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from abele.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint
from abele.errors import AbeleError
from abele.generation.settings import Settings, checked_number

_USUAL_TEMPERATURE = 0.7
# Older releases of transformers wrote their own default into every file.
_UNSET_MAX_LENGTH = 20
_SETTINGS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}
# The value, beside null, that turns each of these off.
_ONLY: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "force_bos_token_to_be_generated"), False),
    **dict.fromkeys(("max_time", "dola_layers", "constraints", "force_words_ids", "forced_bos_token_id")),
    **dict.fromkeys(("watermarking_config", "exponential_decay_length_penalty", "assistant_ensemble_weight")),
}
_ONLY_IF_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclass(frozen=True)
class Defaults:
    """A model's own `settings`, and the rules that only its files can set.

    Attributes:
        stop_tokens: Those that end a reply.
        min_length: As `min_tokens`, but with the prompt's.
        max_length: As `max_tokens`, but with the prompt's; 0 for none.
        sequence_bias: What is added to the logit of each sequence's last token, after the others.
        not_first: Tokens that cannot start a reply.
        forced_last: The tokens that a reply which reaches `max_tokens` must end with, if any.
        no_repeat_ngram_size: No run of so many tokens comes twice; 0 for no such rule.
    """

    settings: Settings = field(default_factory=Settings)
    stop_tokens: frozenset[int] = frozenset()
    min_length: int = 0
    max_length: int = 0
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    not_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()
    no_repeat_ngram_size: int = 0

    @classmethod
    def of(cls, model: Checkpoint) -> Self:
        """Raises `AbeleError` if the model asks for what cannot be done."""
        generation, config = model.parsed(GENERATION_CONFIG), model.parsed(CONFIG) or {}
        return cls.read(generation, config, model.tokenizer.eos_token_id, model.name)

    @classmethod
    def read(
        cls,
        generation: Mapping[str, Any] | None,
        config: Mapping[str, Any],
        tokenizer_eos: int | None,
        name: str,
    ) -> Self:
        """From the two files of the model called `name`, and its tokenizer's end of a text."""
        config = _flat(config)
        own = config if generation is None else _flat(generation)
        try:
            return cls._from(own, _stop_tokens(own, config, tokenizer_eos))
        except AbeleError as error:
            file = "config.json" if generation is None else "generation_config.json"
            raise AbeleError(f"In {file} of {name}: {error}") from error

    @classmethod
    def _from(cls, own: Mapping[str, Any], stops: frozenset[int]) -> Self:
        samples = own.get("do_sample")
        if not isinstance(samples, bool | None):
            raise AbeleError(f"do_sample must be true or false, not {samples!r}.")
        for key, off in (_ONLY if samples is False else _ONLY | _ONLY_IF_SAMPLING).items():
            if own.get(key, off) != off:
                raise AbeleError(f"{key} is {own[key]!r}, which is not supported. Remove it to go without.")
        given = {name: own[key] for key, name in _SETTINGS.items() if key in own}
        given.setdefault("temperature", 1.0 if samples else _USUAL_TEMPERATURE)
        if samples is False:
            given["temperature"] = 0

        def count(key: str) -> int:
            return checked_number(key, own.get(key, 0), int, 0, math.inf)

        return cls(
            Settings(**given),
            stops,
            count("min_length"),
            0 if count("max_length") == _UNSET_MAX_LENGTH else count("max_length"),
            _sequence_bias(own, stops),
            _tokens("begin_suppress_tokens", own.get("begin_suppress_tokens", [])),
            _tokens("forced_eos_token_id", own.get("forced_eos_token_id", [])),
            count("no_repeat_ngram_size"),
        )


def stop_tokens_of(model: Checkpoint) -> frozenset[int]:
    """The tokens that end a reply, whatever else the model asks for."""
    generation, config = (_flat(model.parsed(file) or {}) for file in (GENERATION_CONFIG, CONFIG))
    return _stop_tokens(generation, config, model.tokenizer.eos_token_id)


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, and with the settings of a model's text side."""
    inner = _flat(values["text_config"]) if isinstance(values.get("text_config"), dict) else {}
    return inner | {key: value for key, value in values.items() if value is not None}


def _tokens(key: str, value: Any) -> tuple[int, ...]:
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise AbeleError(f"{key} must be an int or a list of them, not {value!r}.")
    return tuple(tokens)


def _stop_tokens(
    own: Mapping[str, Any], config: Mapping[str, Any], tokenizer_eos: int | None
) -> frozenset[int]:
    """The tokenizer's counts too, since fine-tuning teaches it, unless `own` has replaced that very token."""
    replaced = _tokens("eos_token_id", config.get("eos_token_id", []))
    stops = frozenset(_tokens("eos_token_id", own["eos_token_id"]) if "eos_token_id" in own else replaced)
    return stops if tokenizer_eos is None or tokenizer_eos in replaced else stops | {tokenizer_eos}


def _sequence_bias(own: Mapping[str, Any], stops: frozenset[int]) -> dict[tuple[int, ...], float]:
    pairs, words = own.get("sequence_bias", []), own.get("bad_words_ids", [])
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise AbeleError(f"sequence_bias must be a list of [tokens, bias] pairs, not {pairs!r}.")
    if not isinstance(words, list):
        raise AbeleError(f"bad_words_ids must be a list of lists of tokens, not {words!r}.")
    bias = {
        _tokens("sequence_bias", tokens): (
            value if value == -math.inf else checked_number("sequence_bias", value, float, -1e30, 1e30)
        )
        for tokens, value in pairs
    }
    # As in transformers, a bad word cannot keep a reply from ending.
    banned = {_tokens("bad_words_ids", word) for word in words} - {(stop,) for stop in stops}
    banned |= {(token,) for token in _tokens("suppress_tokens", own.get("suppress_tokens", []))}
    return {tokens: value for tokens, value in (bias | dict.fromkeys(banned, -math.inf)).items() if tokens}
