"""Tensor parallelism: each replica has some heads, some of each MLP and some of the vocabulary.

The first projection of a pair is cut by rows and the second by columns, so a block needs two sums
over the replicas. Cuts fall between heads and between groups of quantised weights. Where those run
out, a replica gets zeros, which add nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from abele.errors import AbeleError
from abele.network.layer import MatrixForm
from abele.weights.matrix import Band, Layout, arrays_in, joined
from abele.weights.source import WeightSource
from abele.weights.spec import Split, Units, WeightSpec


class Sharding:
    """The `weights` of `source`, cut as their records say."""

    def __init__(self, weights: Mapping[str, WeightSpec], source: WeightSource, replicas: int) -> None:
        self._source, self._replicas = source, replicas
        # How many units must stay together, so that no group of columns is cut.
        self._together: dict[Units, int] = defaultdict(lambda: 1)
        for spec in weights.values():
            if spec.split and spec.split.axis:
                units, width = spec.split.units, spec.shape[1] // spec.split.units.count
                for segment in source.layout(spec).segments:
                    if segment.is_permuted:
                        raise AbeleError(
                            f"{spec.pieces[0].name} was quantised with its columns reordered (act-order), so "
                            "it cannot be cut over replicas."
                        )
                    whole_groups = math.lcm(width, segment.format.column_multiple) // width
                    self._together[units] = math.lcm(self._together[units], whole_groups)

    def share(self, units: Units) -> int:
        """How many of `units` each replica has."""
        together = self._together[units]
        return together * -(-units.count // (together * self._replicas))

    def form(self, whole: MatrixForm, split: Split) -> MatrixForm:
        """A replica's part of a matrix."""

        def own(length: int) -> int:
            return length // split.units.count * self.share(split.units)

        layout, lora = whole.layout, whole.lora
        if split.axis:
            layout, lora = (
                replace(layout, columns=own(layout.columns)),
                lora and replace(lora, inputs=own(lora.inputs)),
            )
        else:
            layout = Layout(layout.columns, tuple(s._replace(rows=own(s.rows)) for s in layout.segments))
            lora = lora and replace(lora, outputs=tuple(map(own, lora.outputs)))
        return replace(whole, layout=layout, lora=lora, split=split)

    def arrays(self, spec: WeightSpec) -> dict[str, np.ndarray]:
        """The arrays of a weight that has a split, each with a first axis over the replicas."""
        assert spec.split
        if not spec.is_matrix:
            return {spec.name: self.cut(self._source.vector(spec), spec.split)}
        bands = self._source.bands(spec)
        parts = [arrays_in(self._bands(bands, spec.split, replica)) for replica in range(self._replicas)]
        return {f"{spec.name}.{name}": np.stack([own[name] for own in parts]) for name in parts[0]}

    def cut(self, array: np.ndarray, split: Split) -> np.ndarray:
        """`(replicas, ...)` from a plain array."""
        whole = np.moveaxis(array, split.axis, 0)
        padded = np.concatenate([whole, np.zeros_like(whole[:1])])
        parts = [padded[self._indices(split, replica)] for replica in range(self._replicas)]
        return np.stack([np.moveaxis(part, 0, split.axis) for part in parts])

    def _indices(self, split: Split, replica: int) -> np.ndarray:
        """A replica's places on the axis, with -1 for each of its zeros."""
        ranges = self._ranges(split, replica)
        return np.concatenate([np.r_[start:stop, np.full(zeros, -1)] for start, stop, zeros in ranges])

    def _ranges(self, split: Split, replica: int) -> Iterator[tuple[int, int, int]]:
        """Where a replica's part of each section starts and stops, and how many zeros follow it."""
        first = 0
        for section in split.sections:
            length = section // split.units.count * self.share(split.units)
            start, stop = (min(section, length * n) for n in (replica, replica + 1))
            yield first + start, first + stop, length - (stop - start)
            first += section

    def _bands(self, bands: list[Band], split: Split, replica: int) -> list[Band]:
        ranges = self._ranges(split, replica)
        if split.axis:
            ((start, stop, zeros),) = ranges
            first = replica * (stop - start + zeros)
            return [band.take_columns(first, first + stop - start + zeros) for band in bands]
        own, first, sections = [], 0, iter(split.sections)
        for band in bands:
            # A band is made of whole sections.
            pieces, taken = [], 0
            while taken < band.rows:
                start, stop, zeros = next(ranges)
                pieces += [band.take_rows(start - first, stop - first)] if stop > start else []
                pieces += [band.take_rows(band.rows, band.rows + zeros)] if zeros else []
                taken += next(sections)
            own += joined(pieces)
            first += band.rows
        return own
