"""The folder that keeps finished work, so that quantising goes on from there after a kill."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from abele._tensor_file import ArraySpec, TensorFile, write_tensors
from abele.errors import AbeleError

_JOB, _NOTES = "job", "notes"


class Workspace:
    """Results by name. Each is arrays, with notes that JSON can hold."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, name: str, arrays: Mapping[str, np.ndarray], notes: Any = None) -> None:
        specs = {key: ArraySpec(array.shape, array.dtype) for key, array in arrays.items()}
        with (self.folder / name).open("wb") as file:
            write_tensors(file, specs, arrays.items(), {_NOTES: json.dumps(notes)})

    def has(self, name: str) -> bool:
        """Whether a result is there, whole."""
        try:
            TensorFile(self.folder / name).verify()
        except AbeleError:
            return False
        return True

    def notes(self, name: str) -> Any:
        return json.loads(TensorFile(self.folder / name).metadata[_NOTES])

    def arrays(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        file = TensorFile(self.folder / name)
        return ((key, file.read(key)) for key in sorted(file.names))


@contextlib.contextmanager
def workspace(folder: Path, job: str) -> Iterator[Workspace]:
    """`folder`, to this process alone, and emptied unless it was left by the same `job`.

    It is removed when the job is done, or cannot be done.
    """
    with _locked(folder):
        work = Workspace(folder)
        if not (work.has(_JOB) and work.notes(_JOB) == job):
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            work.put(_JOB, {}, job)
        try:
            yield work
        except (AbeleError, FileExistsError):
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # The process that held it may have removed it.
            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                is_held = os.path.samestat(os.fstat(descriptor), folder.stat())
            except FileNotFoundError:
                continue
            if is_held:
                yield
                return
