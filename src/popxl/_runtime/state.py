"""The variables and remote buffers of an attached session, on the devices."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from popxl._compiler import host_memory
from popxl._compiler.program import Program
from popxl._host_data import aligned_copy, aligned_zeros
from popxl._ir.slots import ConstantData, RemoteData
from popxl._ir.tensor import Tensor
from popxl._ir.variable import Variable
from popxl._memory import WORTH_RETURNING, return_freed_memory
from popxl._runtime import allocation, footprint, instances, layout, shards
from popxl._runtime.sharing import SharedArguments
from popxl.errors import popart_exception, poplar_runtime_error
from popxl.shared_storage import TURN

Key = Tensor | RemoteData | ConstantData

LOST = (
    "A run or an upload that did not finish has destroyed the variables and remote buffers on the device. "
    "The host copies are as they were last fetched or written; weights_from_host() starts again from those."
)


class DeviceState:
    """The arrays for the `updated` and `fixed` arguments of a program; empty until the first upload."""

    def __init__(self, program: Program) -> None:
        self._program, self._spread = program, program.spread
        # What a run takes on each device, once the program is compiled.
        self.temporary_bytes = 0
        self.shared = SharedArguments(program)
        self.lock = TURN if self.shared.can_change else threading.RLock()
        # The places of shared storages that can change are filled for each run.
        self.updated: list[Any] = []
        self.fixed: list[Any] = []
        # A new object is stored here in the same step as each run's `updated`, so it tells runs apart.
        self.last_counters: Any = None
        self.is_loaded = self._is_lost = self._is_releasing = False
        self._remote: dict[RemoteData, list[tuple[Variable, int]]] = {}
        self._fixed_keys, used = set(program.fixed), set(program.updated)
        for variable in program.variables:
            if variable._resident is None and variable._remote is not None:
                buffer, offset = variable._remote
                if RemoteData(buffer) in used and not 0 <= offset < buffer.entries:
                    raise popart_exception(f"{variable} is at offset {offset}, which is outside {buffer}.")
                self._remote.setdefault(RemoteData(buffer), []).append((variable, offset))

    @property
    def has_been_loaded(self) -> bool:
        """Whether the device has the variables, or had them until a run broke off."""
        return self.is_loaded or self._is_lost

    def upload(self) -> None:
        """Overwrite the device's copy of every variable. Other entries of remote buffers are kept."""
        program = self._program
        self.check_for_loss()
        previous: dict[Key, jax.Array] = {
            key: array
            for key, array in zip(program.updated, self.updated, strict=False)
            if isinstance(key, RemoteData)
        }
        was_loaded = self.is_loaded
        footprint.require_before_replacing(program, previous)
        self.release()
        # Only `previous` now has the entries that are not variables.
        self._is_lost = bool(previous)
        shared = self.shared.keys
        for key in program.fixed:
            if isinstance(key, Tensor) and key not in shared:
                program.residents[key]._lend()
        if not was_loaded:
            footprint.require_before_uploading(program, self.temporary_bytes)
        with jax.enable_x64(program.needs_64_bits):
            self.fixed = [None if key in shared else self._fixed(key) for key in program.fixed]
            self.updated = [None if key in shared else self._owned(key, previous) for key in program.updated]
        self.shared.attach(self.fixed)
        self.is_loaded, self._is_lost = True, False

    def require_room_to_replace(self, variables: Collection[Variable]) -> None:
        footprint.require_before_replacing(self._program, self._buffers_of(variables))

    def _buffers_of(self, variables: Collection[Variable]) -> set[RemoteData]:
        used = set(self._program.updated)
        return {RemoteData(v._remote.buffer) for v in variables if v._resident is None and v._remote} & used

    def replace(self, variables: Collection[Variable]) -> None:
        """Overwrite the device's copy of `variables` alone."""
        program, wanted = self._program, set(variables)
        keys = {v._resident for v in variables} | self._buffers_of(variables)
        with jax.enable_x64(program.needs_64_bits):
            for index, fixed in enumerate(program.fixed):
                if isinstance(fixed, Tensor) and fixed in keys:
                    program.residents[fixed]._lend()
                    self.fixed[index] = self._fixed(fixed)
            for index, key in enumerate(program.updated):
                if key in keys:
                    previous: dict[Key, jax.Array] = {key: self.updated[index]}
                    self.updated[index] = self._owned(
                        key, {} if isinstance(key, Tensor) else previous, wanted
                    )

    def fetch(self, wanted: Collection[Variable], fetched: Callable[[Variable], None]) -> None:
        """Overwrite each `wanted` host copy that a run or the host can have changed, and report it."""
        self.require_intact()
        if not self.is_loaded:
            return
        self._undo_host_edits()
        arrays = self._drained() if self._is_releasing else iter(self.updated)
        for key in self._program.updated:
            array = next(arrays)
            if key in self.shared.keys:
                continue
            if isinstance(key, Tensor):
                self._fetch(self._program.residents[key], self._by_replica(array))
                fetched(self._program.residents[key])
            elif key in self._remote:
                held = self._by_replica(array)
                for variable, offset in self._remote[key]:
                    own = {replica: entries[offset] for replica, entries in held.items()}
                    if variable in wanted:
                        self._fetch(variable, own)
                        fetched(variable)
                    else:
                        # Another instance may have opened the file for writing.
                        self._from_all_instances(variable, own)

    def check_for_loss(self) -> bool:
        """Whether a run has taken the arrays and not given new ones. It waits for a run that is under way."""
        try:
            jax.block_until_ready(self._own_arrays())
        except RuntimeError:
            self.release()
            self._is_lost = True
        return self._is_lost

    def _own_arrays(self) -> list[jax.Array]:
        pairs = zip(self._program.updated, self.updated, strict=False)
        return [array for key, array in pairs if key not in self.shared.keys]

    def was_taken(self) -> bool:
        """Whether a run has the arrays, and has not stored new ones."""
        return any(array.is_deleted() for array in self._own_arrays())

    def require_intact(self) -> None:
        if self.check_for_loss():
            raise poplar_runtime_error(LOST)

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Release at the end. A fetch inside frees each array as it goes, so that few are held twice."""
        self._is_releasing = True
        try:
            yield
        finally:
            self._is_releasing = False
            self.release()

    def _drained(self) -> Iterator[jax.Array]:
        pending = self.updated[::-1]
        self.release()
        freed = 0
        while pending:
            if freed >= WORTH_RETURNING:
                return_freed_memory()
                freed = 0
            freed += getattr(pending[-1], "nbytes", 0)
            yield pending.pop()

    def release(self) -> None:
        """Free the device's memory."""
        self.shared.give_back(self.updated)
        self.updated, self.fixed, self.is_loaded, self._is_lost = [], [], False, False

    def _undo_host_edits(self) -> None:
        """Restore the variables that no run modifies. One that is lent cannot have been edited."""
        grouped = []
        for key, array in zip(self._program.fixed, self.fixed, strict=True):
            if not isinstance(key, Tensor) or key in self.shared.keys:
                continue
            variable = self._program.residents[key]
            if key not in self._program.shared:
                grouped.append((variable, array))
            elif not variable._is_lent:
                value = shards.parts_of(self._spread, array)[0]
                layout.gather(variable, dict.fromkeys(range(self._spread.count), value))
        # Instances need not agree on which are lent, but all must send their parts of one that any needs.
        needs = np.zeros((self._spread.instances, len(grouped)), bool)
        needs[self._spread.instance] = [not variable._is_lent for variable, _ in grouped]
        if self._spread.instances > 1:
            instances.merge(needs)
        for variable, array in itertools.compress(grouped, np.any(needs, axis=0).tolist()):
            held = self._from_all_instances(variable, self._by_replica(array))
            if not variable._is_lent:
                layout.gather(variable, held)

    def _fetch(self, variable: Variable, held: dict[int, np.ndarray]) -> None:
        if variable._is_read_only:
            # The file cannot take what the runs have made, so the host copy moves out of it.
            variable._data, variable._is_lent = aligned_copy(variable._data), False
        layout.gather(variable, self._from_all_instances(variable, held))

    def _from_all_instances(self, variable: Variable, held: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        if self._spread.instances == 1:
            return held
        example = held[self._spread.local.start]
        wanted = layout.replicas_read(variable, example.size)
        rows = np.zeros((len(wanted), *example.shape), example.dtype)
        for row, replica in enumerate(wanted):
            rows[row] = held.get(replica, rows[row])
        instances.merge(rows)
        return dict(zip(wanted, rows, strict=True))

    def _with_lanes(self, part: np.ndarray) -> np.ndarray:
        return part if self._spread.count > 1 else part[None]

    def _by_replica(self, array: jax.Array) -> dict[int, np.ndarray]:
        lanes = (lane for part in shards.parts_of(self._spread, array) for lane in self._with_lanes(part))
        return dict(zip(self._spread.local, lanes, strict=False))

    def _fixed(self, key: Key) -> jax.Array:
        """On the CPU, what is never modified shares memory with the host copy, while that is lent."""
        lanes = self._spread.local_lanes
        if key in self._program.shared:
            value = self._initial(key, [0])
            return self._spread.joined(None, [jax.device_put(value, device) for device in lanes])
        parts = [jax.device_put(self._initial(key, replicas), device) for device, replicas in lanes.items()]
        return self._spread.joined(0, parts)

    def _owned(
        self, key: Key, previous: dict[Key, jax.Array], only: Collection[Variable] | None = None
    ) -> jax.Array:
        """What XLA overwrites, it must own. The copy ends before anything can write to the host's again."""
        # Each part is let go before its successor is copied.
        kept = shards.parts_of(self._spread, previous.pop(key)) if key in previous else []
        parts = [
            allocation.copied(
                self._initial(key, replicas, kept.pop(0) if kept else None, only), self._place(key, device)
            )
            for device, replicas in self._spread.local_lanes.items()
        ]
        if isinstance(key, Tensor):
            self._program.residents[key]._drop_pages()
        return self._spread.joined(0, parts)

    def _place(self, key: Key, device: Any) -> Any:
        return host_memory.pinned(device) if key in self._program.on_host else device

    def _initial(
        self,
        key: Key,
        replicas: Sequence[int],
        previous: np.ndarray | None = None,
        only: Collection[Variable] | None = None,
    ) -> np.ndarray:
        """The part of an argument that is on the device whose lanes hold `replicas`."""
        program = self._program
        whole = program.array_type(key)
        has_lanes = self._spread.count > 1 and key not in program.shared
        shape = (len(replicas), *whole.shape[1:]) if has_lanes else whole.shape
        if isinstance(key, ConstantData):
            return key.constant._data.view(whole.dtype)
        if (
            isinstance(key, Tensor)
            and (rows := layout.in_place(program.residents[key], replicas)) is not None
        ):
            must_copy = key in self._fixed_keys and not program.residents[key]._is_lent
            return (aligned_copy(rows) if must_copy else rows).reshape(shape)
        array = aligned_zeros(shape, whole.dtype)
        lanes = array if has_lanes else array[None]
        if isinstance(key, Tensor):
            layout.spread(program.residents[key], lanes, replicas)
            return array
        if previous is not None:
            array[...] = previous
        for variable, offset in self._remote.get(key, ()):
            if only is None or variable in only:
                layout.spread(variable, lanes[:, offset], replicas)
                variable._drop_pages()
        return array
