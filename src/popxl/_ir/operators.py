"""The operators and methods of a Tensor that only forward to `popxl.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from popxl import dtypes

if TYPE_CHECKING:
    from popxl._ir.tensor import Tensor

# The ops are written in terms of tensors, so `popxl.ops` enters them here as it is imported.
OPS = SimpleNamespace()


def _power_operand(t: Tensor, other: Any) -> Tensor:
    # Truncating would turn `n ** 0.5` into `n ** 0` in silence. As a float, `pow` refuses it.
    is_float = isinstance(other, float | np.floating)
    return t._ensure_tensor(other, dtypes.float32 if is_float and t.dtype.is_int else None)


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def operator(self: Tensor, other: Any) -> Tensor:
        other = _power_operand(self, other) if name == "pow" else self._ensure_tensor(other)
        return getattr(OPS, name)(*((other, self) if reflected else (self, other)))

    return operator


def _augmented(name: str, symbol: str) -> Callable[[Any, Any], Tensor]:
    """An operator such as `-=`, which makes a new tensor. Its op is marked, in case an update was meant."""
    binary = _binary(name)

    def operator(self: Tensor, other: Any) -> Tensor:
        result = binary(self, other)
        if result._producer is not None:
            result._producer.hints["rebinds_with"] = symbol
        return result

    return operator


class TensorOperators:
    # Both make NumPy hand `array * tensor` over to the tensor.
    __array_ufunc__ = None
    __array_priority__ = 1000

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __mod__, __rmod__ = _binary("fmod"), _binary("fmod", reflected=True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", reflected=True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", reflected=True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __isub__, __imul__ = _augmented("sub", "-="), _augmented("mul", "*=")
    __itruediv__, __imod__ = _augmented("div", "/="), _augmented("fmod", "%=")
    __imatmul__, __ipow__ = _augmented("matmul", "@="), _augmented("pow", "**=")
    __iand__, __ior__ = _augmented("logical_and", "&="), _augmented("logical_or", "|=")

    def __iadd__(self: Any, other: Any) -> Tensor:
        OPS.add_(self, self._ensure_tensor(other))
        return self

    def __neg__(self) -> Tensor:
        return OPS.negate(self)

    def __invert__(self) -> Tensor:
        return OPS.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        return OPS.subscript.getitem(self, key)

    # Without these, Python would iterate through `__getitem__`, adding ops as it went.
    __iter__ = None
    __reversed__ = None
    __contains__ = None

    @property
    def T(self) -> Tensor:
        """A copy with the axes reversed."""
        return OPS.transpose(self)

    @property
    def T_(self) -> Tensor:
        """A view with the axes reversed."""
        return OPS.transpose_(self)

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """A copy with the axes permuted; by default, reversed."""
        return OPS.transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """A view with the axes permuted; by default, reversed."""
        return OPS.transpose_(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """A copy in another shape, of which one extent may be -1."""
        return OPS.reshape(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        """A view in another shape, of which one extent may be -1."""
        return OPS.reshape_(self, shape)

    def flatten(self) -> Tensor:
        """A copy of shape `(nelms,)`."""
        return OPS.flatten(self)

    def flatten_(self) -> Tensor:
        """A view of shape `(nelms,)`."""
        return OPS.flatten_(self)

    def detach(self) -> Tensor:
        """A copy through which no gradient flows."""
        return OPS.detach(self)

    def detach_(self) -> Tensor:
        """A view through which no gradient flows."""
        return OPS.detach_(self)

    def diag(self) -> Tensor:
        """The diagonal of a matrix, of shape `(min(rows, columns),)`."""
        return OPS.subscript.diagonal(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """A copy placed on IPU `destination`."""
        return OPS.ipu_copy(self, destination, source)
