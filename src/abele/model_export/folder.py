"""Writing a folder in Hugging Face's layout, with float weights or compressed ones."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from abele._progress import Progress
from abele._tensor_file import ArraySpec, write_tensors
from abele.architectures.architecture import HEAD
from abele.checkpoints.checkpoint import CONFIG
from abele.errors import AbeleError
from abele.model_export.compressed_tensors import Scheme
from abele.model_export.merging import Merged
from abele.weights.spec import Kind, Piece, WeightSpec

_VALUES_AT_ONCE = 2**22


class _Rows(NamedTuple):
    """The rows of a weight that make one piece."""

    spec: WeightSpec
    start: int
    stop: int
    piece: Piece

    @property
    def is_linear(self) -> bool:
        return self.spec.kind in (Kind.PROJECTION, Kind.EXPERTS) and len(self.piece.shape) == 2


def write_folder(
    merged: Merged, folder: Path, dtype_name: str, compress: bool, progress: Progress
) -> dict[str, int]:
    """Returns how many matrices have each type."""
    model, dtype, plan = merged.model, jnp.dtype(dtype_name), list(_plan(merged))
    config, scheme = _config(merged) | {"dtype": dtype_name}, None
    if compress:
        if any(rows.spec.transposed for rows in plan):
            raise AbeleError("compressed-tensors holds only linear layers, and this model's are Conv1D.")
        scheme = Scheme.holding((merged.format_of(*r[:3]), r.spec.shape[1]) for r in plan if r.is_linear)
        others = (r.piece.module for r in plan if r.spec.kind is Kind.ROUTER or r.spec.role == "head")
        config["quantization_config"] = scheme.settings(sorted({HEAD, *others}))

    arrays = {}
    for spec, _, _, piece in (rows for rows in plan if not (scheme and rows.is_linear)):
        arrays[piece.name] = ArraySpec(piece.shape[:: -1 if spec.transposed else 1], dtype)
    for *_, piece in (rows for rows in plan if scheme and rows.is_linear):
        assert scheme
        arrays |= {
            f"{piece.module}.{part}": x
            for part, x in scheme.arrays(piece.rows, piece.shape[1], dtype).items()
        }

    def blocks() -> Iterator[tuple[str, np.ndarray]]:
        for done, rows in enumerate(plan):
            progress("Writing", done / len(plan))
            if scheme and rows.is_linear:
                yield from (
                    (f"{rows.piece.module}.{part}", x) for part, x in scheme.encoded(merged, *rows[:3])
                )
            else:
                yield from ((rows.piece.name, block) for block in _floats(merged, rows))

    folder.mkdir()
    for name, content in {**model.files, CONFIG: (json.dumps(config, indent=2) + "\n").encode()}.items():
        (folder / name).write_bytes(content)
    with (folder / "model.safetensors").open("wb") as file, np.errstate(over="raise"):
        try:
            write_tensors(file, arrays, blocks(), {"format": "pt"})
        except FloatingPointError as error:
            raise AbeleError(f"A weight is too large for {dtype_name}.") from error
    return dict(
        Counter(str(scheme) if scheme and r.is_linear else dtype_name for r in plan if r.spec.is_matrix)
    )


def _plan(merged: Merged) -> Iterator[_Rows]:
    for spec in merged.model.architecture.weights.values():
        start = 0
        for piece in spec.pieces:
            yield _Rows(spec, start, start + piece.rows, piece)
            start += piece.rows


def _floats(merged: Merged, rows: _Rows) -> Iterator[np.ndarray]:
    spec, start, stop, _ = rows
    if not spec.is_matrix:
        yield merged.model.weights.vector(spec)[start:stop]
    elif spec.transposed:
        yield merged.floats(spec, start, stop).T
    else:
        step = max(1, _VALUES_AT_ONCE // spec.shape[1])
        yield from (merged.floats(spec, at, min(at + step, stop)) for at in range(start, stop, step))


def _config(merged: Merged) -> dict[str, Any]:
    """The model's own, without what described the files that it came from."""
    config = merged.model.parsed(CONFIG) or {}
    if "text_config" in config:
        # Only the text model has been read.
        shared = {key: value for key, value in config.items() if key.endswith("_token_id")}
        tied = {"tie_word_embeddings": merged.model.architecture.is_tied}
        config = (
            shared
            | config["text_config"]
            | tied
            | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        )
    return {
        k: v
        for k, v in config.items()
        if k not in ("quantization", "quantization_config", "torch_dtype", "auto_map")
    }
