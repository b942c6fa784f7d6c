"""The static description of a tensor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from popxl import dtypes

Shape = tuple[int, ...]

_ONLY_INTS = frozenset([int])


def as_shape(extents: Iterable[int] | None) -> Shape:
    """A tuple of Python ints; empty for None."""
    if type(extents) is tuple and _ONLY_INTS.issuperset(map(type, extents)):
        return extents
    return () if extents is None else tuple(map(int, extents))


class TensorSpec(Mapping[str, Any]):
    """A shape, a dtype and, for a replica's shard, the full shape. Unpacks with `**` as those keywords."""

    def __init__(self, shape: Shape, dtype: dtypes.dtype, meta_shape: Shape = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        self.meta_shape = meta_shape

    def to_dict(self) -> dict[str, Any]:
        """The three fields by name."""
        return {"shape": self.shape, "dtype": self.dtype, "meta_shape": self.meta_shape}

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        """`(shape, dtype, meta_shape)`."""
        return (self.shape, self.dtype, self.meta_shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return 3

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __hash__(self) -> int:
        return hash((as_shape(self.shape), self.dtype, as_shape(self.meta_shape)))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"
