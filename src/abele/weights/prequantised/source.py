"""A folder in which some modules are quantised in another tool's way, and the rest are floats."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from abele.config import Config
from abele.errors import AbeleError
from abele.weights.formats import BFloat16, Float16, Float32, Format
from abele.weights.matrix import Band, Layout, Segment, joined
from abele.weights.prequantised.awq import Awq
from abele.weights.prequantised.compressed_tensors import CompressedTensors
from abele.weights.prequantised.gptq import Gptq
from abele.weights.prequantised.mlx import Mlx, stacked_experts
from abele.weights.prequantised.scheme import Module, Plan, Scheme
from abele.weights.safetensors import TensorFolder, located, require_used
from abele.weights.source import WeightSource
from abele.weights.spec import Described, Kind, Piece, WeightSpec

SCHEMES: dict[str, type[Gptq | Awq | CompressedTensors | Mlx]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "mlx": Mlx,
}
_HALVES: dict[str, Format] = {"float16": Float16(), "bfloat16": BFloat16()}

# A piece of a matrix: floats under the name that they are stored by, or a quantised module.
_Stored: TypeAlias = Piece | tuple[Module, Plan]


class PrequantisedWeights(WeightSource):
    """Tensors that `settings` describe, which are checked to be the weights of `model` and nothing else."""

    is_quantised = True

    def __init__(self, tensors: TensorFolder, model: Described, settings: Config) -> None:
        self._tensors, self._model = tensors, model
        self._scheme: Scheme = SCHEMES[settings.one_of("quant_method", *SCHEMES)](tensors, settings)
        self._stored = {name: self._locate(spec) for name, spec in model.weights.items()}
        modules = [s[0].name for stored in self._stored.values() for s in stored if not isinstance(s, Piece)]
        parts = {
            f"{module}.{part}" for module in modules for part in (self._scheme.MARK, *self._scheme.OTHERS)
        }
        # Older tools give every quantised module a bias, of zeros.
        biases = (name for module in modules if (name := f"{module}.bias") in tensors.files)
        require_used(
            tensors, model, parts | {name for name in biases if not tensors.files[name].read(name).any()}
        )
        for spec in model.weights.values():
            if spec.kind is Kind.EXPERTS and [s.is_permuted for s in self.layout(spec).segments] != [False]:
                raise AbeleError(
                    f"The experts of layer {spec.layer} in {tensors.path} differ in their formats, or "
                    "have their columns reordered (act-order), which is not supported."
                )

    def layout(self, spec: WeightSpec) -> Layout:
        if spec.kind is Kind.ROUTER:
            return Layout.whole(Float32(), spec.shape)
        segments = []
        for (stored_as, order), alike in itertools.groupby(self._stored[spec.name], self._likeness):
            rows = sum((s if isinstance(s, Piece) else s[0]).rows for s in alike)
            segments.append(Segment(stored_as, rows, bool(order)))
        return Layout(spec.shape[1], tuple(segments))

    def bands(self, spec: WeightSpec) -> list[Band]:
        bands = joined(self._band(spec, stored) for stored in self._stored[spec.name])
        return [Band.encode(Float32(), bands[0].floats())] if spec.kind is Kind.ROUTER else bands

    def vector(self, spec: WeightSpec) -> np.ndarray:
        names = (piece.name for piece in self._stored[spec.name] if isinstance(piece, Piece))
        return np.concatenate([self._tensors.files[name].read(name) for name in names], dtype=np.float32)

    def _locate(self, spec: WeightSpec) -> Sequence[_Stored]:
        def mark_of(piece: Piece) -> str | None:
            return (
                self._tensors.find(self._model, f"{piece.module}.{self._scheme.MARK}")
                if len(piece.shape) == 2
                else None
            )

        if spec.kind is Kind.EXPERTS and (modules := stacked_experts(spec, self._tensors)):
            return [(module, self._scheme.plan(module)) for module in modules]
        forms = (spec.pieces, *spec.alternatives)
        pieces = next(
            (f for f in forms if mark_of(f[0]) or self._tensors.find(self._model, f[0].name)), spec.pieces
        )
        stored: list[_Stored] = []
        for piece in pieces:
            if mark := mark_of(piece):
                module = Module(mark.rpartition(".")[0], *piece.shape)
                stored.append((module, self._scheme.plan(module)))
            else:
                stored.append(located(self._tensors, self._model, piece, spec.transposed))
        return stored

    def _likeness(self, stored: _Stored) -> tuple[Format, bytes]:
        if isinstance(stored, Piece):
            return _HALVES.get(self._tensors.files[stored.name].spec(stored.name).dtype.name, Float32()), b""
        stored_as, order = stored[1]
        return stored_as, b"" if order is None else order.tobytes()

    def _band(self, spec: WeightSpec, stored: _Stored) -> Band:
        if isinstance(stored, Piece):
            floats = self._tensors.files[stored.name].read_rows(stored.name, slice(None))
            return Band.encode(
                self._likeness(stored)[0], np.ascontiguousarray(floats.T if spec.transposed else floats)
            )
        module, (stored_as, order) = stored
        codes = self._scheme.codes(module, stored_as)
        if not all(np.isfinite(field).all() for field in codes[1:] if field is not None):
            raise AbeleError(f"The scales of {module.name} in {self._tensors.path} hold NaN or infinity.")
        if order is not None:
            codes = codes._replace(codes=codes.codes[:, order])
        return Band(stored_as, module.rows, module.columns, stored_as.pack(codes), order)
