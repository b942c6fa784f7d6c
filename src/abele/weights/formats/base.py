"""What every format can do."""

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import popxl
from abele._tensor_file import ArraySpec

# The arrays of a matrix, in the order of `Format.parts`.
Parts: TypeAlias = tuple[np.ndarray, ...]
Shape: TypeAlias = tuple[int, int]


class Format(abc.ABC):
    """A way to store a `(rows, columns)` matrix as named arrays. Formats are frozen and hashable.

    Entry `i` on the first axis of every part holds the `row_multiple` rows from `i * row_multiple`. So
    blocks of a multiple of that many rows may be encoded separately and appended, and sliced in a graph.
    """

    bits: int

    @property
    def row_multiple(self) -> int:
        """How many rows are stored together."""
        return 1

    @property
    def column_multiple(self) -> int:
        """`take_columns` starts at a multiple of this."""
        return 1

    @abc.abstractmethod
    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        """The arrays that hold a matrix of this shape."""

    @abc.abstractmethod
    def encode(self, matrix: np.ndarray) -> Parts:
        """The parts of a float matrix, rounded to nearest."""

    @abc.abstractmethod
    def restore(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        """The float32 matrix that `parts` stand for."""

    @abc.abstractmethod
    def decode(self, parts: Sequence[popxl.Tensor], shape: Shape) -> popxl.Tensor:
        """The float32 matrix. Products and gathers read it from the parts, without building it."""

    @abc.abstractmethod
    def take_columns(self, parts: Sequence[np.ndarray], shape: Shape, start: int, stop: int) -> Parts:
        """Columns `start` to `stop`, exactly.

        Those past the end are zeros, except that any in the matrix's last group are the nearest that
        it has to zero.
        """

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]:
        """What `format_from_json` reads."""

    def nbytes(self, rows: int, columns: int) -> int:
        """The size of a matrix of this shape."""
        return sum(spec.nbytes for spec in self.parts(rows, columns).values())

    def take_rows(self, parts: Sequence[np.ndarray], shape: Shape, start: int, stop: int) -> Parts:
        """Rows `start` to `stop`, exactly. Those past the end are zeros."""
        first, last = start // self.row_multiple, -(-stop // self.row_multiple)
        return tuple(zero_padded(part[first:last], last - first, axis=0) for part in parts)

    def join_rows(self, matrices: Sequence[tuple[Sequence[np.ndarray], Shape]]) -> Parts:
        """The parts of `(parts, shape)` pairs of one width, one above the other, exactly."""
        return tuple(np.concatenate(same) for same in zip(*(parts for parts, _ in matrices), strict=True))


def zero_padded(array: np.ndarray, length: int, axis: int) -> np.ndarray:
    """`array` with zeros after it, up to `length` on this axis."""
    padding = [(0, length - size if index == axis else 0) for index, size in enumerate(array.shape)]
    return array if array.shape[axis] == length else np.pad(array, padding)
