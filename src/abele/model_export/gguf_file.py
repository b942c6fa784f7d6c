"""Writing a GGUF file, a matrix at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from abele._progress import Progress
from abele.checkpoints.gguf.families import FAMILIES, NAMES, Family
from abele.checkpoints.gguf.tensors import Place, offset_of, places_of
from abele.checkpoints.names import split_revision
from abele.errors import AbeleError
from abele.model_export.gguf_settings import metadata_of, require_same
from abele.model_export.gguf_types import encoded, row_bytes, type_for
from abele.model_export.gguf_vocabulary import vocabulary_metadata
from abele.model_export.merging import Merged
from abele.weights.spec import WeightSpec

_VALUES_AT_ONCE = 2**22
# llama.cpp does not let these share their embedding with their head.
_NEVER_TIED = ("olmo2", "gptneox")


@dataclass(frozen=True)
class _Rows:
    """The rows of a weight from `start` that go to a `place`, in a `type`."""

    spec: WeightSpec
    start: int
    place: Place
    type: str


def write_gguf(merged: Merged, path: Path, progress: Progress) -> dict[str, int]:
    """Returns how many matrices have each type."""
    model, architecture = merged.model, merged.model.architecture
    kind = (model.parsed("config.json") or {})["model_type"]
    if kind not in NAMES or (kind == "gemma2" and not architecture.is_tied):
        raise AbeleError(f"llama.cpp cannot run this {kind} model, so it cannot be written as GGUF.")
    name, family = NAMES[kind], FAMILIES[NAMES[kind]]
    plan = list(_plan(merged, name, family))
    metadata, factors = metadata_of(architecture, name)
    shapes = {tensor: shape for rows in plan for tensor, shape in rows.place.tensors.items()}
    require_same(architecture, metadata, shapes, factors)
    types = Counter(rows.type for rows in plan if rows.spec.is_matrix for _ in rows.place.tensors)

    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    writer.add_name(Path(split_revision(model.original)[0]).name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    usual = types.most_common(1)[0][0]
    labels = (f"ALL_{usual}", f"MOSTLY_{usual}", f"MOSTLY_{usual}_M")
    writer.add_file_type(next(gguf.LlamaFileType[x] for x in labels if x in gguf.LlamaFileType.__members__))
    for key, value in (metadata | vocabulary_metadata(model)).items():
        _add(writer, key, value)
    for tensor, values in factors.items():
        writer.add_tensor_info(tensor, [len(values)], np.dtype(np.float32), 4 * len(values))
    for rows in plan:
        for tensor, (*leading, columns) in rows.place.tensors.items():
            shape = *leading, row_bytes(rows.type, columns)
            writer.add_tensor_info(
                tensor, shape, np.dtype(np.uint8), int(np.prod(shape)), gguf.GGMLQuantizationType[rows.type]
            )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in factors.values():
            writer.write_tensor_data(np.array(values, np.float32))
        for done, rows in enumerate(plan):
            progress("Writing", done / len(plan))
            for data in np.split(
                _data(merged, rows, family)[np.argsort(rows.place.order)], len(rows.place.tensors)
            ):
                writer.write_tensor_data(data)
    finally:
        writer.close()
    return dict(types)


def _plan(merged: Merged, name: str, family: Family) -> Iterator[_Rows]:
    architecture = merged.model.architecture
    for spec in architecture.weights.values():
        start = 0
        for place in places_of(spec, architecture, family):
            stop = start + len(place.order)
            rows = _Rows(spec, start, place, type_for(merged, spec, start, stop) if spec.is_matrix else "F32")
            yield rows
            if spec.role == "embedding" and architecture.is_tied and name in _NEVER_TIED:
                yield replace(rows, place=places_of(replace(spec, role="head"), architecture, family)[0])
            start = stop


def _data(merged: Merged, rows: _Rows, family: Family) -> np.ndarray:
    spec, stop = rows.spec, rows.start + len(rows.place.order)
    if not spec.is_matrix:
        return merged.model.weights.vector(spec)[rows.start : stop] + offset_of(spec, family)
    step = max(1, _VALUES_AT_ONCE // spec.shape[1])
    return np.concatenate(
        [encoded(merged, spec, at, min(at + step, stop), rows.type) for at in range(rows.start, stop, step)]
    )


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    # llama.cpp wants its counts unsigned, but for this one.
    is_count = type(value) is int and key != "general.sampling.top_k"
    writer.add_key_value(
        key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
    )
