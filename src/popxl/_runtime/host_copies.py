"""Which host copies of a session's variables are current, and moving values to and from them."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from popxl._compiler.program import Program
from popxl._host_data import aligned_copy, as_array, bytes_filled_by_copy, file_position, same_bytes
from popxl._ir.slots import RemoteData
from popxl._ir.variable import Variable
from popxl._logging import log
from popxl._runtime import interrupts, parking
from popxl._runtime.agreement import Agreement
from popxl._runtime.state import DeviceState
from popxl.errors import popart_exception
from popxl.utils import to_numpy


class HostCopies:
    """A variable with a shared storage has none. Hold the state's lock to call what changes anything."""

    def __init__(self, program: Program, state: DeviceState, agreement: Agreement) -> None:
        self._state, self._agreement = state, agreement
        self.variables = [v for v in program.variables if v._storage is None]
        self._trained = _modifiable(program, self.variables)
        _check_files_apart(self.variables, self._trained)
        self.has_anywhere_to_fetch_to = not any(v._is_read_only for v in self.variables) or any(
            not v._is_read_only for v in self._trained
        )
        self._behind: set[Variable] = set()
        self.are_all_behind = False
        # Those whose device values were let go while they were ahead.
        self._discarded: set[Variable] = set()
        self._token, self._run_noticed = object(), None

    def outdate(self) -> None:
        """A run has been made."""
        self._behind = set(self.variables)
        for variable in self.variables:
            variable._in_sync = False
        self.are_all_behind, self._run_noticed = True, None

    def _notice_runs(self) -> None:
        """A signal's handler can come here between a run and the session's call of `outdate`."""
        if not self.are_all_behind and self._run_noticed is not self._state.last_counters:
            self.outdate()

    def _mark_current(self, variables: Iterable[Variable]) -> None:
        self._notice_runs()
        self.are_all_behind, self._run_noticed = False, self._state.last_counters
        for variable in variables:
            variable._in_sync, variable._matches = True, self._token
            self._behind.discard(variable)
            self._discarded.discard(variable)

    def need_fetching(self, variables: Iterable[Variable]) -> bool:
        """Whether a run, or another session of the Ir, has left one of `variables` unlike the device's."""
        self._notice_runs()
        return self._state.has_been_loaded and any(
            v in self._behind or v._matches is not self._token for v in variables if v._storage is None
        )

    def require_current(self, variables: Iterable[Variable], action: str) -> None:
        """Refuse `action` if the latest value of one of `variables` was let go without a fetch."""
        if lost := [v.id for v in variables if v in self._discarded]:
            raise RuntimeError(
                f"Cannot {action}: the session was detached without a fetch, so {', '.join(lost[:3])} "
                f"{'and others ' * (len(lost) > 3)}would have stale values from before the latest runs. "
                "Do it inside `with session:`, or call weights_to_host() there."
            )

    def upload(self) -> None:
        """Overwrite every variable on the device."""
        log("DEBUG", f"Writing weights from host, {len(self.variables)} in all.")
        self._agreement.note_upload(self.variables)
        self._park(self._trained)
        self._state.upload()
        for variable in self.variables:
            variable._fetched_replicas = None
        self._mark_current(self.variables)

    def _park(self, variables: Iterable[Variable]) -> None:
        # Zeros that were never written take no memory as they are.
        filled = [
            v for v in variables if parking.can_park(v) and not v._parked_in and bytes_filled_by_copy(v._data)
        ]
        with parking.parking(filled) as park:
            for variable in filled:
                park(variable)

    def fetch(self, to_disk: bool = False) -> None:
        """Overwrite every host copy. With `to_disk`, the large ones are parked as they come."""
        self._agreement.require("fetch the weights of")
        wanted = {v for v in self.variables if v in self._trained or not v._is_read_only}
        with parking.parking(filter(parking.can_park, self._trained if to_disk else ())) as park:
            self._state.fetch(wanted, park)
        for variable in self.variables:
            if variable._memmap_arr is not None and not variable._is_read_only:
                variable._memmap_arr.flush()
        self._mark_current(self.variables)
        log("DEBUG", "Writing weights to host complete.")

    def release(self, fetch: bool) -> None:
        """Free the device's memory. A fetch frees each array as it goes, so it is not broken off."""
        with interrupts.deferred():
            try:
                with self._state.releasing():
                    if fetch:
                        self.fetch()
            finally:
                self._notice_runs()
                self._discarded |= self._behind & self._trained.keys()

    def set(self, arrays: Mapping[Variable, np.ndarray]) -> None:
        """Replace host copies and shared storages, and leave the device's other variables as they are."""
        for variable, array in arrays.items():
            if variable._storage:
                if not variable._storage.read_only:
                    variable._storage.write(array)
            elif variable._is_read_only:
                if not same_bytes(variable._data, array):
                    variable._data, variable._is_lent = aligned_copy(array), False
            else:
                variable._reclaim()
                variable._data[...] = array
            variable._fetched_replicas = None
            self._discarded.discard(variable)

    def write(self, arrays: Mapping[Variable, np.ndarray]) -> None:
        """As `set`, and upload those variables if the device has the others."""
        written = [v for v in arrays if v._storage is None]
        # The program may have edited an array that it was given, and count on this upload.
        written += [v for v in self.variables if v not in arrays and self._loses_nothing_by_upload(v)]
        if self._state.has_been_loaded:
            self._state.require_room_to_replace(written)
        with interrupts.deferred():
            self.set(arrays)
            if not self._state.has_been_loaded:
                return
            if not self._state.check_for_loss():
                log("DEBUG", f"Writing weights from host, {len(written)} in all.")
                self._agreement.note_upload(arrays)
                self._park(v for v in written if v in self._trained)
                self._state.replace(written)
                self._mark_current(written)
            elif self._trained.keys() & self._behind <= arrays.keys():
                self.upload()
            else:
                self._state.require_intact()

    def _loses_nothing_by_upload(self, variable: Variable) -> bool:
        can_diverge = variable in self._trained and variable.replica_grouping.group_size > 1
        return variable._is_exposed and not can_diverge and not self.need_fetching([variable])


def checked_data(variable: Variable, data: Any) -> np.ndarray:
    """`data` as an array that `variable` can be given."""
    if isinstance(data, Number | np.bool_):
        if variable.dtype.is_float8:
            raise TypeError(f"{variable} needs float8 data, as made by host_pow2scale_cast_to_fp8.")
        data = to_numpy(data, variable.dtype)
    array = as_array(data)
    if array.dtype != variable.dtype.as_numpy():
        raise TypeError(f"{variable} cannot take {array.dtype} data. Convert it to {variable.dtype.name}.")
    if array.shape != variable.shape_on_host:
        raise ValueError(f"{variable} needs data of shape {variable.shape_on_host}, not {array.shape}.")
    if variable._storage and variable._storage.read_only and not same_bytes(variable._storage.read(), array):
        raise ValueError(f"{variable} cannot be written, as its shared storage is read-only.")
    return array


def _modifiable(program: Program, variables: Iterable[Variable]) -> dict[Variable, None]:
    """Those of `variables` that a run can change, in order."""
    stores = (op for g in program.graphs for op in g._ops if op.primitive.slots and not op.outputs)
    written: set[object] = {key for key in program.updated if not isinstance(key, RemoteData)}
    written.update(slot for op in stores if op.primitive.slots for slot in op.primitive.slots(op))
    return dict.fromkeys(
        v
        for v in variables
        if (RemoteData(v._remote.buffer) if v._resident is None and v._remote else v._resident) in written
    )


def _check_files_apart(variables: Iterable[Variable], trained: Collection[Variable]) -> None:
    """A fetch writes every host copy, so of two in one place it would keep only the last."""
    places = [
        (os.path.realpath(position[0]), position[1], position[1] + v._data.nbytes, v)
        for v in variables
        if (position := file_position(v._data)) and getattr(v._data, "mode", "") in ("r+", "w+")
    ]
    for file, group in itertools.groupby(sorted(places, key=lambda place: place[:3]), lambda place: place[0]):
        for (_, _, end, first), (_, start, _, second) in itertools.combinations(group, 2):
            if start < end and (first in trained or second in trained):
                raise popart_exception(
                    f"{first.id} and {second.id} are mapped to the same bytes of {file}, so one would "
                    "overwrite the other. Give each a file, or a part of one, of its own."
                )
