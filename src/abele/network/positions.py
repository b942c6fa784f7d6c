"""What attention is told about the positions of its tokens: RoPE's angles and ALiBi's slopes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele.architectures.attention import AttentionSpec
from abele.architectures.rope import Rope
from abele.network.network import Network
from popxl import Tensor, ops


@dataclass(frozen=True)
class Positions:
    """The int32 `indices (T,)` of tokens in their sequences, and the tensors for each kind of attention.

    Those are "cos" and "sin" `(T, pairs)` where it has RoPE, and "slopes" `(heads,)` where it has ALiBi.
    """

    indices: Tensor
    tables: Mapping[AttentionSpec, Mapping[str, Tensor]]

    @classmethod
    def of(cls, network: Network, indices: Tensor, lengths: Tensor, replica: Tensor | None) -> Self:
        """`lengths` is that of each token's whole sequence, `(T,)` or a scalar, which only LongRoPE reads."""
        kinds = dict.fromkeys(network.architecture.attention)
        ropes = dict.fromkeys(kind.rope for kind in kinds if kind.rope)
        angles = {rope: _angles(rope, indices, lengths) for rope in ropes}
        tables = {kind: dict(angles[kind.rope]) if kind.rope else {} for kind in kinds}
        for kind in kinds:
            if kind.alibi_slopes:
                slopes = np.zeros((network.replicas, network.heads), np.float32)
                slopes.flat[: len(kind.alibi_slopes)] = kind.alibi_slopes
                own = (
                    popxl.constant(slopes[0])
                    if replica is None
                    else ops.gather(popxl.constant(slopes), replica)
                )
                tables[kind]["slopes"] = own
        return cls(indices, tables)


def _angles(rope: Rope, indices: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    frequencies: Tensor = popxl.constant(np.array(rope.frequencies, np.float32))
    if rope.switch:
        is_long = ops.greater(lengths.reshape((-1, 1)), popxl.constant(rope.switch))
        frequencies = ops.where(
            is_long, popxl.constant(np.array(rope.long_frequencies, np.float32)), frequencies
        )
    angles = ops.cast(indices, popxl.float32).reshape((-1, 1)) * frequencies
    return {"cos": ops.cos(angles) * rope.magnitude, "sin": ops.sin(angles) * rope.magnitude}
