"""Putting matrices in GGUF's types, with the same codes wherever a type can hold them."""

import gguf
import numpy as np

from abele.model_export.merging import Merged, regrouped
from abele.weights.formats import GGUF_FORMATS, Codes, Format, Quantized
from abele.weights.gguf.blocks import bytes_from
from abele.weights.spec import Kind, WeightSpec

_BLOCK = 32
_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def type_for(merged: Merged, spec: WeightSpec, start: int, stop: int) -> str:
    """The type for some rows of a matrix. Quantised ones that no type can hold are rounded to 8 bits."""
    stored_as, columns = merged.format_of(spec, start, stop), spec.shape[1]
    if spec.kind is Kind.ROUTER or spec.role == "positions":
        return "F32"
    if not merged.model.weights.is_quantised:
        return _FLOATS[merged.exact_dtype]
    for name, theirs in GGUF_FORMATS.items():
        if stored_as == theirs and name != "F32" and columns % _sizes(name)[0] == 0:
            return name
    return "F32" if columns % _BLOCK else _with_the_same_codes(stored_as) or "Q8_0"


def row_bytes(name: str, columns: int) -> int:
    weights, size = _sizes(name)
    return columns // weights * size


def encoded(merged: Merged, spec: WeightSpec, start: int, stop: int, name: str) -> np.ndarray:
    """The bytes of each of those rows, in the type that `type_for` gave."""
    stored_as, theirs, columns = merged.format_of(spec, start, stop), GGUF_FORMATS[name], spec.shape[1]
    if not isinstance(theirs, Quantized):
        return np.ascontiguousarray(theirs.encode(merged.floats(spec, start, stop))[0]).view(np.uint8)
    if stored_as == theirs:
        return bytes_from(name, merged.codes(spec, start, stop))
    if _with_the_same_codes(stored_as) != name:
        return bytes_from(
            name, theirs.unpack(theirs.encode(merged.floats(spec, start, stop)), (stop - start, columns))
        )
    assert isinstance(stored_as, Quantized)
    codes = merged.codes(spec, start, stop)
    floats = (
        None if x is None else regrouped(x, stored_as.group_size, _BLOCK, columns)
        for x in stored_as.scales_and_offsets(codes)
    )
    recoded = np.searchsorted(theirs.levels, stored_as.levels).astype(np.uint8)[codes.codes]
    return bytes_from(name, Codes(recoded, *theirs.round_scales(*floats)[1:]))  # type: ignore[arg-type]


def _with_the_same_codes(stored_as: Format) -> str | None:
    """The smallest type that has all the levels of a format. Only its scales are then rounded, to float16."""
    if not isinstance(stored_as, Quantized) or stored_as.group_size % _BLOCK:
        return None
    for name in ("Q4_0", "IQ4_NL", "Q5_0", "Q8_0") if stored_as.offsets == "none" else ("Q4_1", "Q5_1"):
        theirs = GGUF_FORMATS[name]
        if isinstance(theirs, Quantized) and np.isin(stored_as.levels, theirs.levels).all():
            return name
    return None


def _sizes(name: str) -> tuple[int, int]:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
