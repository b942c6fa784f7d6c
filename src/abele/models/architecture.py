"""What loading and generation need to know about a kind of model."""

import abc
import copy
import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from abele._tensor_file import ArraySpec
from abele.errors import AbeleError
from abele.weights.formats import Float32, Format
from popxl_addons import Module

# The format of each matrix, by its role.
Formats: TypeAlias = Mapping[str, Format]

_USUAL_WINDOW = 512


@dataclass(frozen=True)
class Origin:
    """The tensors of a checkpoint, with their shapes, whose rows in order make one weight.

    If `transposed`, the checkpoint holds their transposes.
    """

    pieces: Mapping[str, tuple[int, ...]]
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.pieces.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


def role_of(name: str) -> str:
    """The name of a weight within its layer. Weights with one role have one format."""
    return re.sub(r"^layers\.\d+\.", "", name)


def layer_of(name: str) -> str:
    """The layer that a weight is in, such as "layers.3", or else the table or norm that it is."""
    return ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])


class Architecture(abc.ABC):
    """A decoder-only transformer of a given size.

    Attributes:
        context: The most tokens that it can attend over.
        is_tied: The output head is the embedding.
    """

    vocabulary: int
    context: int
    width: int
    is_tied: bool
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    inner_width: int

    @abc.abstractmethod
    def origins(self) -> dict[str, Origin]:
        """Where a checkpoint has each matrix and vector of `network.Transformer`, in the order of use."""

    @functools.cached_property
    def weights(self) -> Mapping[str, Origin]:
        """The `origins`, made once."""
        return self.origins()

    @abc.abstractmethod
    def positions(self, formats: Formats) -> Module:
        """From `(x, start)` to `(x, *position)`: the embeddings `(T, width)`, and what blocks need too."""

    @abc.abstractmethod
    def block(self, formats: Formats) -> Module:
        """From `(x, position, layer, start, cache)` to `(x, *cache)`. Its matrices are `Projection`s."""

    @abc.abstractmethod
    def final_norm(self) -> Module:
        """What comes between the last block and the head."""

    def resized(self, kv_heads: int, inner_width: int, vocabulary: int) -> Self:
        """A copy with these sizes, and as many heads for each key head."""
        heads = self.heads // self.kv_heads * kv_heads
        return self._with(heads=heads, kv_heads=kv_heads, inner_width=inner_width, vocabulary=vocabulary)

    def _with(self, **sizes: int) -> Self:
        other = copy.copy(self)
        for cached in ("weights", "_projections", "weight_count"):
            vars(other).pop(cached, None)
        vars(other).update(sizes)
        return other

    def head_origin(self) -> dict[str, Origin]:
        """The last entry of `origins`, unless the head is tied."""
        return {} if self.is_tied else {"head": Origin({"lm_head.weight": (self.vocabulary, self.width)})}

    def matrices(self) -> dict[str, Origin]:
        """The `weights` that have a format."""
        return {name: origin for name, origin in self.weights.items() if origin.is_matrix}

    def projections(self, layer: int = 0) -> dict[str, Origin]:
        """The matrices of one layer, by their roles, in the order of use."""
        return self._projections[f"layers.{layer}"]

    @functools.cached_property
    def _projections(self) -> dict[str, dict[str, Origin]]:
        by_layer: dict[str, dict[str, Origin]] = {}
        for name, origin in self.matrices().items():
            by_layer.setdefault(layer_of(name), {})[role_of(name)] = origin
        return by_layer

    def float_formats(self) -> Formats:
        """The formats of the unquantised model."""
        return {role_of(name): Float32() for name in self.matrices()}

    @functools.cached_property
    def weight_count(self) -> int:
        """Found without listing the layers, since a damaged configuration may claim any number."""
        none, one = (sum(math.prod(o.shape) for o in self._with(layers=n).origins().values()) for n in (0, 1))
        return none + self.layers * (one - none)

    def window_length(self, length: int | None) -> int:
        """`length`, if a window of text can have that many tokens, or the usual number in place of None."""
        length = min(_USUAL_WINDOW, self.context) if length is None else length
        if not 2 <= length <= self.context:
            raise AbeleError(f"A window must have from 2 to {self.context} tokens, not {length}.")
        return length

    def check_tokens(self, tokens: Iterable[int], role: str) -> None:
        """Require that the embedding has a row for each token."""
        for token in tokens:
            if not 0 <= token < self.vocabulary:
                raise AbeleError(
                    f"The {role} has the token {token}, outside a vocabulary of {self.vocabulary}."
                )

    def arrays(self, formats: Formats) -> dict[str, ArraySpec]:
        """The variables of the whole model."""
        specs = {}
        for name, origin in self.weights.items():
            if not origin.is_matrix:
                specs[name] = ArraySpec(origin.shape, np.dtype(np.float32))
            elif role_of(name) not in formats:
                raise AbeleError(f"The model's configuration needs the matrix {name}, which it lacks.")
            else:
                parts = formats[role_of(name)].parts(*origin.shape)
                specs |= {f"{name}.{part}": spec for part, spec in parts.items()}
        return specs
