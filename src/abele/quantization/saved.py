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

from abele._files import check_version, read_json
from abele._tensor_file import ArraySpec, TensorFile, write_tensors
from abele.errors import AbeleError
from abele.weights.formats import Format, format_from_json
from popxl_addons.durable import publish

VERSION = 1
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
    try:
        found = _crcs(path for path in folder.iterdir() if path.name not in FILES and path.name[0] != ".")
    except OSError as error:
        raise AbeleError(f"Cannot read {folder}: {error}.") from error
    # The first release recorded none.
    if found != read_json(folder / MANIFEST).get("copies", found):
        raise AbeleError(f"The files in {folder} are not those that were saved.")


def _crcs(files: Iterable[Path]) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in files}


class SavedWeights:
    """The memory-mapped arrays of a quantised model, and the formats of its matrices."""

    def __init__(self, folder: Path) -> None:
        path = folder / MANIFEST
        manifest = read_json(path)
        if manifest.get("format") != _FORMAT:
            raise AbeleError(f"{path} does not describe a quantised model: its format is not {_FORMAT!r}.")
        check_version(path, manifest.get("version"), VERSION)
        try:
            self.formats = {role: format_from_json(entry) for role, entry in manifest["matrices"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise AbeleError(f"The 'matrices' of {path} cannot be understood: {error!r}.") from error
        self._file = TensorFile(folder / _WEIGHTS)
        # Without its chat template, say, a model would still run, and reply differently.
        copies = manifest.get("copies")
        for name in copies if isinstance(copies, dict) else ():
            if not os.path.exists(folder / name):
                raise AbeleError(f"{folder} lacks {name}, which is one of the 'copies' in {MANIFEST}.")

    def check(self, specs: Mapping[str, ArraySpec]) -> None:
        """Require the arrays that a model needs, undamaged, and no others."""
        for name, spec in specs.items():
            if name not in self._file.names:
                raise AbeleError(f"{self._file.path} lacks the tensor {name}.")
            if self._file.spec(name) != spec:
                raise AbeleError(f"{name} in {self._file.path} is {self._file.spec(name)}, not {spec}.")
        if unused := self._file.names - specs.keys():
            raise AbeleError(f"{self._file.path} has {min(unused)}, which config.json does not use.")
        self._file.verify()

    def array(self, name: str) -> np.ndarray:
        """One array, which is read as it is used."""
        return self._file.map(name)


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
    matrices = {role: f.to_json() for role, f in formats.items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        # A folder of its own gets the usual permissions, where mkdtemp's is private.
        staged = holder / "model"
        staged.mkdir()
        copies = _crcs(Path(shutil.copyfile(path, staged / path.name)) for path in files)
        manifest = {"format": _FORMAT, "version": VERSION, **record, "matrices": matrices, "copies": copies}
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        with (staged / _WEIGHTS).open("wb") as file:
            write_tensors(file, specs, blocks)
        publish(staged, folder)
    finally:
        shutil.rmtree(holder)
