"""The folder that holds a quantised model. docs/models.md describes it."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from abele._files import read_json
from abele._tensor_file import ArraySpec, TensorFile, write_tensors
from abele.errors import AbeleError
from abele.quantization.formats import FORMATS, Format

VERSION = 1
MANIFEST = "abele.json"
_FORMAT = "abele-model"
# Not model.safetensors, which other libraries would take for float weights.
_WEIGHTS = "weights.safetensors"
FILES = (MANIFEST, _WEIGHTS)


def is_saved(folder: Path) -> bool:
    """Whether `folder` claims to hold a quantised model."""
    return (folder / MANIFEST).exists()


class SavedWeights:
    """The memory-mapped arrays of a quantised model, and the formats of its matrices."""

    def __init__(self, folder: Path) -> None:
        path = folder / MANIFEST
        manifest = read_json(path)
        if manifest.get("format") != _FORMAT:
            raise AbeleError(f"{path} does not describe a quantised model: its format is not {_FORMAT!r}.")
        if manifest.get("version") != VERSION:
            raise AbeleError(
                f"{path} has format version {manifest.get('version')!r}, and this Abele reads version "
                f"{VERSION}. Upgrade Abele."
            )
        try:
            self.formats = {role: _parse_format(**entry) for role, entry in manifest["matrices"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise AbeleError(f"The 'matrices' of {path} cannot be understood: {error!r}.") from error
        self._file = TensorFile(folder / _WEIGHTS)

    def check(self, specs: Mapping[str, ArraySpec]) -> None:
        """Require the arrays that a model needs."""
        for name, spec in specs.items():
            if name not in self._file.names:
                raise AbeleError(f"{self._file.path} lacks the tensor {name}.")
            if self._file.spec(name) != spec:
                raise AbeleError(f"{name} in {self._file.path} is {self._file.spec(name)}, not {spec}.")

    def array(self, name: str) -> np.ndarray:
        """One array, which is read as it is used."""
        return self._file.map(name)


def _parse_format(bits: int, **fields: int) -> Format:
    if any(type(size) is not int or size <= 0 or size % 4 for size in fields.values()):
        raise ValueError(f"{fields} is not a positive multiple of 4")
    return FORMATS[bits](**fields)


def save(
    folder: Path,
    formats: Mapping[str, Format],
    specs: Mapping[str, ArraySpec],
    blocks: Iterable[tuple[str, np.ndarray]],
    files: Iterable[Path],
    record: Mapping[str, Any],
) -> None:
    """Make `folder`, whole or not at all, from `blocks` of the arrays and copies of `files`.

    `record` says how the model was quantised. A `folder` that has anything in it is an `OSError`.
    """
    matrices = {role: {"bits": f.bits, **dataclasses.asdict(f)} for role, f in formats.items()}  # type: ignore[call-overload]
    manifest = {"format": _FORMAT, "version": VERSION, **record, "matrices": matrices}
    folder.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        # A folder of its own gets the usual permissions, where mkdtemp's is private.
        staged = holder / "model"
        staged.mkdir()
        write_tensors(staged / _WEIGHTS, specs, blocks)
        for path in files:
            _write_durably(staged / path.name, path.read_bytes())
        _write_durably(staged / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())
        _sync_folder(staged)
        staged.rename(folder)
        _sync_folder(folder.parent)
    finally:
        shutil.rmtree(holder)


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
