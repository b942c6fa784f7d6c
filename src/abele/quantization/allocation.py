"""Choosing each matrix's format, for the least divergence in a given size."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from abele.checkpoints.checkpoint import Checkpoint
from abele.errors import AbeleError
from abele.weights import formats
from abele.weights.formats import Float16, Float32, Format, Int4, Int8, Packed
from abele.weights.spec import Kind, WeightSpec

TARGETS = ("abele", "gguf")


class Rung(NamedTuple):
    """A format, and the divergence that it gave on SmolLM2's matrices, relative to that of `FOUR_BITS`."""

    format: Format
    error: float


def _packed(bits: int, *table: int) -> Packed:
    return Packed(bits, 32, table or None, scale_type="bfloat16", scale_bits=8)


# Weights crowd around zero, and so do the levels. With a wider span AVX2 would read prompts more slowly.
FOUR_BITS = _packed(4, -34, -26, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 29)
EIGHT_BITS = _packed(8)
_OWN = (
    Rung(_packed(2, -10, -3, 2, 8), 21),
    Rung(_packed(3, -18, -11, -7, -3, 0, 4, 8, 14), 4.3),
    Rung(FOUR_BITS, 1),
    Rung(_packed(5), 0.33),
    Rung(_packed(6), 0.085),
    Rung(EIGHT_BITS, 0.006),
)
# GGUF's K types need rows of whole blocks.
GGUF_BLOCK, _GGUF_GROUP = 256, 32
_GGUF_K = (
    Rung(formats.Q2_K, 12),
    Rung(formats.Q3_K, 4),
    Rung(formats.Q4_K, 0.95),
    Rung(formats.Q5_K, 0.23),
    Rung(formats.Q6_K, 0.06),
    Rung(formats.Q8_0, 0.006),
)
_GGUF_PLAIN = Rung(formats.Q4_0, 1.35), Rung(formats.Q5_0, 0.33), Rung(formats.Q8_0, 0.006)

Ladders = Mapping[WeightSpec, Sequence[Rung]]


def ladders(model: Checkpoint, target: str, group_size: int | None, is_sized: bool) -> Ladders:
    """The formats that each matrix may take, smallest first. Only a size to order goes below 4 bits."""
    if target not in TARGETS:
        raise AbeleError(f"The format must be {' or '.join(TARGETS)}, not {target!r}.")
    if group_size is not None:
        if target == "gguf":
            raise AbeleError("GGUF's types have groups of their own, so they take no group size.")
        if group_size <= 0 or group_size % 4:
            raise AbeleError(f"The group size must be a positive multiple of 4, not {group_size}.")
        if is_sized and group_size != 16 and group_size % 32:
            raise AbeleError(f"With a size to order, groups have 16 or a multiple of 32, not {group_size}.")
    matrices = [spec for spec in model.architecture.weights.values() if spec.is_matrix]
    return {
        spec: [r for r in _ladder(spec, target, group_size, is_sized) if is_sized or r.format.bits >= 4]
        for spec in matrices
    }


def _ladder(spec: WeightSpec, target: str, group_size: int | None, is_sized: bool) -> Sequence[Rung]:
    columns = spec.shape[1]
    if spec.kind is Kind.ROUTER:
        return [Rung(Float32(), 0)]
    if target == "gguf":
        if columns % _GGUF_GROUP:
            return [Rung(Float16(), 0)]
        return _GGUF_PLAIN if columns % GGUF_BLOCK else _GGUF_K
    if group_size is None:
        return _OWN
    if is_sized:
        return [Rung(replace(own, group_size=group_size), error) for own, error in _OWN]  # type: ignore[type-var]
    if spec.kind is Kind.TABLE:
        return [Rung(EIGHT_BITS if columns % 32 else Int8(32), 0)]
    if columns % group_size:
        raise AbeleError(
            f"{spec.pieces[0].name} has {columns} inputs, which cannot be cut into groups of {group_size}."
        )
    return [Rung(Int4(group_size), 0)]


def least_bytes(choices: Ladders) -> int:
    """The size of the matrices, each on its first rung."""
    return sum(ladder[0].format.nbytes(*spec.shape) for spec, ladder in choices.items())


def allocate(choices: Ladders, divergences: Mapping[str, float], budget: int) -> dict[str, Format]:
    """The formats by name. While `budget` lasts, the step that gains the most for each byte is taken."""
    spare, steps = budget - least_bytes(choices), {}
    for spec, ladder in choices.items():
        steps[spec.name] = [
            (high.format.nbytes(*spec.shape) - low.format.nbytes(*spec.shape), low.error - high.error, high)
            for low, high in itertools.pairwise(ladder)
        ]
    waiting: list[tuple[float, str]] = []

    def offer(name: str) -> None:
        if steps[name]:
            size, gain, _ = steps[name][0]
            heapq.heappush(waiting, (-gain * divergences[name] / max(size, 1), name))

    chosen = {spec.name: ladder[0].format for spec, ladder in choices.items()}
    for name in chosen:
        offer(name)
    while waiting:
        _, name = heapq.heappop(waiting)
        size, _, rung = steps[name].pop(0)
        if size <= spare:
            spare, chosen[name] = spare - size, rung.format
            offer(name)
    return chosen
