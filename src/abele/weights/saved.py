"""The folder that holds a quantised model. docs/models.md describes it."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from abele._files import check_version, read_bytes, read_json
from abele._tensor_file import ArraySpec, TensorFile, write_tensors
from abele.errors import AbeleError
from abele.weights.formats import format_from_json
from abele.weights.matrix import Band, Layout, Segment
from abele.weights.source import WeightSource
from abele.weights.spec import WeightSpec
from popxl_addons.durable import publish

VERSION = 2
MANIFEST = "abele.json"
_FORMAT = "abele-model"
# Not model.safetensors, which other libraries would take for float weights.
_WEIGHTS = "weights.safetensors"
FILES = (MANIFEST, _WEIGHTS)


def is_saved(folder: Path) -> bool:
    """Whether `folder` claims to hold a quantised model."""
    return (folder / MANIFEST).exists()


def check_copies(folder: Path) -> None:
    """Require that the configuration and the tokenizer are as they were saved. Users may edit theirs."""
    others = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name not in FILES)
    found = _crcs({path.relative_to(folder).as_posix(): read_bytes(path) for path in others})
    if found != read_json(folder / MANIFEST).get("copies"):
        raise AbeleError(f"The files in {folder} are not those that were saved.")


def _crcs(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def arrays_of(weights: Mapping[str, WeightSpec], layouts: Mapping[str, Layout]) -> dict[str, ArraySpec]:
    """The arrays that hold a model whose matrices have these `layouts`."""
    arrays: dict[str, ArraySpec] = {}
    for name, spec in weights.items():
        if spec.is_matrix:
            arrays |= {f"{name}.{part}": array for part, array in layouts[name].arrays().items()}
        else:
            arrays[name] = ArraySpec(spec.shape, np.dtype(np.float32))
    return arrays


class SavedWeights(WeightSource):
    """The memory-mapped arrays of a quantised model, which are checked to be `weights` and undamaged."""

    is_quantised = True

    def __init__(self, folder: Path, weights: Mapping[str, WeightSpec]) -> None:
        path = folder / MANIFEST
        self.manifest = manifest = read_json(path)
        if manifest.get("format") != _FORMAT:
            raise AbeleError(f"{path} does not describe a quantised model: its format is not {_FORMAT!r}.")
        if manifest.get("version") != 1:
            check_version(path, manifest.get("version"), VERSION)
        try:
            self._layouts = {
                name: _layout(manifest, spec, path) for name, spec in weights.items() if spec.is_matrix
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise AbeleError(f"The 'matrices' of {path} cannot be understood: {error!r}.") from error
        self._file = TensorFile(folder / _WEIGHTS)
        # Without its chat template, say, a model would still run, and reply differently.
        copies = manifest.get("copies")
        for name in copies if isinstance(copies, dict) else ():
            if not os.path.exists(folder / name):
                raise AbeleError(f"{folder} lacks {name}, which is one of the 'copies' in {MANIFEST}.")
        self._check(arrays_of(weights, self._layouts))

    def layout(self, spec: WeightSpec) -> Layout:
        return self._layouts[spec.name]

    def bands(self, spec: WeightSpec) -> list[Band]:
        layout = self.layout(spec)
        return layout.bands({part: self._file.map(f"{spec.name}.{part}") for part in layout.arrays()})

    def vector(self, spec: WeightSpec) -> np.ndarray:
        return self._file.map(spec.name)

    def _check(self, arrays: Mapping[str, ArraySpec]) -> None:
        for name, spec in arrays.items():
            if name not in self._file.names:
                raise AbeleError(f"{self._file.path} lacks the tensor {name}.")
            if self._file.spec(name) != spec:
                raise AbeleError(f"{name} in {self._file.path} is {self._file.spec(name)}, not {spec}.")
        if unused := self._file.names - arrays.keys():
            raise AbeleError(f"{self._file.path} has {min(unused)}, which config.json does not use.")
        self._file.verify()


def _layout(manifest: Mapping[str, Any], spec: WeightSpec, path: Path) -> Layout:
    rows, columns = spec.shape
    # Version 1 has one format for all the matrices of a role.
    by_role = manifest["version"] == 1
    entry = manifest["matrices"].get(spec.role if by_role else spec.name)
    if entry is None:
        raise AbeleError(f"The model's configuration needs the matrix {spec.name}, which {path} lacks.")
    if by_role:
        return Layout(columns, (Segment(format_from_json(entry), rows),))
    segments = tuple(
        Segment(format_from_json(s["format"]), s["rows"], s.get("permuted", False)) for s in entry
    )
    if any(type(s.rows) is not int or s.rows < 1 for s in segments) or sum(s.rows for s in segments) != rows:
        raise AbeleError(
            f"The segments of {spec.name} in {path} do not make the {rows} rows that config.json needs."
        )
    return Layout(columns, segments)


def save(
    folder: Path,
    weights: Mapping[str, WeightSpec],
    layouts: Mapping[str, Layout],
    blocks: Iterable[tuple[str, np.ndarray]],
    files: Mapping[str, bytes],
    record: Mapping[str, Any],
) -> None:
    """Make `folder`, whole or not at all, with the model's other `files`.

    Each of `blocks` names one of `arrays_of(weights, layouts)`, and gives its next rows. `record` says how
    the model was quantised. A `folder` that has anything in it is an `OSError`.
    """
    matrices = {name: [_entry(segment) for segment in layout.segments] for name, layout in layouts.items()}
    manifest = {"format": _FORMAT, "version": VERSION, **record, "matrices": matrices, "copies": _crcs(files)}
    folder.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        # A folder of its own gets the usual permissions, where mkdtemp's is private.
        staged = holder / "model"
        for name, content in {**files, MANIFEST: (json.dumps(manifest, indent=1) + "\n").encode()}.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
        with (staged / _WEIGHTS).open("wb") as file:
            write_tensors(file, arrays_of(weights, layouts), blocks)
        publish(staged, folder)
    finally:
        shutil.rmtree(holder)


def _entry(segment: Segment) -> dict[str, Any]:
    entry = {"rows": segment.rows, "format": segment.format.to_json()}
    return entry | {"permuted": True} if segment.is_permuted else entry
