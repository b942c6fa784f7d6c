"""Streams, which carry data between the host and the program on each run."""

from collections.abc import Iterable
from typing import Self

from popxl import dtypes
from popxl._ir.context import CONTEXT
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor


class Stream:
    _stream_tensor: Tensor

    def __init__(self) -> None:
        raise NotImplementedError("Make a stream with popxl.h2d_stream or popxl.d2h_stream.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Self:
        stream = object.__new__(cls)
        stream._stream_tensor = Tensor._create(CONTEXT.main_graph, TensorSpec(tuple(shape), dtype), name)
        return stream

    @property
    def shape(self) -> Shape:
        """The shape of one transfer on one replica."""
        return self._stream_tensor.shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._stream_tensor.dtype

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype."""
        return self._stream_tensor.spec

    @property
    def tensor_id(self) -> str:
        """The stream's name, which is unique in its Ir."""
        return self._stream_tensor.id

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self._stream_tensor!r}"


class HostToDeviceStream(Stream):
    """An input of `Session.run`, read by `ops.host_load`."""


class DeviceToHostStream(Stream):
    """An output of `Session.run`, written by `ops.host_store`."""
