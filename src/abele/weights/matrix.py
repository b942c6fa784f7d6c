"""A matrix as it is stored: runs of rows, each in a format of its own.

A fused projection needs several, where a file gives its values more bits than its queries and keys.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from abele._tensor_file import ArraySpec
from abele.weights.formats import Format, Parts
from abele.weights.formats.composite import join
from popxl import Tensor

T = TypeVar("T")

_ORDER = "column_order"


class Segment(NamedTuple):
    """Consecutive rows in one format. If `is_permuted`, their columns are stored in another order."""

    format: Format
    rows: int
    is_permuted: bool = False


@dataclass(frozen=True, eq=False)
class Band:
    """The data of a `Segment`. Stored column `j` is column `column_order[j]` of the matrix."""

    format: Format
    rows: int
    columns: int
    parts: Parts
    column_order: np.ndarray | None = None

    @classmethod
    def encode(cls, stored_as: Format, matrix: np.ndarray) -> Self:
        """A float matrix, rounded to nearest."""
        return cls(stored_as, len(matrix), matrix.shape[1], stored_as.encode(matrix))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def segment(self) -> Segment:
        return Segment(self.format, self.rows, self.column_order is not None)

    def floats(self) -> np.ndarray:
        """The float32 rows, with their columns in the matrix's order."""
        rows = self.format.restore(self.parts, self.shape)
        return rows if self.column_order is None else rows[:, np.argsort(self.column_order)]

    def take_rows(self, start: int, stop: int) -> Self:
        """Those past the end are zeros."""
        return replace(
            self, rows=stop - start, parts=self.format.take_rows(self.parts, self.shape, start, stop)
        )

    def take_columns(self, start: int, stop: int) -> Self:
        """Those past the end are to be multiplied by zeros."""
        parts = self.format.take_columns(self.parts, self.shape, start, stop)
        return replace(self, columns=stop - start, parts=parts)


def joined(bands: Iterable[Band]) -> list[Band]:
    """`bands`, with neighbours made one where they have one format and one order of columns."""

    def likeness(band: Band) -> tuple[Format, bytes]:
        return band.format, b"" if band.column_order is None else band.column_order.tobytes()

    result = []
    for (stored_as, _), group in itertools.groupby(bands, likeness):
        first, *others = alike = list(group)
        if others:
            parts = stored_as.join_rows([(band.parts, band.shape) for band in alike])
            first = replace(first, rows=sum(band.rows for band in alike), parts=parts)
        result.append(first)
    return result


@dataclass(frozen=True)
class Layout:
    """The formats of a matrix. The arrays of segment `i` have names that start "i.", except the first's."""

    columns: int
    segments: tuple[Segment, ...]

    @classmethod
    def whole(cls, stored_as: Format, shape: Sequence[int]) -> Self:
        """A matrix in one format."""
        return cls(shape[1], (Segment(stored_as, shape[0]),))

    @classmethod
    def of(cls, bands: Sequence[Band]) -> Self:
        return cls(bands[0].columns, tuple(band.segment for band in bands))

    def part_names(self, index: int) -> list[str]:
        """The names of the arrays that one segment's format has."""
        segment = self.segments[index]
        return [_named(index, part) for part in segment.format.parts(segment.rows, self.columns)]

    def arrays(self) -> dict[str, ArraySpec]:
        """All the arrays that hold the matrix."""
        arrays: dict[str, ArraySpec] = {}
        for index, (stored_as, rows, is_permuted) in enumerate(self.segments):
            arrays |= {
                _named(index, part): spec for part, spec in stored_as.parts(rows, self.columns).items()
            }
            if is_permuted:
                arrays[_named(index, _ORDER)] = ArraySpec((self.columns,), np.dtype(np.int32))
        return arrays

    def bands(self, arrays: Mapping[str, np.ndarray]) -> list[Band]:
        """The matrix that `arrays` hold."""
        return [Band(s.format, s.rows, self.columns, parts, order) for s, parts, order in self._each(arrays)]

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The float32 matrix. Products read it from `tensors`, without building it."""
        segments = list(self._each(tensors))
        bands = [s.format.decode(parts, (s.rows, self.columns)) for s, parts, _ in segments]
        return join(bands, [order for *_, order in segments])

    def _each(self, values: Mapping[str, T]) -> Iterator[tuple[Segment, tuple[T, ...], T | None]]:
        for index, segment in enumerate(self.segments):
            yield (
                segment,
                tuple(values[name] for name in self.part_names(index)),
                values.get(_named(index, _ORDER)),
            )


def arrays_in(bands: Sequence[Band]) -> dict[str, np.ndarray]:
    """The inverse of `Layout.bands`."""
    layout = Layout.of(bands)
    arrays: dict[str, np.ndarray] = {}
    for index, band in enumerate(bands):
        arrays |= dict(zip(layout.part_names(index), band.parts, strict=True))
        if band.column_order is not None:
            arrays[_named(index, _ORDER)] = band.column_order.astype(np.int32, copy=False)
    return arrays


def _named(index: int, part: str) -> str:
    return f"{index}.{part}" if index else part
