"""The variables and remote buffers of an attached session, on the devices."""

from collections.abc import Iterator, Sequence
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
from popxl._runtime import instances, layout, shards
from popxl.errors import popart_exception

Key = Tensor | RemoteData | ConstantData


def _copied(array: np.ndarray, place: Any) -> jax.Array:
    placed = jax.device_put(array, place)
    # The CPU device shares an aligned NumPy array even with `may_alias=False`, which works only on its own.
    if jax.default_backend() == "cpu":
        placed = jax.device_put(placed, place, may_alias=False)
    return placed.block_until_ready()


class DeviceState:
    """The arrays for the `updated` and `fixed` arguments of a program; empty until the first upload."""

    def __init__(self, program: Program) -> None:
        self._program, self._spread = program, program.spread
        self.updated: list[jax.Array] = []
        self.fixed: list[jax.Array] = []
        self.is_loaded = self._is_releasing = False
        self._remote: dict[RemoteData, list[tuple[Variable, int]]] = {}
        self._fixed_keys, used = set(program.fixed), set(program.updated)
        for variable in program.variables:
            if variable._resident is None and variable._remote is not None:
                buffer, offset = variable._remote
                if RemoteData(buffer) in used and not 0 <= offset < buffer.entries:
                    raise popart_exception(f"{variable} is at offset {offset}, which is outside {buffer}.")
                self._remote.setdefault(RemoteData(buffer), []).append((variable, offset))

    def upload(self) -> None:
        """Overwrite the device's copy of every variable. Other entries of remote buffers are kept."""
        program = self._program
        previous = {
            key: array
            for key, array in zip(program.updated, self.updated, strict=False)
            if isinstance(key, RemoteData)
        }
        self.release()
        for key in program.fixed:
            if isinstance(key, Tensor):
                program.residents[key]._lend()
        with jax.enable_x64(program.needs_64_bits):
            self.fixed = [self._fixed(key) for key in program.fixed]
            self.updated = [self._owned(key, previous.pop(key, None)) for key in program.updated]  # type: ignore[arg-type]
        self.is_loaded = True

    def fetch(self) -> None:
        """Overwrite the host copy of every variable that a run or the host can have changed."""
        for fixed, array in zip(self._program.fixed, self.fixed, strict=self.is_loaded):
            if isinstance(fixed, Tensor) and not self._program.residents[fixed]._is_lent:
                self._undo_host_edits(fixed, array)
        arrays = self._drained() if self._is_releasing else iter(self.updated)
        for key in self._program.updated if self.is_loaded else ():
            array = next(arrays)
            if isinstance(key, Tensor):
                self._fetch(self._program.residents[key], self._by_replica(array))
            elif key in self._remote:
                held = self._by_replica(array)
                for variable, offset in self._remote[key]:
                    self._fetch(variable, {replica: entries[offset] for replica, entries in held.items()})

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
        while pending:
            yield pending.pop()

    def release(self) -> None:
        """Free the device's memory."""
        self.updated, self.fixed, self.is_loaded = [], [], False

    def _undo_host_edits(self, key: Tensor, array: jax.Array) -> None:
        # Instances need not agree on which variables these are, so nothing is exchanged.
        if key in self._program.shared:
            value = shards.parts_of(self._spread, array)[0]
            layout.gather(self._program.residents[key], dict.fromkeys(range(self._spread.count), value))
        elif self._spread.instances == 1:
            layout.gather(self._program.residents[key], self._by_replica(array))

    def _fetch(self, variable: Variable, held: dict[int, np.ndarray]) -> None:
        variable._reclaim()
        if self._spread.instances > 1:
            example = held[self._spread.local.start]
            wanted = layout.replicas_read(variable, example.size)
            rows = np.zeros((len(wanted), *example.shape), example.dtype)
            for row, replica in enumerate(wanted):
                rows[row] = held.get(replica, rows[row])
            instances.merge(rows)
            held = dict(zip(wanted, rows, strict=True))
        layout.gather(variable, held)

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

    def _owned(self, key: Key, previous: jax.Array | None) -> jax.Array:
        """What XLA overwrites, it must own. The copy ends before anything can write to the host's again."""
        kept = iter(() if previous is None else shards.parts_of(self._spread, previous))
        parts = [
            _copied(self._initial(key, replicas, next(kept, None)), self._place(key, device))
            for device, replicas in self._spread.local_lanes.items()
        ]
        return self._spread.joined(0, parts)

    def _place(self, key: Key, device: Any) -> Any:
        return host_memory.pinned(device) if key in self._program.on_host else device

    def _initial(self, key: Key, replicas: Sequence[int], previous: np.ndarray | None = None) -> np.ndarray:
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
            layout.spread(variable, lanes[:, offset], replicas)
        return array
