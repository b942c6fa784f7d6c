"""The low-rank term that an adapter adds to a projection (LoRA, arXiv 2106.09685)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.models.architecture import Origin
from abele.models.layers import Projection, declare
from popxl import Tensor


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * x @ A.T @ B.T` to each piece of a fused projection, with factors of its own.

    Piece `i` has `outputs[i]` rows. The variable `lora_a` is the rows of every piece's A `(rank, inputs)`,
    and `lora_b` those of every B `(outputs[i], rank)`.
    """

    inputs: int
    outputs: tuple[int, ...]
    rank: int
    scale: float = 1.0

    @classmethod
    def of(cls, origin: Origin, rank: int, scale: float = 1.0) -> Self:
        """The term for the projection that is made of these pieces."""
        return cls(origin.shape[1], tuple(rows for rows, _ in origin.pieces.values()), rank, scale)

    def parts(self) -> dict[str, ArraySpec]:
        """The variables."""
        dtype = np.dtype(np.float32)
        return {
            "lora_a": ArraySpec((len(self.outputs) * self.rank, self.inputs), dtype),
            "lora_b": ArraySpec((sum(self.outputs), self.rank), dtype),
        }

    def factors(self, a: np.ndarray, b: np.ndarray) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Each piece's A and B, as views of the variables."""
        return list(
            zip(np.split(a, len(self.outputs)), np.split(b, np.cumsum(self.outputs)[:-1]), strict=True)
        )

    def __call__(self, projection: Projection, x: Tensor, y: Tensor) -> Tensor:
        a, b = (declare(projection, name, spec) for name, spec in self.parts().items())
        # With the Bs along a diagonal, two products serve all the pieces.
        places = self.scale * np.eye(len(self.outputs), dtype=np.float32).repeat(self.outputs, axis=0)
        diagonal = b.reshape((-1, 1, self.rank)) * popxl.constant(places[..., None])
        return y + x @ a.T @ diagonal.reshape((b.shape[0], -1)).T
