"""The weights of a float model as they are held to run it, which is in 16 bits where they can be."""

import numpy as np

from abele.errors import AbeleError
from abele.weights.formats import BFloat16, Float16, Float32
from abele.weights.matrix import Band, Layout
from abele.weights.source import WeightSource
from abele.weights.spec import Kind, WeightSpec
from abele_kernels.backends import current_backend

Floats = Float32 | Float16 | BFloat16

_FORMATS: dict[str, Floats] = {"float32": Float32(), "float16": Float16(), "bfloat16": BFloat16()}


def widest_format(dtype: str | None) -> Floats:
    """The format of that name, or else the one that the default device holds float32 weights in."""
    if dtype is not None and not (isinstance(dtype, str) and dtype in _FORMATS):
        raise AbeleError(f"dtype must be one of {', '.join(map(repr, _FORMATS))}, not {dtype!r}.")
    return _FORMATS[dtype or current_backend().float_weights]


class HeldFloats(WeightSource):
    """The matrices of `source` in `held_as`, or with `keeps_halves` in 16 bits if they are stored so."""

    is_quantised = False

    def __init__(self, source: WeightSource, held_as: Floats, keeps_halves: bool) -> None:
        self._source, self._held_as, self._keeps_halves = source, held_as, keeps_halves

    def layout(self, spec: WeightSpec) -> Layout:
        return Layout.whole(self._format(spec), spec.shape)

    def bands(self, spec: WeightSpec) -> list[Band]:
        held_as = self._format(spec)
        try:
            with np.errstate(over="raise"):
                return [Band.encode(held_as, self._source.matrix_as(spec, held_as.dtype))]
        except FloatingPointError:
            raise AbeleError(f"{spec.name} has a weight that is too large for {held_as.dtype}.") from None

    def vector(self, spec: WeightSpec) -> np.ndarray:
        return self._source.vector(spec)

    def _format(self, spec: WeightSpec) -> Floats:
        # A router is small, and rounding it would change which experts are chosen.
        if spec.kind is Kind.ROUTER:
            return Float32()
        stored = self._source.float_type(spec)
        return _FORMATS[stored.name] if self._keeps_halves and stored.itemsize == 2 else self._held_as
