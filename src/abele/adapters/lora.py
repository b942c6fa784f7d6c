"""The low-rank term that an adapter adds to a projection (LoRA, arXiv 2106.09685)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.weights.spec import WeightSpec
from popxl import Tensor


@dataclass(frozen=True)
class Lora:
    """Adds `scale * x @ A.T @ B.T` to each piece of a fused projection, with factors of its own.

    Piece `i` has `outputs[i]` rows. The variable `lora_a` is the rows of every piece's A `(rank, inputs)`,
    and `lora_b` those of every B `(outputs[i], rank)`.
    """

    inputs: int
    outputs: tuple[int, ...]
    rank: int
    scale: float = 1.0

    @classmethod
    def of(cls, spec: WeightSpec, rank: int, scale: float = 1.0) -> Self:
        """The term for this projection."""
        return cls(spec.shape[1], tuple(piece.rows for piece in spec.pieces), rank, scale)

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

    def __call__(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # With the Bs along a diagonal, two products serve all the pieces.
        places = self.scale * np.eye(len(self.outputs), dtype=np.float32).repeat(self.outputs, axis=0)
        diagonal = b.reshape((-1, 1, self.rank)) * popxl.constant(places[..., None])
        return x @ a.T @ diagonal.reshape((b.shape[0], -1)).T


@dataclass(frozen=True, eq=False)
class Adapter:
    """The `terms` of the adapted projections by their names, and their `arrays`, as "layers.0.qkv.lora_a"."""

    terms: Mapping[str, Lora]
    arrays: Mapping[str, np.ndarray]

    def factors(self, name: str) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """The A and B of each piece of a projection, as views of `arrays`."""
        return self.terms[name].factors(self.arrays[f"{name}.lora_a"], self.arrays[f"{name}.lora_b"])

    def difference(self, name: str) -> np.ndarray:
        """What merging the adapter adds to the matrix of a projection."""
        return self.terms[name].scale * np.concatenate([b @ a for a, b in self.factors(name)])
