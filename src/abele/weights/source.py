"""Where a model's weights come from."""

import abc
from collections.abc import Iterator

import numpy as np

from abele._tensor_file import aligned_empty
from abele.weights.matrix import Band, Layout, arrays_in
from abele.weights.spec import WeightSpec

# Small enough that a block and the temporaries of quantising it stay in the processor's cache.
_BLOCK_VALUES = 2**18
_BLOCK_ROWS_MULTIPLE = 64


class WeightSource(abc.ABC):
    """Files that have been checked to hold a model's weights. It gives each in the format that it has."""

    is_quantised: bool

    @abc.abstractmethod
    def layout(self, spec: WeightSpec) -> Layout:
        """The formats of a matrix, found without reading it."""

    @abc.abstractmethod
    def bands(self, spec: WeightSpec) -> list[Band]:
        """A matrix, with a band for each segment of its `layout`."""

    @abc.abstractmethod
    def vector(self, spec: WeightSpec) -> np.ndarray:
        """A norm's weight or a bias, in float32."""

    def float_type(self, spec: WeightSpec) -> np.dtype:
        """The narrowest type that is known to hold a matrix exactly."""
        return np.dtype(np.float32)

    def arrays(self, spec: WeightSpec) -> dict[str, np.ndarray]:
        """All that holds a weight, by such names as "layers.0.qkv.weight"."""
        if not spec.is_matrix:
            return {spec.name: self.vector(spec)}
        return {f"{spec.name}.{part}": array for part, array in arrays_in(self.bands(spec)).items()}

    def rows(self, spec: WeightSpec, start: int, stop: int) -> np.ndarray:
        """Consecutive rows of a matrix, in float32."""
        found = []
        for band in self.bands(spec):
            if start < band.rows and stop > 0:
                found.append(band.take_rows(max(start, 0), min(stop, band.rows)).floats())
            start, stop = start - band.rows, stop - band.rows
        return np.concatenate(found)

    def floats(self, spec: WeightSpec) -> np.ndarray:
        """A whole weight, in float32."""
        return self.rows(spec, 0, spec.shape[0]) if spec.is_matrix else self.vector(spec)

    def matrix_as(self, spec: WeightSpec, dtype: np.dtype) -> np.ndarray:
        """A whole matrix, rounded to a type of floats without a whole copy in float32."""
        result, start = aligned_empty((spec.shape[0], spec.shape[1]), dtype), 0
        for block in self.blocks(spec):
            result[start : (start := start + len(block))] = block
        return result

    def blocks(self, spec: WeightSpec, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """`rows`, a few at a time. Each block but the last has a multiple of 64."""
        stop = spec.shape[0] if stop is None else stop
        step = _BLOCK_ROWS_MULTIPLE * max(1, _BLOCK_VALUES // (_BLOCK_ROWS_MULTIPLE * spec.shape[1]))
        return (self.rows(spec, row, min(row + step, stop)) for row in range(start, stop, step))
