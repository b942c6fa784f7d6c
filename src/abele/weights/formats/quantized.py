"""What formats of integer codes share, whatever their layout: rounding to their grid, and exact cuts."""

import abc
from collections.abc import Sequence

import numpy as np

from abele.weights.formats.base import Format, Parts, Shape, zero_padded
from abele_kernels import Codes, Grid


class Quantized(Grid, Format):
    """A `Grid` with a layout."""

    @abc.abstractmethod
    def pack(self, codes: Codes) -> Parts:
        """The parts that hold `codes`, exactly."""

    @abc.abstractmethod
    def unpack(self, parts: Sequence[np.ndarray], shape: Shape) -> Codes:
        """The inverse of `pack`."""

    @property
    def column_multiple(self) -> int:
        return self.block_size or self.group_size or 1

    def restore(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return self.values(self.unpack(parts, shape))

    def encode(self, matrix: np.ndarray) -> Parts:
        matrix = np.asarray(matrix, np.float32)
        starts = np.arange(0, matrix.shape[1], self.group_size or matrix.shape[1])
        low, high = np.minimum.reduceat(matrix, starts, axis=1), np.maximum.reduceat(matrix, starts, axis=1)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise ValueError("Values that are NaN or infinite cannot be quantised.")
        levels = self.levels
        if self.offsets == "none" and self.bits == 8:
            stored = self.round_scales(np.maximum(high, -low) / levels.max())
        elif self.offsets == "none":
            # The levels reach further on one side, which the scale's sign gives to the largest weight.
            stored = self.round_scales(np.where(high > -low, high, low) / levels[np.abs(levels).argmax()])
        else:
            if self.scale_bits or self.offsets == "zero_point":
                low, high = np.minimum(low, 0), np.maximum(high, 0)
            scale = (high - low) / np.ptp(levels)
            stored = self.round_scales(scale, low - levels.min() * scale)
        return self.pack(stored._replace(codes=self.nearest_codes(matrix, stored)))

    def round_scales(self, scale: np.ndarray, offset: np.ndarray | None = None) -> Codes:
        """A record without codes whose `scales_and_offsets` are nearest to these `(rows, groups)`."""
        scales, block_scales = self._round_field(scale)
        if offset is None:
            return Codes(None, scales, None, block_scales)
        if self.offsets == "zero_point":
            return Codes(None, scales, np.rint(_divide(-offset, scales)).clip(0, 255).astype(np.int16))
        offsets, block_offsets = self._round_field(offset)
        return Codes(None, scales, offsets, block_scales, block_offsets)

    def nearest_codes(self, matrix: np.ndarray, stored: Codes) -> np.ndarray:
        """The uint8 codes whose values, with the scales and offsets of `stored`, are nearest to `matrix`."""
        (rows, columns), (scale, offset) = matrix.shape, self.scales_and_offsets(stored)
        groups, size, levels = scale.shape[1], self.group_size or columns, self.levels
        wanted = zero_padded(matrix, groups * size, axis=1).reshape(rows, groups, size)
        wanted = _divide(wanted if offset is None else wanted - offset[..., None], scale[..., None])
        wanted = wanted.clip(levels.min(), levels.max(), out=wanted)
        wanted -= levels.min()
        if self.table:
            # Levels are integers, so the nearest changes only at multiples of a half.
            middles = levels.min() + 0.25 + np.arange(2 * np.ptp(levels) + 1) / 2
            nearest = np.abs(middles[:, None] - levels).argmin(axis=1).astype(np.uint8)
            codes = nearest[(2 * wanted).astype(np.uint16)]
        else:
            codes = np.rint(wanted, out=wanted).astype(np.uint8)
        return codes.reshape(rows, groups * size)[:, :columns]

    def take_rows(self, parts: Sequence[np.ndarray], shape: Shape, start: int, stop: int) -> Parts:
        together = self.row_multiple
        if start % together == 0 and (stop % together == 0 or stop >= shape[0]):
            return super().take_rows(parts, shape, start, stop)
        first, last = start // together * together, -(-stop // together) * together
        codes = self.unpack(super().take_rows(parts, shape, first, last), (last - first, shape[1]))
        return self.pack(codes.select_rows(slice(start - first, stop - first)))

    def join_rows(self, matrices: Sequence[tuple[Sequence[np.ndarray], Shape]]) -> Parts:
        if len(widths := {columns for _, (_, columns) in matrices}) != 1:
            raise ValueError(f"Matrices with {sorted(widths)} columns cannot be joined by rows.")
        if all(rows % self.row_multiple == 0 for _, (rows, _) in matrices[:-1]):
            return super().join_rows(matrices)
        fields = zip(*(self.unpack(*matrix) for matrix in matrices), strict=True)
        return self.pack(Codes(*(None if same[0] is None else np.concatenate(same) for same in fields)))

    def take_columns(self, parts: Sequence[np.ndarray], shape: Shape, start: int, stop: int) -> Parts:
        if start % self.column_multiple:
            raise ValueError(
                f"{self} can be cut only at multiples of {self.column_multiple}, not at {start}."
            )

        def cut(field: np.ndarray | None, size: int) -> np.ndarray | None:
            if field is None or not size:
                return field if field is None or start < shape[1] else np.zeros_like(field)
            first, last = start // size, -(-stop // size)
            return zero_padded(field[:, first:last], last - first, axis=1)

        sizes = (1, self.group_size, self.group_size, self.block_size, self.block_size)
        taken = Codes(*map(cut, self.unpack(parts, shape), sizes))
        if stop > shape[1]:
            kept = max(shape[1] - start, 0)
            taken.codes[:, kept:] = self.nearest_codes(np.zeros(taken.codes.shape, np.float32), taken)[
                :, kept:
            ]
        return self.pack(taken)

    def _round_field(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if not self.scale_bits:
            return self._round_floats(values), None
        groups, allowed = values.shape[1], self.integer_scales
        sharing = self.block_size // self.group_size or groups
        starts = np.arange(0, groups, sharing)
        low, high = np.minimum.reduceat(values, starts, axis=1), np.maximum.reduceat(values, starts, axis=1)
        block = self._round_floats(np.where(high > -low, high, low) / (allowed[0] or allowed[-1]))
        integers = np.rint(_divide(values, block.repeat(sharing, axis=1)[:, :groups]))
        return integers.clip(allowed[0], allowed[-1]).astype(np.int16), block

    def _round_floats(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            rounded = values.astype(self.scale_dtype)
        if not np.isfinite(rounded).all():
            raise ValueError(
                f"A group needs {np.abs(values).max():g}, which a {self.scale_type} scale cannot cover."
            )
        return rounded


def _divide(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Zero where `by` is."""
    by = by.astype(np.float32)
    return values / np.where(by == 0, np.float32(np.inf), by)
