"""Adding nodes to an ONNX graph.

Runtimes have few ops for narrow types. So integers are held as int64 and 16-bit floats as float32, and
a result is wrapped or rounded to its own type wherever that can change it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import external_data_helper, helper, numpy_helper

from abele.exporting.equations import Unsupported

Shape = tuple[int, ...]

_LEAST_EXTERNAL_BYTES = 1024


class Array(str):
    """The name of a tensor that stands for a JAX array of this shape and dtype."""

    shape: Shape
    dtype: np.dtype

    @classmethod
    def like(cls, name: str, aval: Any) -> Self:
        array = cls(name)
        array.shape, array.dtype = tuple(aval.shape), aval.dtype
        return array


def held_as(dtype: DTypeLike) -> np.dtype:
    """The type that values of `dtype` are computed in."""
    if dtype in (np.bool_, np.float64):
        return np.dtype(dtype)
    if dtype in (np.float32, np.float16, jnp.bfloat16):
        return np.dtype(np.float32)
    if np.issubdtype(dtype, np.integer) and dtype != np.uint64:
        return np.dtype(np.int64)
    raise Unsupported(f"ONNX cannot compute with {dtype}.")


def described(name: str, shape: Shape, dtype: DTypeLike) -> onnx.ValueInfoProto:
    """The declaration of an input or an output."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


@dataclass
class Builder:
    """The nodes of one graph. Its subgraphs share the rest.

    Attributes:
        main: The model's graph, which holds every initializer.
        external: The open file that large initializers go to, if they do not fit the model's.
    """

    main: onnx.GraphProto
    external: BinaryIO | None = None
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    _constants: dict[Any, str] = field(default_factory=dict)

    def nested(self) -> Self:
        """A builder for the body of a loop or a branch."""
        return replace(self, nodes=[])

    def name(self) -> str:
        """A name that is not taken."""
        return f"%{next(self._numbers)}"

    def nodes_out(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs."""
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes_out(1, op, *inputs, **attributes)[0]

    def initializer(self, name: str, value: np.ndarray) -> str:
        """Store `value` in its own type."""
        tensor = numpy_helper.from_array(value, name)
        if self.external and value.nbytes >= _LEAST_EXTERNAL_BYTES:
            location = Path(self.external.name).name
            external_data_helper.set_external_data(tensor, location, self.external.tell(), value.nbytes)
            self.external.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        self.main.initializer.add().CopyFrom(tensor)
        return name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        """`value`, as an array of `dtype` is held."""
        array = np.asarray(value).astype(held_as(dtype))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(self.name(), array)
        return self._constants[key]

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def widened(self, x: str, dtype: DTypeLike) -> str:
        """A tensor of `dtype`, in the type that it is held as."""
        return x if held_as(dtype) == dtype else self.cast(x, held_as(dtype))

    def narrowed(self, x: str, dtype: DTypeLike) -> str:
        """`x`, wrapped or rounded to the values that `dtype` has."""
        return x if held_as(dtype) == dtype else self.widened(self.cast(x, dtype), dtype)

    def where(self, condition: str, then: str, otherwise: str, dtype: DTypeLike) -> str:
        if dtype != np.bool_:
            return self("Where", condition, then, otherwise)
        return self("Or", self("And", condition, then), self("And", self("Not", condition), otherwise))

    def clip(self, x: str, least: Any, most: Any, dtype: DTypeLike = np.int64) -> str:
        return self("Min", self("Max", x, self.constant(least, dtype)), self.constant(most, dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self("Reshape", x, self.constant(shape), allowzero=1)

    def transpose(self, x: str, order: Sequence[Any]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=[int(axis) for axis in order])

    def slice(
        self, x: str, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None
    ) -> str:
        """Part of the leading axes."""
        if not len(starts):
            return x
        bounds = (starts, stops, range(len(starts)), steps or [1] * len(starts))
        return self("Slice", x, *map(self.constant, bounds))

    def pad(self, x: str, shape: Shape, value: str, padding: Sequence[Sequence[int]]) -> tuple[str, Shape]:
        """As `lax.pad`. Returns the new shape too."""
        if any(between for _, _, between in padding):
            x = self.reshape(x, [n for extent in shape for n in (extent, 1)])
            after = [n for _, _, between in padding for n in (0, between)]
            x = self("Pad", x, self.constant([0] * len(after) + after), value)
            x = self.reshape(x, [extent * (p[2] + 1) for extent, p in zip(shape, padding, strict=True)])
            shape = tuple(
                max(extent * (p[2] + 1) - p[2], 0) for extent, p in zip(shape, padding, strict=True)
            )
            x = self.slice(x, [0] * len(shape), shape)
        edges = np.array(padding, int).reshape(-1, 3)[:, :2].T
        if (edges > 0).any():
            x = self("Pad", x, self.constant(edges.clip(0).ravel()), value)
        result = shape + edges.sum(0)
        if (edges < 0).any():
            starts = (-edges[0]).clip(0)
            x = self.slice(x, starts, starts + result)
        return x, tuple(result.tolist())
