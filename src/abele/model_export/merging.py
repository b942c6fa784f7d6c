"""A model's matrices as they are to be written: as stored, or with an adapter merged in."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from abele.adapters.lora import Adapter
from abele.checkpoints.checkpoint import Checkpoint
from abele.weights.formats import Codes, Float32, Format, Quantized
from abele.weights.matrix import Band
from abele.weights.spec import WeightSpec


@dataclass(frozen=True)
class Merged:
    model: Checkpoint
    adapter: Adapter | None

    @functools.cached_property
    def exact_dtype(self) -> str:
        """The narrowest type that holds every weight."""
        fitting = [] if self.adapter or self.model.weights.is_quantised else ["bfloat16", "float16"]
        source = self.model.weights
        for spec in self.model.architecture.weights.values():
            for block in (
                () if not fitting else source.blocks(spec) if spec.is_matrix else [source.vector(spec)]
            ):
                with np.errstate(over="ignore"):
                    fitting = [
                        name for name in fitting if np.array_equal(block.astype(jnp.dtype(name)), block)
                    ]
        return fitting[0] if fitting else "float32"

    def format_of(self, spec: WeightSpec, start: int, stop: int) -> Format:
        """The format that these rows have: float32 unless they are stored, as they are, in one segment."""
        first = 0
        for segment in self.model.weights.layout(spec).segments:
            if first <= start and stop <= first + segment.rows and not segment.is_permuted:
                return Float32() if self._is_adapted(spec, start, stop) else segment.format
            first += segment.rows
        return Float32()

    def floats(self, spec: WeightSpec, start: int, stop: int) -> np.ndarray:
        rows = self.model.weights.rows(spec, start, stop)
        if self.adapter and self._is_adapted(spec, start, stop):
            return rows + self.adapter.difference(spec.name)[start:stop]
        return rows

    def codes(self, spec: WeightSpec, start: int, stop: int) -> Codes:
        """Those of rows whose `format_of` is quantised."""
        band: Band
        for band in self.model.weights.bands(spec):
            if start < band.rows:
                break
            start, stop = start - band.rows, stop - band.rows
        band = band.take_rows(start, stop)
        assert isinstance(band.format, Quantized)
        return band.format.unpack(band.parts, band.shape)

    def _is_adapted(self, spec: WeightSpec, start: int, stop: int) -> bool:
        if not self.adapter or spec.name not in self.adapter.terms:
            return False
        return bool(self.adapter.arrays[f"{spec.name}.lora_b"][start:stop].any())


def regrouped(values: np.ndarray, group_size: int, size: int, columns: int) -> np.ndarray:
    """`values (rows, groups)` for smaller groups of `size`. A `group_size` of 0 is a whole row."""
    return values.repeat((group_size or columns) // size, axis=1)[:, : columns // size]
