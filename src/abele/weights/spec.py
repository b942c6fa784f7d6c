"""The one description of a weight, which loading, quantising, adapters and tensor parallelism all read."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Kind(enum.Enum):
    """What a model does with a weight."""

    TABLE = "an embedding or an output head"
    PROJECTION = "the matrix of a linear layer"
    EXPERTS = "the matrices of all the experts of a layer, one above the other"
    ROUTER = "the matrix that chooses experts, which is too small and too sensitive to quantise"
    VECTOR = "a norm's weight or a bias"


class Piece(NamedTuple):
    """A tensor of a checkpoint, by its name in transformers. A matrix's `shape` is `(..., out, in)`."""

    name: str
    shape: tuple[int, ...]

    @property
    def module(self) -> str:
        """The name of the layer in transformers that holds it."""
        return self.name.removesuffix(".weight")

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)


class Units(NamedTuple):
    """What tensor parallelism deals out to replicas: `count` KV heads, MLP channels or tokens."""

    name: str
    count: int  # type: ignore[assignment]


class Split(NamedTuple):
    """A weight's rows (axis 0) or columns (axis 1) as `sections`, each made of all the `units` in order."""

    axis: int
    units: Units
    sections: tuple[int, ...]


@dataclass(frozen=True)
class WeightSpec:
    """A matrix `(out, in)` or a vector of a model.

    Attributes:
        role: Its name within its layer, such as "qkv", "qkv.bias" or "mlp_norm.weight".
        pieces: The tensors of a checkpoint whose rows, in order, make it.
        alternatives: Other sets of tensors in which some checkpoints hold the same rows.
        transposed: A checkpoint holds the transposes of the pieces.
        split: How it is cut over replicas; None if each has all of it.
        layer: The block that it belongs to; None for the embedding and the head.
    """

    role: str
    kind: Kind
    pieces: tuple[Piece, ...]
    alternatives: tuple[tuple[Piece, ...], ...] = ()
    transposed: bool = False
    split: Split | None = None
    experts: int = 1
    layer: int | None = None

    @property
    def name(self) -> str:
        """Its name within the model, such as "layers.3.qkv"."""
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"

    @property
    def is_matrix(self) -> bool:
        return self.kind is not Kind.VECTOR

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(piece.rows for piece in self.pieces)
        return (rows, self.pieces[0].shape[-1]) if self.is_matrix else (rows,)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Described(Protocol):
    """What the reader of a checkpoint needs to know about an architecture."""

    @property
    def weights(self) -> Mapping[str, WeightSpec]:
        """Every weight, by its name."""

    def spellings(self, name: str) -> Sequence[str]:
        """The names that a checkpoint may give to the piece of this name."""

    def is_redundant(self, name: str) -> bool:
        """Whether a checkpoint may hold a tensor of this name that is no piece of any weight."""
