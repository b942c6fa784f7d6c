"""The files inside a checkpoint: one for each variable, and the session's JSON."""

import json
import math
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from popxl.tensor import Variable


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `NAME.npz` for each array or, for a view of a memory map, a copy of the mapped file."""
    folder.mkdir()
    copied: dict[str, Path] = {}
    for name, array in arrays.items():
        if Path(name).name != name:
            raise ValueError(
                f"The variable name {name!r} is a path, so it cannot name a file of a checkpoint."
            )
        # A copy-on-write map does not hold its values in its file.
        source = mapped_file(array.base) if getattr(array.base, "mode", "c") != "c" else None
        if source is None or copied.setdefault(source.name, source) != source:
            _write_npz(folder / f"{name}.npz", name, array)
    for file_name, source in copied.items():
        shutil.copyfile(source, folder / file_name)


def mapped_file(array: object) -> Path | None:
    """The file behind `array`, if it is a memory map."""
    return Path(array.filename).resolve() if isinstance(array, np.memmap) and array.filename else None


def _write_npz(path: Path, key: str, array: np.ndarray) -> None:
    # np.savez cannot take the key "file". Mode "x" catches names that a file system confuses.
    with zipfile.ZipFile(path, "x") as archive, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        npy.write_array(member, np.asarray(array), allow_pickle=False)


def host_bytes(variable: Variable) -> int:
    """The size of the array that `read_array` gives."""
    return math.prod(variable.shape_on_host) * np.dtype(variable.dtype.as_numpy()).itemsize


def read_array(path: Path, key: str, variable: Variable) -> np.ndarray:
    """The array `key` of an `.npz` file, which must be whole and have the variable's host shape and dtype."""
    wanted = (variable.shape_on_host, np.dtype(variable.dtype.as_numpy()))
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as member:
            # The header is checked first, so that it cannot ask for more memory than the variable has.
            shape, dtype = _read_header(member)
            if (shape, dtype) != wanted:
                raise ValueError(f"it holds {dtype} {shape}, but the variable is {wanted[1]} {wanted[0]}")
            member.seek(0)
            array = npy.read_array(member, allow_pickle=False)
            # Reaching the end is also what makes zipfile verify the checksum.
            if member.read(1):
                raise ValueError("it holds more data than its header says")
    except (
        ValueError,
        KeyError,
        EOFError,
        OSError,
        RuntimeError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"{path} cannot be loaded into {key}: {error}. No variable was changed.") from error
    return array


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(member)
    return shape, dtype


def write_session_info(path: Path, info: Mapping[str, Any]) -> None:
    """Write `info` as JSON, with any NumPy values as plain numbers and lists."""
    path.write_text(json.dumps(info, default=_plain))


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"The session state is saved as JSON, which cannot hold {value!r}.")


def read_session_info(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        info = json.loads(path.read_bytes())
        if not isinstance(info, dict):
            raise ValueError("it does not hold a JSON object")
        if not isinstance(info.get("steps", 0), int | float):
            raise ValueError(f"its steps are {info['steps']!r}, not a number")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}. No variable was changed.") from error
    return info
