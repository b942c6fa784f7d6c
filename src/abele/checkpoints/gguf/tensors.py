"""Which tensors of a GGUF file hold each weight, and a source that reads them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import gguf
import ml_dtypes
import numpy as np

from abele.architectures.architecture import Architecture
from abele.checkpoints.gguf.families import Family
from abele.checkpoints.gguf.settings import ROPE_TENSORS
from abele.errors import AbeleError
from abele.weights.formats import GGUF_FORMATS, Float32, Format, Quantized
from abele.weights.gguf.blocks import codes_from
from abele.weights.gguf.container import GgufFile
from abele.weights.matrix import Band, Layout, Segment, joined
from abele.weights.source import WeightSource
from abele.weights.spec import Kind, WeightSpec

_FLOATS = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
_REPACKED_VALUES = 2**20
_NAMES = {
    "embedding": "token_embd",
    "embedding_norm": "token_embd_norm",
    "positions": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "qkv": "attn_qkv",
    "output": "attn_output",
    "post_attention_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate_up": "ffn_up",
    "up": "ffn_up",
    "down": "ffn_down",
    "post_mlp_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "experts_gate_up": "ffn_gate_up_exps",
    "experts_down": "ffn_down_exps",
}
_NAMES_OF_PIECES = {"qkv": ("attn_q", "attn_k", "attn_v"), "gate_up": ("ffn_gate", "ffn_up")}


@dataclass(frozen=True)
class Place:
    """Consecutive rows of a weight: row `i` is row `order[i]` of the `tensors`, one above the other."""

    tensors: dict[str, tuple[int, ...]]
    order: np.ndarray


def places_of(
    spec: WeightSpec, architecture: Architecture, family: Family, present: Collection[str] = ()
) -> list[Place]:
    """Where a file has each part of a weight. `present` are the names of its tensors."""
    role, _, part = spec.role.partition(".")
    rows, *columns = spec.shape

    def named(stem: str) -> str:
        return f"{'' if spec.layer is None else f'blk.{spec.layer}.'}{stem}.{part or 'weight'}"

    if role == "experts_gate_up" and named(_NAMES[role]) not in present:
        shape = spec.experts, rows // spec.experts // 2, *columns
        order = np.arange(rows).reshape(2, spec.experts, -1).swapaxes(0, 1).ravel()
        return [Place({named("ffn_gate_exps"): shape, named("ffn_up_exps"): shape}, order)]
    if spec.kind is Kind.EXPERTS:
        return [Place({named(_NAMES[role]): (spec.experts, rows // spec.experts, *columns)}, np.arange(rows))]
    if len(spec.pieces) == 1:
        order = np.arange(rows)
        if role == "qkv" and family.sections:
            order = order.reshape(3, -1, architecture.head_width).swapaxes(0, 1).ravel()
        return [Place({named(_NAMES[role]): spec.shape}, order)]
    places = []
    for stem, piece in zip(_NAMES_OF_PIECES[role], spec.pieces, strict=True):
        order = np.arange(piece.rows)
        if family.neighbours and stem in ("attn_q", "attn_k"):
            order = order.reshape(-1, architecture.head_width // 2, 2).swapaxes(1, 2).ravel()
        places.append(Place({named(stem): piece.shape}, order))
    return places


def offset_of(spec: WeightSpec, family: Family) -> np.float32:
    """What a file has added to a vector."""
    return np.float32(family.norm_offset if spec.role.endswith("norm.weight") else 0)


class GgufWeights(WeightSource):
    """The tensors of `file`, which are checked to be the weights of `architecture` and nothing else."""

    def __init__(self, file: GgufFile, architecture: Architecture, family: Family) -> None:
        self._file, self._family = file, family
        self._places = {
            name: places_of(spec, architecture, family, file.tensors)
            for name, spec in architecture.weights.items()
        }
        wanted = {
            name: shape
            for places in self._places.values()
            for p in places
            for name, shape in p.tensors.items()
        }
        for name, shape in wanted.items():
            if name not in file.tensors:
                raise AbeleError(f"{file.path} lacks the tensor {name}.")
            if (found := file.tensors[name].shape) != shape:
                raise AbeleError(
                    f"{name} in {file.path} has the shape {found}, where its metadata needs {shape}."
                )
        if unused := file.tensors.keys() - wanted.keys() - set(ROPE_TENSORS):
            raise AbeleError(
                f"{file.path} has {min(unused)}, which a model of its architecture does not use."
            )
        self.is_quantised = any(tensor.type.name not in _FLOATS for tensor in file.tensors.values())

    def layout(self, spec: WeightSpec) -> Layout:
        segments: list[Segment] = []
        for place in self._places[spec.name]:
            stored_as = self._format(spec, place)
            above = segments.pop().rows if segments and segments[-1].format == stored_as else 0
            segments.append(Segment(stored_as, above + len(place.order)))
        return Layout(spec.shape[1], tuple(segments))

    def bands(self, spec: WeightSpec) -> list[Band]:
        return joined(band for place in self._places[spec.name] for band in self._bands(spec, place))

    def vector(self, spec: WeightSpec) -> np.ndarray:
        places = self._places[spec.name]
        stored = [
            floats_of(self._file, name).ravel()[place.order] for place in places for name in place.tensors
        ]
        return np.concatenate(stored) - offset_of(spec, self._family)

    def float_type(self, spec: WeightSpec) -> np.dtype:
        first, *others = {self._type(place) for place in self._places[spec.name]}
        return _FLOATS[first if first in _FLOATS and not others else "F32"]

    def rows(self, spec: WeightSpec, start: int, stop: int) -> np.ndarray:
        found = []
        for place in self._places[spec.name]:
            if len(order := place.order[max(start, 0) : max(stop, 0)]):
                found.append(self._gathered(place, order, as_floats=True))
            start, stop = start - len(place.order), stop - len(place.order)
        return np.concatenate(found)

    def _type(self, place: Place) -> str | None:
        """That of all its tensors, if they have one."""
        first, *others = {self._file.tensors[name].type.name for name in place.tensors}
        return None if others else first

    def _format(self, spec: WeightSpec, place: Place) -> Format:
        """Types that have no kernel are widened to float32, which holds them exactly."""
        if not self.is_quantised or spec.kind is Kind.ROUTER:
            return Float32()
        return GGUF_FORMATS.get(self._type(place) or "", Float32())

    def _bands(self, spec: WeightSpec, place: Place) -> Iterator[Band]:
        stored_as, columns = self._format(spec, place), spec.shape[1]
        step = stored_as.row_multiple * max(1, _REPACKED_VALUES // (stored_as.row_multiple * columns))
        for start in range(0, len(place.order), step):
            order = place.order[start : start + step]
            if not isinstance(stored_as, Quantized):
                yield Band.encode(stored_as, self._gathered(place, order, as_floats=True))
                continue
            codes = codes_from(str(self._type(place)), self._gathered(place, order, as_floats=False))
            if not all(np.isfinite(field).all() for field in codes[1:] if field is not None):
                raise AbeleError(f"{self._file.path} is damaged: {min(place.tensors)} holds NaN or infinity.")
            yield Band(stored_as, len(order), columns, stored_as.pack(codes))

    def _gathered(self, place: Place, order: np.ndarray, as_floats: bool) -> np.ndarray:
        """Rows of the tensors of a place, as their bytes or their values."""
        which, rows = np.divmod(order, len(place.order) // len(place.tensors))
        found = []
        for index, name in enumerate(place.tensors):
            if len(own := rows[which == index]):
                found.append(
                    floats_of(self._file, name, own) if as_floats else self._file.tensors[name].data[own]
                )
        return (
            found[0]
            if len(found) == 1
            else np.concatenate(found)[np.argsort(np.argsort(which, kind="stable"))]
        )


def floats_of(
    file: GgufFile, name: str, rows: Sequence[int] | np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Rows of a tensor, in float32."""
    tensor = file.tensors[name]
    try:
        return gguf.dequantize(tensor.data[rows], tensor.type).astype(np.float32, copy=False)
    except NotImplementedError as error:
        raise AbeleError(
            f"{name} in {file.path} has the type {tensor.type.name}, which the gguf package cannot decode."
        ) from error
