"""Trees of tensors, and of their data on the host."""

from collections.abc import Mapping
from typing import Self

import numpy as np

import popxl
from popxl import ops
from popxl_addons.dot_tree import DotTree

__all__ = ["NamedTensorData", "NamedTensors", "print_named_tensors"]


class NamedTensorData(DotTree[np.ndarray]):
    """A tree of host arrays."""


class NamedTensors(DotTree[popxl.Tensor]):
    """A tree of tensors."""

    @property
    def tensors(self) -> tuple[popxl.Tensor, ...]:
        """The leaves, sorted by the tensors' own names rather than by their keys."""
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> dict[str, popxl.Tensor]:
        """The leaves by flat name."""
        return dict(self.to_dict())

    def remap(self, mapping: Mapping[popxl.Tensor, popxl.Tensor]) -> Self:
        """A tree of the same structure, with `mapping[t]` in place of each tensor."""
        return self.map(lambda t: mapping[t])


def print_named_tensors(named_tensors: NamedTensors) -> NamedTensors:
    """Print each tensor at run time under its flat name. Returns the results of the prints."""
    return NamedTensors.from_dict(
        {name: ops.print_tensor(t, name) for name, t in named_tensors.to_dict().items()}
    )
