"""The headerless files behind memory-mapped variables."""

import math
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np

import popdist
from popxl_addons.durable import publish

_POLL_SECONDS = 0.1
_WAIT_SECONDS = 3600


def path_for(directory: str | os.PathLike[str], name: str) -> Path:
    """Where the variable called `name` is kept."""
    relative = Path(f"{name}.npy")
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"The variable name {name!r} leads outside the directory {directory}.")
    return Path(directory).expanduser() / relative


def open_or_create(
    path: Path,
    shape: tuple[int, ...],
    dtype: np.dtype,
    fill: Callable[[np.ndarray], None] | None,
    read_only_if_exists: bool,
) -> np.memmap:
    """Map the file at `path`. If there is none, the first process makes it, of zeros or with `fill`."""
    read_only = read_only_if_exists and path.exists()
    if not path.exists():
        if popdist.getInstanceIndex() == 0:
            _create(path, shape, dtype, fill)
        else:
            _wait_for(path)
    # NumPy would pad a short file and ignore the end of a long one.
    size, needed = path.stat().st_size, math.prod(shape) * dtype.itemsize
    if size != needed:
        raise ValueError(
            f"{path} has {size} bytes, but {dtype} data of shape {shape} takes {needed}. "
            "It must be raw data with no header; delete it to have it made again."
        )
    return np.memmap(path, dtype, "r" if read_only else "r+", shape=shape)


def _create(
    path: Path, shape: tuple[int, ...], dtype: np.dtype, fill: Callable[[np.ndarray], None] | None
) -> None:
    # Under another name until it is whole, since a file that exists is trusted.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        array = np.memmap(partial, dtype, "w+", shape=shape)
        if fill is not None:
            fill(array)
        array.flush()
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _wait_for(path: Path) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Instance 0 has not made {path} in {_WAIT_SECONDS} s. Is the directory shared?"
            )
        time.sleep(_POLL_SECONDS)
