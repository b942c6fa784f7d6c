"""The layers that architectures share. Their variables are bound to a model's arrays by name."""

from collections.abc import Callable
from functools import partial

import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.weights.formats import Format
from popxl import ops
from popxl_addons import Module


def declare(module: Module, name: str, spec: ArraySpec) -> popxl.Tensor:
    """A variable input of `module` that has no initial value of its own."""
    return module.add_variable_input(name, partial(np.empty, spec.shape, spec.dtype))


def declare_vector(module: Module, name: str, length: int) -> popxl.Tensor:
    """A float32 variable input `(length,)`."""
    return declare(module, name, ArraySpec((length,), np.dtype(np.float32)))


def declare_matrix(module: Module, stored_as: Format, rows: int, columns: int) -> popxl.Tensor:
    """A float32 `(rows, columns)` tensor, from variable inputs in a format."""
    parts = stored_as.parts(rows, columns)
    return stored_as.decode([declare(module, name, spec) for name, spec in parts.items()], (rows, columns))


def positions_from(start: popxl.Tensor, length: int) -> popxl.Tensor:
    """The `length` integers from `start`."""
    return start + popxl.constant(np.arange(length, dtype=np.int32))


class Table(Module):
    """A `(rows, columns)` matrix, to gather from or to multiply by."""

    def __init__(self, stored_as: Format, rows: int, columns: int) -> None:
        super().__init__()
        self.stored_as, self.rows, self.columns = stored_as, rows, columns

    def build(self) -> popxl.Tensor:
        return declare_matrix(self, self.stored_as, self.rows, self.columns)


class Projection(Module):
    """A linear layer from `(T, in)` to `(T, outputs)`. Calibration reads its `last_input`.

    `amend` is given the layer, its input and its output, and returns the output to use.
    """

    def __init__(self, stored_as: Format, outputs: int, bias: bool) -> None:
        super().__init__()
        self.stored_as, self.outputs, self.has_bias = stored_as, outputs, bias
        self.amend: Callable[[Projection, popxl.Tensor, popxl.Tensor], popxl.Tensor] | None = None

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        self.last_input = x
        y = x @ declare_matrix(self, self.stored_as, self.outputs, x.shape[-1]).T
        if self.has_bias:
            y = y + declare_vector(self, "bias", self.outputs)
        return self.amend(self, x, y) if self.amend else y


class RmsNorm(Module):
    """Scales each row of `(T, width)` to a root mean square of one, and then by a weight."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        size = ops.sqrt(ops.mean(x * x, axis=1, keepdims=True) + self.epsilon)
        return x / size * declare_vector(self, "weight", x.shape[-1])


class LayerNorm(RmsNorm):
    """Centres each row first, and adds a bias last."""

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        centred = x - ops.mean(x, axis=1, keepdims=True)
        return super().build(centred) + declare_vector(self, "bias", x.shape[-1])
