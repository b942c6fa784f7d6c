"""Compiling and running an Ir."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import starmap
from numbers import Number
from typing import Any, Self

import jax
import numpy as np

from popxl import _dot
from popxl._compiler import blame, finite
from popxl._compiler.ambiguity import check_unambiguous
from popxl._compiler.compile import Executable, compile_afresh, compile_program, temporary_bytes
from popxl._compiler.lost_updates import warn_of_lost_updates
from popxl._compiler.program import Program
from popxl._devices import OFFLINE_VARIABLE, DeviceInfo, DeviceType, describe_device
from popxl._host_data import as_array
from popxl._ir.spec import Shape
from popxl._jax_internals import native_call
from popxl._logging import log
from popxl._memory import WORTH_RETURNING, return_freed_memory
from popxl._observing import SessionRequest, announce
from popxl._profile import Profiled
from popxl._runtime import footprint, garbage, interrupts, layout
from popxl._runtime.agreement import Agreement
from popxl._runtime.host_io import HostIo
from popxl._runtime.state import LOST, DeviceState
from popxl.errors import popart_exception, poplar_runtime_error
from popxl.ir import Ir
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Constant, HostScalarTensor, Tensor, Variable

Inputs = Mapping[HostToDeviceStream, HostScalarTensor]
Outputs = dict[DeviceToHostStream, np.ndarray]


class Session:
    """A compiled Ir. `with session:` puts its variables on the device, and fetches them at the end.

    Every `device_desc` runs on JAX's devices, with the same results, but "cpu" refuses several replicas or
    IPUs. With `int8_activations`, products with 4-bit weights round their other operand to 8 bits, which
    is faster and less exact.
    With `check_finite`, a run raises `FloatingPointError` for the first op that makes a NaN or an infinity.
    With `profile`, the first ten runs are written to that file, as a trace that Perfetto opens.
    With `cache`, the compiled program is kept in that folder, and read from it the next time.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str | DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
        *,
        int8_activations: bool = False,
        check_finite: bool = False,
        profile: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        announce(SessionRequest(ir, int8_activations, check_finite))
        # Holding a shard on the device counts as work, since it stands for a load and a store.
        has_shards = any(v._remote and v._resident is not None for v in ir.main_graph.variables)
        if not (has_shards or any(graph._ops for graph in ir._graphs.values())):
            raise RuntimeError("The Ir has no ops, so there is nothing to run.")
        self._ir = ir
        self._program = Program(ir, int8_activations, check_finite)
        if not isinstance(device_desc, DeviceInfo):
            device_desc = describe_device(os.environ.get(OFFLINE_VARIABLE) or device_desc, self._program.ipus)
        self._device = self._compiled_for = device_desc
        _dot.write_if_enabled("Final", self._program.graphs, ir._options)
        if ir._options.enableInplaceAmbiguityChecking:
            for graph in self._program.graphs:
                check_unambiguous(graph)
        warn_of_lost_updates(self._program.graphs)
        garbage.collect_if_due(self._program)
        if self._device.type is not DeviceType.OfflineIpu:
            footprint.require_before_compiling(self._program)
        self._with_host_copies = [v for v in self._program.variables if v._storage is None]
        self._io = HostIo(self._program)
        self._state = DeviceState(self._program)
        self._agreement = Agreement(self._program)
        if profile is None:
            self._executable, self._state.temporary_bytes = compile_program(
                self._program, self._device, None if cache is None else os.fspath(cache)
            )
        else:
            compiled = compile_afresh(self._program)
            self._executable = Profiled(compiled, self._program.graphs, profile)
            self._state.temporary_bytes = temporary_bytes(compiled)
        if (
            self._state.temporary_bytes + sum(v._data.nbytes for v in self._with_host_copies)
            >= WORTH_RETURNING
        ):
            # By now the compiler has freed its memory, and the program its initial values.
            return_freed_memory()
        self._native_call: Executable | None = None
        ir._record_session()

        self._can_fetch = all(v._data.flags.writeable for v in self._with_host_copies)
        self.weights_to_host_on_exit = weights_to_host_on_exit and self._can_fetch
        self._was_attached_stack: list[bool] = []
        self._host_is_stale = False
        self._runs = 0
        if self.is_attached:
            self._attach()

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self._ir

    @property
    def is_attached(self) -> bool:
        """Whether the variables are on the device, so that the session can run."""
        return self._device.isAttached

    def __enter__(self) -> Self:
        device, wanted = self._device, self._compiled_for
        if (device.type, device.numIpus) != (wanted.type, wanted.numIpus):
            raise popart_exception(f"The session was compiled for {wanted}, and cannot attach to {device}.")
        was_attached = self.is_attached
        if not was_attached:
            self._attach()
        self._was_attached_stack.append(was_attached)
        return self

    def _attach(self) -> None:
        for variable in self._program.variables:
            log("TRACE", f"Reusing TensorData for d2hWeightBuffer of tensor {variable.id}")
        self._upload()
        self._device.attach()

    def __exit__(self, exc_type: type[BaseException] | None, exc_value: object, exc_tb: object) -> None:
        if self._was_attached_stack.pop():
            return
        try:
            with self._state.lock, self._state.releasing():
                if exc_type is None and self.weights_to_host_on_exit and self._can_fetch:
                    self.weights_to_host()
        except (KeyboardInterrupt, MemoryError) as error:
            if self._host_is_stale:
                error.add_note("The last fetch did not finish, so only some host copies have the new values.")
            raise
        finally:
            self._device.detach()

    def run(
        self, inputs: Inputs | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph once on every replica, and return a new array for each output stream.

        A stream's array has shape `(num_host_transfers, replicas, *stream.shape)`, without either of
        the first two axes if its extent is 1. `downcast_inputs` narrows 64-bit data to 32 bits.
        """
        with self._state.lock:
            return self._execute(inputs, downcast_inputs)[0]

    def run_with_outputs(
        self,
        inputs: Inputs | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """As `run`, but into the caller's arrays. Transfers that are not made leave them as they are."""
        self._require_attached("run")
        self._io.check_outputs(outputs or {})
        with self._state.lock:
            self._io.fill(outputs or {}, *self._execute(inputs, downcast_inputs))

    def _execute(self, inputs: Inputs | None, downcast: bool) -> tuple[Outputs, np.ndarray]:
        """The usual path makes few calls, since each costs a twentieth of a small run."""
        program, state, io = self._program, self._state, self._io
        if not (self._runs and self._device.isAttached and state.is_loaded):
            self._prepare_to_run()
        arguments = io.to_device(inputs or {}, downcast)
        run_number = np.uint32(self._runs % 2**32) if program.counts_runs else None
        if program.spread.instances > 1:
            self._agreement.require("run")
        if state.shared.can_change:
            state.shared.take(state.updated, state.fixed)
        self._runs += 1
        if not self._host_is_stale:
            self._set_stale(True)
        given = state.updated, state.fixed, arguments, run_number
        try:
            if self._native_call:
                # Unlike a plain call, this gives Ctrl-C no chance to come before the state is stored.
                ((state.updated[:], results, counters),) = starmap(self._native_call, (given,))
            else:
                with interrupts.deferred(), jax.enable_x64(True) if program.needs_64_bits else nullcontext():
                    state.updated[:], results, counters = self._executable(*given)
                if not program.needs_64_bits:
                    self._native_call = native_call(self._executable)
            outputs = io.to_host(results)
            # Reading any result waits for the whole run.
            if outputs and io.fixed_counts is not None:
                return outputs, io.fixed_counts
            counts = np.asarray(counters).reshape(program.spread.count, -1)
        # JAX raises either, by whether the failure comes before or after the call returns.
        except (RuntimeError, ValueError) as error:
            loss = f"\n{LOST}" if state.check_for_loss() else ""
            raise poplar_runtime_error(f"{error}{self._suspects(error)}{loss}") from error
        except BaseException as error:
            # The run may still be going, and finishes unless it has lost its results.
            self._io.abandon_inputs()
            if state.was_taken() and state.check_for_loss():
                error.add_note(LOST)
            raise
        self._io.check_counters(counts)
        if program.check_finite:
            finite.raise_if_found(program.graphs, program.counters, counts)
        return outputs, counts

    def _prepare_to_run(self) -> None:
        self._require_attached("run")
        if self._ir.replication_factor != self._program.spread.count:
            raise NotImplementedError("Replicas span processes only with Ir('popdist') under `abele run`.")
        if not self._state.is_loaded:
            self._state.require_intact()
            # The device was attached by hand, or by another session.
            self._upload()

    def _suspects(self, error: Exception) -> str:
        if "out of memory" in str(error).lower():
            return blame.largest_result(self._program)
        # An executable from the cache has no text that names this Ir's ops.
        return blame.outside_calls(self._program, compile_afresh(self._program).as_text())

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """The streams that `run` needs data for."""
        return set(self._io.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """An array of the right shape and dtype for each output stream, for `run_with_outputs`."""
        return {s: np.zeros(self._io.host_shape(s.shape), s.dtype.as_numpy()) for s in self._io.outputs}

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with its host copy."""
        self._require_attached("upload weights")
        self._upload()

    def _upload(self) -> None:
        log("DEBUG", f"Writing weights from host, {len(self._program.variables)} in all.")
        with self._state.lock:
            self._state.upload()
        for variable in self._program.variables:
            variable._fetched_replicas = None
        self._set_stale(False)

    def weights_to_host(self) -> None:
        """Overwrite the host copy of every variable with its value on the device."""
        self._require_attached("fetch weights")
        if not self._can_fetch:
            raise RuntimeError(
                "Weights cannot be fetched, because a variable is backed by a read-only memmap."
            )
        self._agreement.require("fetch the weights of")
        with self._state.lock:
            self._state.fetch()
        for variable in self._program.variables:
            if variable._memmap_arr is not None:
                variable._memmap_arr.flush()
        self._set_stale(False)
        log("DEBUG", "Writing weights to host complete.")

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        """The current value of a variable or constant. Later fetches update the array in place."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
        """`get_tensor_data` of several tensors, with at most one fetch."""
        wanted: list[Variable | Constant] = []
        for tensor in tensors:
            if not isinstance(tensor, Variable | Constant):
                raise TypeError(f"{tensor} is not of type Constant or Variable. Read it through a stream.")
            wanted.append(self._own(tensor))
        variables = [t for t in wanted if isinstance(t, Variable) and t._storage is None]
        if self.is_attached and self._host_is_stale and variables:
            self.weights_to_host()
        for variable in variables:
            variable._reclaim()
            variable._is_exposed = True
        return {t: layout.read_back(t) if isinstance(t, Variable) else t._data for t in wanted}

    def write_variable_data(self, tensor: Variable, data: HostScalarTensor) -> None:
        """Set a variable's host copy to `data`, of its dtype and `shape_on_host`, and upload if attached.

        Nothing is fetched first, so the upload takes every other variable back to its host copy.
        """
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        """`write_variable_data` of several variables, with one upload. If any is refused, none is changed."""
        self._set_host_copies(tensors)
        if self.is_attached and not all(variable._storage for variable in tensors):
            self._upload()

    def _set_host_copies(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        arrays = [(variable, self._checked_data(variable, data)) for variable, data in tensors.items()]
        for variable, array in arrays:
            if variable._storage:
                variable._storage.write(array)
                continue
            variable._reclaim()
            variable._data[...] = array

    def _checked_data(self, variable: Variable, data: Any) -> np.ndarray:
        if not isinstance(variable, Variable):
            raise TypeError(f"Tensor {getattr(variable, 'id', variable)} is not of type Variable.")
        self._own(variable)
        if isinstance(data, Number | np.bool_):
            if variable.dtype.is_float8:
                raise TypeError(f"{variable} needs float8 data, as made by host_pow2scale_cast_to_fp8.")
            data = np.asarray(data).astype(variable.dtype.as_numpy())
        array = as_array(data)
        if array.dtype != variable.dtype.as_numpy():
            raise TypeError(
                f"{variable} cannot take {array.dtype} data. Convert it to {variable.dtype.name}."
            )
        if array.shape != variable.shape_on_host:
            raise ValueError(f"{variable} needs data of shape {variable.shape_on_host}, not {array.shape}.")
        if variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1:
            raise NotImplementedError(
                f"{variable} cannot be written, as its retrieval mode is 'all_replicas'."
            )
        if variable._storage and variable._storage.read_only:
            raise ValueError(f"{variable} cannot be written, as its shared storage is read-only.")
        if not (variable._storage or variable._data.flags.writeable):
            raise ValueError(f"{variable} cannot be written, as it is backed by a read-only memmap.")
        return array

    def _own(self, tensor: Any) -> Any:
        if tensor.ir is not self._ir:
            raise ValueError(f"{tensor} belongs to {tensor.ir}, and this session runs {self._ir}.")
        return tensor

    def _set_stale(self, stale: bool) -> None:
        if stale != self._host_is_stale:
            self._host_is_stale = stale
            for variable in self._with_host_copies:
                variable._in_sync = not stale

    def _require_attached(self, action: str) -> None:
        if not self.is_attached:
            raise ValueError(f"A session must be attached to {action}. Do it inside `with session:`.")

    def _set_device(self, device: DeviceInfo) -> None:
        self._device = device

    def _full_input_shape(self, shape: Iterable[int]) -> Shape:
        return self._io.host_shape(shape)

    def _validate_run_inputs(self, inputs: Inputs) -> None:
        self._io.check(inputs, self._io.inputs, "input")

    def _validate_run_outputs(self, outputs: Mapping[DeviceToHostStream, np.ndarray]) -> None:
        self._io.check(outputs, self._io.outputs, "output")
