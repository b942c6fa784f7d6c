"""Remote buffers: arrays of tensors that any graph can load from and store to."""

from collections.abc import Iterable

from popxl import dtypes
from popxl._ir.context import CONTEXT
from popxl._ir.spec import Shape, as_shape
from popxl._ir.tensor import Tensor


class RemoteBuffer:
    """`entries` tensors of one shape and dtype on each replica, which persist between runs."""

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int) -> None:
        self._current_ir = CONTEXT.ir
        self._meta_shape: Shape = ()
        # How many replicas share one value, where that was stated.
        self._shards: int | None = None
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self._id = next(self._current_ir._remote_buffer_ids)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        """Replace the dtype, shape and number of entries."""
        self.entries = entries
        self._dtype = tensor_dtype
        self._shape = as_shape(tensor_shape)

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Require `t` to be like an entry or, with several shards, like the value that they make up."""
        shape = self._shape if num_shards == 1 else self._meta_shape
        if t.dtype is not self._dtype or t.shape != shape:
            raise ValueError(
                f"Tensor {t.id} does not match buffer. It is {t.dtype.name} {t.shape}, and remote buffer "
                f"{self._id} holds {self._dtype.name} {shape}."
            )

    @property
    def remote_buffer_id(self) -> int:
        """This buffer's number in its Ir, from 1."""
        return self._id

    @property
    def tensor_shape(self) -> Shape:
        """The shape of one entry on one replica."""
        return self._shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._dtype

    @property
    def entries(self) -> int:
        """The number of entries. It may change until a Session is made."""
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if entries < 1:
            raise ValueError(f"Entries must be a non-zero, positive integer, not {entries}.")
        self._entries = int(entries)

    @property
    def meta_shape(self) -> Shape:
        """The full shape if each entry is one replica's shard, otherwise `()`."""
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int] | None) -> None:
        self._meta_shape = as_shape(shape)

    def __repr__(self) -> str:
        return f"RemoteBuffer[id={self._id} {self._entries} x {self._dtype} {self._shape}]"
