"""The variables and remote buffers of an attached session, on the device."""

import jax
import numpy as np

from popxl._compiler.program import Program
from popxl._host_data import aligned_zeros
from popxl._ir.slots import ConstantData, RemoteData
from popxl._ir.tensor import Tensor
from popxl._ir.variable import Variable
from popxl._runtime import layout
from popxl.errors import popart_exception


class DeviceState:
    """The arrays for the `updated` and `fixed` arguments of a program; empty until the first upload."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.updated: list[jax.Array] = []
        self.fixed: list[jax.Array] = []
        self.is_loaded = False
        self._remote: dict[RemoteData, list[tuple[Variable, int]]] = {}
        used = set(program.updated)
        for variable in program.variables:
            if variable._resident is None and variable._remote is not None:
                buffer, offset = variable._remote
                if RemoteData(buffer) in used and not 0 <= offset < buffer.entries:
                    raise popart_exception(f"{variable} is at offset {offset}, which is outside {buffer}.")
                self._remote.setdefault(RemoteData(buffer), []).append((variable, offset))

    def upload(self) -> None:
        """Overwrite the device's copy of every variable. Other entries of remote buffers are kept."""
        program = self._program
        previous = dict(zip(program.updated, self.updated, strict=False))
        self.release()
        with jax.enable_x64(program.needs_64_bits):
            # On the CPU, what is never modified shares memory with the host copy. The rest is given
            # to XLA to overwrite, so XLA must own it.
            self.fixed = [jax.device_put(self._initial(key)) for key in program.fixed]
            self.updated = [_owned(self._initial(key, previous.pop(key, None))) for key in program.updated]
        self.is_loaded = True

    def fetch(self) -> None:
        """Overwrite the host copy of every variable that the program can have changed."""
        for key, array in zip(self._program.updated, self.updated, strict=self.is_loaded):
            replicas = self._by_replica(np.asarray(array))
            if isinstance(key, Tensor):
                layout.gather(self._program.residents[key], replicas)
            else:
                for variable, offset in self._remote.get(key, ()):
                    layout.gather(variable, replicas[:, offset])

    def release(self) -> None:
        """Free the device's memory."""
        self.updated, self.fixed, self.is_loaded = [], [], False

    def _by_replica(self, array: np.ndarray) -> np.ndarray:
        return array if self._program.replicas > 1 else array[None]

    def _initial(
        self, key: Tensor | RemoteData | ConstantData, previous: jax.Array | None = None
    ) -> np.ndarray:
        program = self._program
        wanted = program.array_type(key)
        if isinstance(key, ConstantData):
            return key.constant._data.view(wanted.dtype)
        if isinstance(key, Tensor):
            variable = program.residents[key]
            if variable._data.shape == wanted.shape and variable._remote is None:
                return np.asarray(variable._data).view(wanted.dtype)
        array = aligned_zeros(wanted.shape, wanted.dtype)
        if isinstance(key, Tensor):
            layout.spread(
                program.residents[key], array[None] if key in program.shared else self._by_replica(array)
            )
            return array
        if previous is not None:
            array[...] = previous
        for variable, offset in self._remote.get(key, ()):
            layout.spread(variable, self._by_replica(array)[:, offset])
        return array


def _owned(array: np.ndarray) -> jax.Array:
    # The copy must be complete before anything can write to the host array again.
    return jax.device_put(array, may_alias=False).block_until_ready()
