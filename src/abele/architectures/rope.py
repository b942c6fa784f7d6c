"""Rotary position embedding (RoPE), and the ways of scaling it to longer contexts."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from abele.config import Config
from abele.errors import AbeleError

_NO_SETTINGS = Config({}, "RoPE")


@dataclass(frozen=True)
class Rope:
    """Turns the first pairs of values in each query and key head, by their position times `frequencies`.

    Attributes:
        magnitude: What the cosines and sines are multiplied by.
        interleaved: A pair is two neighbours, rather than two values that are `len(frequencies)` apart.
        long_frequencies: Those for every token of a sequence that has more than `switch` tokens.
        context: How far the scaling is meant to reach, if the configuration says.
        settings: What it was made from.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    interleaved: bool = False
    long_frequencies: tuple[float, ...] = ()
    switch: int | None = None
    context: int = 0
    settings: Config = field(default=_NO_SETTINGS, compare=False, repr=False)

    @property
    def base(self) -> float:
        return self.settings.get("rope_theta", float, 10_000.0)


def plain_frequencies(base: float, rotated: int) -> np.ndarray:
    """Those of the pairs among `rotated` values."""
    return base ** -(np.arange(0, rotated, 2) / rotated)


def rope_settings(config: Config) -> Config:
    """The settings of RoPE, which older files keep in rope_scaling and at the top level."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    inherited = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = rope.with_defaults({**inherited, "rope_type": rope.values.get("type")})
    if "original_max_position_embeddings" in config:
        original = config.get("original_max_position_embeddings", int)
        return Config({**rope.values, "original_max_position_embeddings": original}, rope.source)
    return rope


def rope_from(settings: Config, head_width: int, context: int, *, partial: bool = False) -> Rope:
    """What `settings` describe. Only a family that is `partial` may leave some of a head unturned."""
    settings.refuse("full_attention", "sliding_attention", "mrope_section")
    if not partial:
        settings.one_of("partial_rotary_factor", 1.0)
    rotated = int(head_width * settings.get("partial_rotary_factor", float, 1.0))
    if rotated % 2 or not 0 < rotated <= head_width:
        raise AbeleError(
            f"{settings.source} turns {rotated} values of heads of width {head_width}, "
            "where RoPE needs an even number of them."
        )
    return replace(_scaled(settings, rotated, context), settings=settings)


def _scaled(settings: Config, rotated: int, context: int) -> Rope:
    base = settings.get("rope_theta", float, 10_000.0)
    plain = plain_frequencies(base, rotated)
    original = settings.get("original_max_position_embeddings", int, context)
    match settings.one_of("rope_type", "default", "linear", "dynamic", "llama3", "yarn", "longrope"):
        case "linear":
            return Rope(tuple(plain / settings.get("factor", float)))
        case "llama3":
            bounds = settings.get("low_freq_factor", float), settings.get("high_freq_factor", float)
            turns = original * plain / (2 * np.pi)
            return Rope(tuple(plain * np.interp(turns, bounds, (1 / settings.get("factor", float), 1))))
        case "yarn":
            return _yarn(settings, plain, base, original, settings.get("factor", float, context / original))
        case "longrope":
            return _long(settings, plain, original, settings.get("factor", float, context / original))
        case _:
            # Dynamic scaling starts only after max_position_embeddings, where the context ends.
            return Rope(tuple(plain))


def _yarn(settings: Config, plain: np.ndarray, base: float, original: int, factor: float) -> Rope:
    """Slows the pairs that turn little within the original context (arXiv 2309.00071)."""

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(original / (2 * math.pi * turns), base)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = (
        pair_with(settings.get("beta_fast", float, 32.0)),
        pair_with(settings.get("beta_slow", float, 1.0)),
    )
    if settings.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    usual = magnitude(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        usual = magnitude(settings.get("mscale", float)) / magnitude(settings.get("mscale_all_dim", float))
    frequencies = plain * (1 - slowed + slowed / factor)
    return Rope(
        tuple(frequencies), settings.get("attention_factor", float, usual), context=int(original * factor)
    )


def _long(settings: Config, plain: np.ndarray, original: int, factor: float) -> Rope:
    """LongRoPE (arXiv 2402.13753): a factor for each pair, from one of two lists."""
    short, long = (plain / settings.numbers(key, len(plain)) for key in ("short_factor", "long_factor"))
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    rope = Rope(tuple(short), settings.get("attention_factor", float, usual))
    return replace(rope, long_frequencies=tuple(long), switch=original)
