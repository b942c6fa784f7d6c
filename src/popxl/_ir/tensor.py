"""Tensors: the storage that ops read and write."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from popxl import dtypes
from popxl._host_data import aligned_copy
from popxl._ir.context import CONTEXT, Ir, Placement
from popxl._ir.operators import TensorOperators
from popxl._ir.spec import Shape, TensorSpec, as_shape
from popxl.errors import UndefinedValue
from popxl.utils import to_numpy

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl._ir.op import Op


class Tensor(TensorOperators):
    """Storage of a fixed shape and dtype in one graph. Shapes are those on a single replica."""

    _graph: Graph
    _name: str
    _shape: Shape
    _dtype: dtypes.dtype
    _meta_shape: Shape
    _producer: Op | None = None
    _placement: Placement | None = None

    def __init__(self) -> None:
        raise RuntimeError(
            f"A {type(self).__name__} cannot be constructed; use popxl.variable, popxl.constant, "
            "popxl.graph_input or an op."
        )

    def __init_subclass__(cls, tensor_type: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)

    @classmethod
    def _detached(cls, graph: Graph, spec: TensorSpec, name: str) -> Self:
        if not isinstance(spec.dtype, dtypes.dtype):
            raise TypeError(f"A tensor needs a popxl dtype, such as popxl.float16, not {spec.dtype!r}.")
        tensor = object.__new__(cls)
        tensor._graph, tensor._name, tensor._dtype = graph, name, spec.dtype
        tensor._shape = as_shape(spec.shape)
        tensor._meta_shape = () if spec.meta_shape == () else as_shape(spec.meta_shape)
        return tensor

    @classmethod
    def _create(cls, graph: Graph, spec: TensorSpec, name: str | None) -> Self:
        tensor = cls._detached(graph, spec, "")
        graph._register(tensor, CONTEXT.scoped(name))
        return tensor

    def _stand_in(self, graph: Graph) -> Tensor:
        """A tensor of `graph` with this one's name and spec, which is not registered there."""
        # `_detached` would check the spec again, for every tensor that is differentiated.
        tensor = object.__new__(Tensor)
        tensor._graph, tensor._name, tensor._dtype = graph, self._name, self._dtype
        tensor._shape, tensor._meta_shape = self._shape, self._meta_shape
        return tensor

    @property
    def id(self) -> str:
        """A name that is unique in the Ir: `name`, behind the graph's id unless that is the main graph."""
        return f"{self._graph.id}/{self._name}" if self._graph.id else self._name

    @property
    def name(self) -> str:
        """A name that is unique in the graph, name scopes included."""
        return self._name

    @property
    def scope(self) -> str:
        """The name of the graph."""
        return self._graph.name

    @property
    def ir(self) -> Ir:
        """The Ir that this tensor belongs to."""
        return self._graph.ir

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._dtype

    @property
    def shape(self) -> Shape:
        """The shape on one replica."""
        return self._shape

    @property
    def meta_shape(self) -> Shape:
        """The full shape if this is one replica's flat shard, otherwise `()`."""
        return self._meta_shape

    @property
    def spec(self) -> TensorSpec:
        """The shape, dtype and meta shape."""
        return TensorSpec(self._shape, self._dtype, self._meta_shape)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    def strides(self, shape: Iterable[int] | None = None) -> Shape:
        """The byte strides of this tensor, or of one like it with `shape`, in C order."""
        shape = self._shape if shape is None else tuple(shape)
        itemsize = self._dtype.as_numpy().itemsize
        return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    @property
    def ipu(self) -> int:
        """The IPU that this tensor is placed on; `UndefinedValue` until something decides it."""
        placement = self._find_placement()
        if placement is None or placement.ipu is None:
            raise UndefinedValue(f"The IPU of {self} is not known until an op on some IPU makes or uses it.")
        return placement.ipu

    @property
    def tile_set(self) -> str:
        """`"compute"` or `"io"`; `UndefinedValue` until something decides it."""
        placement = self._find_placement()
        if placement is None:
            raise UndefinedValue(f"The tile set of {self} is not known until an op makes or uses it.")
        return placement.tile_set

    def _find_placement(self) -> Placement | None:
        if self._producer is None:
            for passed in self._graph._passed_for(self):
                if placement := passed._find_placement():
                    return placement
        return self._placement

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host copy is current: false for a variable between a run and the next fetch."""
        return True

    def _ensure_tensor(self, value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
        """`value` if it is a Tensor, otherwise a constant of `dtype`, by default this tensor's."""
        if isinstance(value, Tensor):
            return value
        if value is None:
            raise TypeError(f"The other operand of {self} is None.")
        data = to_numpy(value, dtype or self._dtype, copy=False)
        if data.size == 0:
            raise ValueError(f"The other operand of {self} has no elements.")
        return Constant._holding(data, None)

    def __len__(self) -> int:
        if not self._shape:
            raise ValueError(f"{self} is a scalar, so it has no length and no truth value.")
        return self._shape[0]

    # Each tensor has one Python object, so identity is equality.
    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self._dtype} {self._shape}]"


class HostBacked(Tensor):
    """A tensor whose first value comes from the host."""

    _data: np.ndarray

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """A copy on IPU `dst`. No op places this tensor, so `src` must be given."""
        return super().copy_to_ipu(dst, src)


class Constant(HostBacked):
    """A tensor with a fixed value, the same on every replica. Made by `popxl.constant`."""

    @classmethod
    def _holding(cls, data: np.ndarray, name: str | None) -> Constant:
        constant = cls._create(CONTEXT.graph, TensorSpec(data.shape, dtypes.dtype.as_dtype(data)), name)
        # Only a large one is passed to the device as it lies.
        constant._data = aligned_copy(data) if data.size > 1 else data.copy()
        return constant


class Unconnected(Tensor):
    """Holds the place of an input that a call site has not been given. It belongs to no graph's tensors."""
