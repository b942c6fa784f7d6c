"""What loading and generation need to know about a kind of model."""

import abc
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from abele._tensor_file import ArraySpec
from abele.errors import AbeleError
from abele.quantize.formats import Format
from popxl_addons import Module

# The format of each matrix, by its role.
Formats: TypeAlias = Mapping[str, Format]


@dataclass(frozen=True)
class Origin:
    """The tensors of a checkpoint, with their shapes, whose rows in order make one weight."""

    pieces: Mapping[str, tuple[int, ...]]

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


class Architecture(abc.ABC):
    """A decoder-only transformer of a given size.

    Attributes:
        context: The most tokens that it can attend over.
    """

    vocabulary: int
    context: int
    layers: int
    kv_heads: int
    head_width: int

    @abc.abstractmethod
    def origins(self) -> dict[str, Origin]:
        """Where a checkpoint has each matrix and vector of `module`. Tables are "embedding" and "head"."""

    @abc.abstractmethod
    def module(self, formats: Formats) -> Module:
        """A module from `(tokens, start, *cache)` to `(logits, *cache)`.

        `tokens` is int32 `(T,)`, the first at position `start`, and `logits` is `(T, vocabulary)`.
        `cache` is empty, or the keys and the values of `attention.attend`.
        """

    def arrays(self, formats: Formats) -> dict[str, ArraySpec]:
        """The variables of `module`."""
        specs = {}
        for name, origin in self.origins().items():
            if not origin.is_matrix:
                specs[name] = ArraySpec(origin.shape, np.dtype(np.float32))
            elif role_of(name) not in formats:
                raise AbeleError(f"The model's configuration needs the matrix {name}, which it lacks.")
            else:
                parts = formats[role_of(name)].parts(*origin.shape)
                specs |= {f"{name}.{part}": spec for part, spec in parts.items()}
        return specs
