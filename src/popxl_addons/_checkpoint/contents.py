"""The files inside a checkpoint: one for each variable, and the session's JSON."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

import popxl
from popxl.tensor import Variable

_BFLOAT16 = popxl.bfloat16.as_numpy()
_CHUNK = 2**20


def write_array(folder: Path, key: str, array: np.ndarray) -> None:
    """Write `KEY.npz`."""
    if Path(key).name != key:
        raise ValueError(f"The variable name {key!r} is a path, so it cannot name a file of a checkpoint.")
    path = folder / f"{key}.npz"
    # np.savez cannot take the key "file". Mode "x" catches names that a file system confuses.
    with zipfile.ZipFile(path, "x") as archive, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        npy.write_array(member, np.asarray(array), allow_pickle=False)


def holds_a_variable(path: Path) -> bool:
    """Whether an `.npz` file has a checkpoint's form: one array, whose key is the file's name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == [f"{path.stem}.npy"]
    except (OSError, zipfile.BadZipFile):
        return False


def is_finite(array: np.ndarray) -> bool:
    """Whether `array` has no NaN or infinity."""
    if array.dtype.kind != "f" and array.dtype != _BFLOAT16:
        return True
    flat = array.reshape(-1)
    return all(np.isfinite(flat[start : start + _CHUNK]).all() for start in range(0, len(flat), _CHUNK))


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
            if (shape, dtype) != wanted and (shape, dtype) != _of_all_replicas(variable):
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
    return array.view(wanted[1])


def _of_all_replicas(variable: Variable) -> tuple[tuple[int, ...], np.dtype] | None:
    if variable.retrieval_mode != "all_replicas" or variable.replica_grouping.group_size == 1:
        return None
    return (variable.ir.replication_factor, *variable.shape), np.dtype(variable.dtype.as_numpy())


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(member)
    # NumPy's format has no name for bfloat16, and writes it as two opaque bytes.
    return shape, np.dtype(_BFLOAT16) if dtype == np.dtype("V2") else dtype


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
