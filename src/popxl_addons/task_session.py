"""A Session that knows its streams and its state by name, and keeps checkpoints."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np

import popdist
import popxl
from popxl import DeviceToHostStream, HostToDeviceStream
from popxl.extend import require_memory
from popxl.tensor import HostScalarTensor, Variable
from popxl_addons import _wandb
from popxl_addons._checkpoint import contents, directory, mapped
from popxl_addons._checkpoint.retention import Saves
from popxl_addons.durable import publish
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.streams import InputStreams, OutputStreams

__all__ = ["TaskSession", "initialise_memmap_dir_from_checkpoint", "write_variables_pb"]

logger = logging.getLogger(__name__)

_Report: TypeAlias = Literal["none", "warn", "error"]
_PathLike: TypeAlias = str | os.PathLike[str]
_WANDB_SCHEME = "wandb://"


def write_variables_pb(session: popxl.Session, weights: Mapping[Variable, HostScalarTensor]) -> None:
    """The same as `session.write_variables_data(weights)`."""
    session.write_variables_data(weights)


class TaskSession(popxl.Session):
    """A `popxl.Session` with checkpoints. Pass the arguments of that class, such as `ir`, by keyword.

    Attributes:
        inputs, outputs: The streams, by name.
        state: The variables that a checkpoint holds, named by their paths in this tree.
        session_state: JSON data that a checkpoint holds. `"steps"` counts the runs.
        max_checkpoints: How many of the directories that this session saves to are kept, the
            latest ones. With None or 0, all are.
    """

    def __init__(
        self,
        inputs: Iterable[HostToDeviceStream],
        outputs: Iterable[DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int | None = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.inputs = inputs if isinstance(inputs, InputStreams) else InputStreams.from_streams(inputs)
        self.outputs = outputs if isinstance(outputs, OutputStreams) else OutputStreams.from_streams(outputs)
        self.state = state
        self.session_state: dict[str, Any] = {"steps": 0}
        self.max_checkpoints = max_checkpoints
        self._dataloader: Any = None
        self._saves = Saves()
        self._run_under_way: tuple[int, object] | None = None

    @property
    def dataloader(self) -> Any:
        """What a checkpoint calls `save(filename)` and `resume(filename=...)` on; None until it is set."""
        if self._dataloader is None:
            logger.warning("The session has no dataloader.")
        return self._dataloader

    @dataloader.setter
    def dataloader(self, dataloader: Any) -> None:
        if not (hasattr(dataloader, "save") and hasattr(dataloader, "resume")):
            raise ValueError(f"A dataloader needs the methods `save` and `resume`, unlike {dataloader!r}.")
        self._dataloader = dataloader

    def run(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        downcast_inputs: bool = True,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """As `Session.run`, and add one to `session_state["steps"]`."""
        with self._turn():
            try:
                self._run_under_way = self.session_state.get("steps", 0), self._state.last_counters
                outputs = super().run(inputs, downcast_inputs)
                self._count_step()
            except BaseException:
                self._count_step()
                raise
            finally:
                self._run_under_way = None
        return outputs

    def _count_step(self) -> None:
        """Ctrl-C, or a save in a signal's handler, can come before or after the variables take a step."""
        if self._run_under_way and self._run_under_way[1] is not self._state.last_counters:
            self.session_state["steps"] = self._run_under_way[0] + 1

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into `session_state`."""
        self.session_state.update(info)

    def get_named_tensors_data(self) -> NamedTensorData:
        """The current value of each variable of `state`. Later fetches update the arrays in place."""
        data = self.get_tensors_data(self.state.values_flat())
        return NamedTensorData.from_dict({name: data[t] for name, t in self.state.to_dict().items()})

    def load_from_session(self, src: "TaskSession", report_missing: _Report = "none") -> None:
        """Copy the values of the variables that have the same name in the `state` of `src`.

        `report_missing` says what to do about names that only one of the two has.
        """
        ours, theirs = self._variables_by_name(), src._variables_by_name()
        _compare_names("Variables", ours, theirs, "the source session", report_missing)
        names = [name for name in theirs if name in ours]
        with src._turn():
            values = list(src._latest_values([theirs[name] for name in names], "copy the source session"))
        self._restore({ours[name]: value for name, value in zip(names, values, strict=True)})

    def wandb_histogram(self, name: str, step: int, data: np.ndarray) -> None:
        """Log `NAME:histogram` of the finite values to Weights & Biases, and `NAME:not_finite`, a count."""
        _wandb.log_histogram(name, step, data)

    def wandb_variable_histograms(self, step: int = 0) -> None:
        """`wandb_histogram` of each variable of `state`."""
        for name, data in self.get_named_tensors_data().to_dict().items():
            self.wandb_histogram(name, step, data)

    def save_checkpoint(self, checkpoint_dir: _PathLike) -> None:
        """Save `state`, `session_state` and any dataloader, to a directory or to `wandb://NAME`.

        However the save ends, the directory has its old checkpoint or the new one, whole.
        Checkpoints beyond `max_checkpoints` are deleted only once the new one is on the disk.
        Variables that have turned NaN or infinite never replace the last checkpoint from before that.
        """
        variables = self._variables_by_name()
        with self._turn():
            self._count_step()
            values = self._latest_values(variables.values(), "save a checkpoint")
            if popdist.getInstanceIndex() != 0:
                return
            arrays = zip(variables, values, strict=True)
            if artifact := _artifact_name(checkpoint_dir):
                with tempfile.TemporaryDirectory() as folder:
                    self._write_files(Path(folder), arrays, ())
                    _wandb.save_artifact(artifact, folder)
                return

            path = Path(checkpoint_dir).expanduser().resolve()
            in_use = mapped.files_of(self.ir.main_graph.variables)
            is_new = not path.exists()
            with directory.replacing(path, self._saves.replaced_by_save(path) - in_use) as staging:
                taken = {file.name for file in in_use if file.parent == path / directory.MODEL}
                not_finite = self._write_files(staging, arrays, taken)
                self._saves.check_replaceable(path, not_finite)
                written = directory.identities(staging)
            self._saves.record(path, written, not_finite, is_new)
            self._saves.delete_beyond(self.max_checkpoints, in_use)

    def load_checkpoint(
        self, checkpoint_dir: _PathLike, report_missing: _Report = "warn", skip_memmap: bool = False
    ) -> None:
        """Load what `save_checkpoint` saved. Variables that the checkpoint lacks keep their values.

        `report_missing` says what to do about variables, and keys of `session_state`, that only
        one side has. A path that holds no checkpoint raises `FileNotFoundError`, and a damaged or
        mismatched file `ValueError`, before anything changes. `skip_memmap` has no effect.
        """
        with self._turn():
            # Instance 0 may still be writing it.
            self._agreement.require("load a checkpoint into")
            path = _locate(checkpoint_dir)
            files = directory.require_files(path)
            variables = self._variables_by_name()
            saved = {file.stem: file for file in files.values() if file.suffix == ".npz"}
            places = mapped.places(files, {name: v for name, v in variables.items() if name not in saved})
            _compare_names("Variables", variables, {*saved, *places}, str(path), report_missing)
            info = {"steps": 0}
            if directory.SESSION_INFO in files:
                info = contents.read_session_info(files[directory.SESSION_INFO])
            _compare_names("Keys of the session state", self.session_state, info, str(path), report_missing)
            found = {name: v for name, v in variables.items() if name in saved or name in places}
            require_memory(sum(map(contents.host_bytes, found.values())), f"Loading {path}")
            values = {
                name: contents.read_array(saved[name], name, v)
                if name in saved
                else places[name].read(name, v)
                for name, v in found.items()
            }

            if self._dataloader is not None:
                self._resume_dataloader(files.get(directory.DATALOADER, path / directory.DATALOADER))
            self._restore({found[name]: value for name, value in values.items()})
            self.session_state = info
            not_finite = {name for name, value in values.items() if not contents.is_finite(value)}
            self._saves.record_load(path.resolve(), not_finite | (variables.keys() - values.keys()))

    def _variables_by_name(self) -> Mapping[str, Variable]:
        return cast("Mapping[str, Variable]", self.state.to_dict())

    def _write_files(
        self, folder: Path, arrays: Iterable[tuple[str, np.ndarray]], taken: Collection[str]
    ) -> set[str]:
        """Returns the names of the arrays that are not finite. No mapped file is copied to a `taken` name."""
        contents.write_session_info(folder / directory.SESSION_INFO, self.session_state)
        (folder / directory.MODEL).mkdir()
        copies, not_finite = mapped.Copies(folder, taken), set()
        for name, array in arrays:
            if not copies.add(name, array):
                contents.write_array(folder / directory.MODEL, name, array)
            if not contents.is_finite(array):
                not_finite.add(name)
        copies.write()
        if self._dataloader is not None:
            self._dataloader.save(str(folder / directory.DATALOADER))
        return not_finite

    def _resume_dataloader(self, file: Path) -> None:
        try:
            self._dataloader.resume(filename=str(file))
        except FileNotFoundError:
            raise
        except Exception as error:
            raise ValueError(
                f"The dataloader cannot resume from {file}: {error!r}. No variable was changed."
            ) from error
        if hasattr(self._dataloader, "get_state"):
            logger.info("The dataloader resumes from the state %s.", self._dataloader.get_state())


def initialise_memmap_dir_from_checkpoint(checkpoint_dir: _PathLike, memmap_dir: _PathLike) -> None:
    """Copy the memory-mapped files of a checkpoint, such as `model/*.npy`, into `memmap_dir`."""
    files = directory.require_files(_locate(checkpoint_dir))
    destination = Path(memmap_dir).expanduser()
    destination.mkdir(parents=True, exist_ok=True)
    indexed = mapped.copied_files(files)
    for name, file in files.items():
        if file.suffix == ".npy" or name in indexed:
            # A file that exists is trusted, so it is replaced whole.
            partial = destination / f".{file.name}.partial"
            shutil.copyfile(file, partial)
            publish(partial, destination / file.name)


def _artifact_name(location: _PathLike) -> str | None:
    text = os.fspath(location)
    return text.removeprefix(_WANDB_SCHEME) if text.startswith(_WANDB_SCHEME) else None


def _locate(location: _PathLike) -> Path:
    artifact = _artifact_name(location)
    return _wandb.fetch_artifact(artifact) if artifact else Path(location).expanduser()


def _compare_names(kind: str, ours: Collection[str], theirs: Collection[str], source: str, mode: str) -> None:
    if mode not in get_args(_Report):
        raise ValueError(f"report_missing must be one of {get_args(_Report)}, not {mode!r}.")
    faults = [
        f"{kind} missing from {where}: {', '.join(sorted(names))}."
        for where, names in ((source, {*ours} - {*theirs}), ("this session", {*theirs} - {*ours}))
        if names
    ]
    if faults and mode == "error":
        raise ValueError(" ".join(faults))
    if faults and mode == "warn":
        logger.warning(" ".join(faults))
