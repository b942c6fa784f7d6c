"""The output folder: an adapter, and the state that training resumes from. See docs/finetuning.md."""

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from abele._files import check_version
from abele._tensor_file import TensorFile, tensor_bytes
from abele.errors import AbeleError
from abele.finetuning.trainer import State
from popxl_addons.durable import publish

VERSION = 2
STATE = "training_state.safetensors"
_FORMAT = "abele-training"
_UNFINISHED = ".abele-unfinished"

Settings: TypeAlias = Mapping[str, Any]


@dataclass
class Run:
    """A run so far. `settings` are all that decides its steps, and `losses` has one entry for each.

    If it `diverged` after this state, it may be resumed with another learning rate.
    """

    settings: Settings
    state: State
    losses: list[float]
    initial_held_out_loss: float
    diverged: bool = False


class Output:
    """A folder that is empty or holds a run, and that no other process is training into."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / STATE
        self._record = self._read_record() if self._path.exists() else None
        if self._record is None and set(os.listdir(folder)) - {_UNFINISHED}:
            raise AbeleError(
                f"{folder} already holds something that is not a run to resume. Name a new or empty folder."
            )

    def _read_record(self) -> dict[str, Any]:
        self._file = TensorFile(self._path)
        metadata = self._file.metadata
        if metadata.get("format") != _FORMAT:
            raise AbeleError(f"{self._path} is not the state of a run: its format is not {_FORMAT!r}.")
        self._is_version_1 = metadata.get("version") == "1"
        if not self._is_version_1:
            check_version(self._path, metadata.get("version"), str(VERSION))
        try:
            # Version 1 may have no checksum.
            if metadata.get("run_crc32") not in (None, _checksum(metadata["run"])):
                raise AbeleError(f"{self._path} is damaged: its record does not match its checksum.")
            record = json.loads(metadata["run"])
            return {
                "settings": dict(record["settings"]),
                "losses": [float(loss) for loss in record["losses"]],
                "initial_held_out_loss": float(record["initial_held_out_loss"]),
                "diverged": bool(record.get("diverged")),
            }
        except (KeyError, TypeError, ValueError) as error:
            raise AbeleError(f"The record in {self._path} cannot be understood: {error!r}.") from error

    def resume(self, settings: Settings, like: State, upgraded: Callable[[Settings], Settings]) -> Run | None:
        """The saved run, if it has taken a step. It must have these settings, and arrays like `like`'s.

        `upgraded` gives the settings that those in version 1 stand for.
        """
        if self._record is None or not self._record["losses"]:
            return None
        recorded = upgraded(self._record["settings"]) if self._is_version_1 else self._record["settings"]
        for name, value in settings.items():
            if name == "learning_rate" and self._record["diverged"]:
                continue
            if (saved := recorded.get(name)) != value:
                label = name.removesuffix("_sha256").replace("_", " ")
                how = f"different {label}" if name.endswith("_sha256") else f"{label} {saved}, not {value}"
                raise AbeleError(
                    f"{self._folder} holds a run with {how}. Resume it as it was, or name another folder."
                )
        for name, array in like.arrays().items():
            if name not in self._file.names or self._file.spec(name) != (array.shape, array.dtype):
                raise AbeleError(f"{self._path} lacks the tensor {name}, as {array.dtype} {array.shape}.")
        self._file.verify()
        arrays = {name: self._file.read(name) for name in like.arrays()}
        run = Run(state=State.from_arrays(len(self._record["losses"]), arrays), **self._record)
        return replace(run, settings=settings)

    def save(self, run: Run, files: Mapping[str, bytes]) -> None:
        """Write the state, which marks the folder as a run's, and then `files`. Each is replaced whole."""
        record = json.dumps({key: value for key, value in vars(run).items() if key != "state"})
        metadata = {"format": _FORMAT, "version": str(VERSION), "run": record, "run_crc32": _checksum(record)}
        for name, content in {STATE: tensor_bytes(run.state.arrays(), metadata), **files}.items():
            with _writing(self._folder):
                (self._folder / _UNFINISHED).write_bytes(content)
                publish(self._folder / _UNFINISHED, self._folder / name)


def _checksum(record: str) -> str:
    return f"{zlib.crc32(record.encode()):08x}"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Output]:
    """`folder`, locked. If it is made here and nothing is saved, it is removed again."""
    if folder.exists() and not folder.is_dir():
        raise AbeleError(f"{folder} already holds something: it is a file. Name a new or empty folder.")
    is_new = not folder.exists()
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            is_new = False
            raise AbeleError(f"Another process is training into {folder}.") from error
        yield Output(folder)
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        os.close(descriptor)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AbeleError(f"Cannot write {folder}: {error.strerror}.") from error
