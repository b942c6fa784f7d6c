"""Variables that are views of a memory map, of which a checkpoint holds a copy of the whole file."""

import json
import math
import shutil
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from popxl.extend import file_position
from popxl.tensor import Variable
from popxl_addons._checkpoint.directory import MAPPED_INDEX, MODEL

_VERSION = 1


def files_of(variables: Iterable[Variable]) -> set[Path]:
    """The files that back any of `variables`."""
    return {Path(position[0]).resolve() for position in map(_position_of, variables) if position}


def _position_of(variable: Variable) -> tuple[str, int] | None:
    return None if variable._memmap_arr is None else file_position(variable._memmap_arr)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


class Copies:
    """The mapped files that a save copies into `folder`, and where each variable is in them."""

    def __init__(self, folder: Path, taken: Collection[str]) -> None:
        self._folder, self._taken = folder, taken
        self._sources: dict[str, Path] = {}
        self._index: dict[str, dict[str, Any]] = {}

    def add(self, name: str, array: np.ndarray) -> bool:
        """Whether a copy of a file will hold `array`."""
        # A copy-on-write map does not hold its values in its file.
        position = file_position(array) if getattr(array.base, "mode", "c") != "c" else None
        if position is None:
            return False
        source = Path(position[0]).resolve()
        is_usable = source.name not in self._taken and source.suffix != ".npz" and source.name[0] != "."
        if not (is_usable and source.exists()) or self._sources.setdefault(source.name, source) != source:
            return False
        form = {"shape": list(array.shape), "dtype": str(array.dtype), "crc32": _checksum(array)}
        self._index[name] = {"file": source.name, "offset": position[1]} | form
        return True

    def write(self) -> None:
        for name, source in self._sources.items():
            shutil.copyfile(source, self._folder / MODEL / name)
        if self._index:
            (self._folder / MAPPED_INDEX).write_text(
                json.dumps({"version": _VERSION, "variables": self._index})
            )


@dataclass(frozen=True)
class Place:
    """Where a variable's bytes are. `file` is None if the checkpoint has lost it."""

    file_name: str
    file: Path | None
    offset: int
    shape: tuple[int, ...]
    dtype: str
    checksum: int | None = None

    def read(self, name: str, variable: Variable) -> np.ndarray:
        shape, dtype = variable.shape_on_host, np.dtype(variable.dtype.as_numpy())
        if self.file is None:
            fault = "it is missing"
        elif (self.shape, self.dtype) != (shape, str(dtype)):
            fault = f"it holds {self.dtype} {self.shape}, but the variable is {dtype} {shape}"
        elif not 0 <= self.offset <= self.file.stat().st_size - math.prod(shape) * dtype.itemsize:
            fault = "it is too short"
        else:
            array = np.fromfile(self.file, dtype, math.prod(shape), offset=self.offset).reshape(shape)
            if self.checksum in (None, _checksum(array)):
                return array
            fault = "its checksum is wrong"
        raise ValueError(
            f"{self.file or self.file_name} cannot be loaded into {name}: {fault}. No variable was changed."
        )


def places(files: Mapping[str, Path], variables: Mapping[str, Variable]) -> dict[str, Place]:
    """The variables that a checkpoint's copied files hold. Without an index, only `variables` can tell."""
    if MAPPED_INDEX in files:
        return _read_index(files)
    found = {}
    for name, variable in variables.items():
        position = _position_of(variable)
        if position and (file_name := f"{MODEL}/{Path(position[0]).resolve().name}") in files:
            dtype = str(np.dtype(variable.dtype.as_numpy()))
            found[name] = Place(file_name, files[file_name], position[1], variable.shape_on_host, dtype)
    return found


def copied_files(files: Mapping[str, Path]) -> set[str]:
    """Which of a checkpoint's `files` its index names."""
    return {place.file_name for place in places(files, {}).values()}


def _read_index(files: Mapping[str, Path]) -> dict[str, Place]:
    def place(entry: Mapping[str, Any]) -> Place:
        name = f"{MODEL}/{entry['file']}"
        return Place(
            name, files.get(name), int(entry["offset"]), tuple(entry["shape"]), entry["dtype"], entry["crc32"]
        )

    path = files[MAPPED_INDEX]
    try:
        index = json.loads(path.read_bytes())
        if index["version"] == _VERSION:
            return {name: place(entry) for name, entry in index["variables"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}. No variable was changed.") from error
    raise ValueError(f"{path} has version {index['version']}, which needs a later release of Abele.")
