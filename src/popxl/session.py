"""Compiling and running an Ir."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import starmap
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
from popxl._ir.spec import Shape
from popxl._jax_internals import native_call
from popxl._logging import log
from popxl._memory import WORTH_RETURNING, return_freed_memory
from popxl._observing import SessionRequest, announce
from popxl._profile import Profiled
from popxl._progress import showing_progress
from popxl._runtime import footprint, forks, garbage, interrupts, layout
from popxl._runtime.agreement import Agreement
from popxl._runtime.host_copies import HostCopies, checked_data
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

    They are fetched when an exception ends the block, too. Threads that use one session take turns.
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
        forks.note_start()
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
        self._io = HostIo(self._program)
        self._state = DeviceState(self._program)
        self._agreement = Agreement(self._program)
        self._host = HostCopies(self._program, self._state, self._agreement)
        with showing_progress(f"Compiling {sum(len(graph._ops) for graph in self._program.graphs):,} ops"):
            if profile is None:
                self._executable, self._state.temporary_bytes = compile_program(
                    self._program, self._device, None if cache is None else os.fspath(cache)
                )
            else:
                compiled = compile_afresh(self._program)
                self._executable = Profiled(compiled, self._program.graphs, profile)
                self._state.temporary_bytes = temporary_bytes(compiled)
        if self._state.temporary_bytes + sum(v._data.nbytes for v in self._host.variables) >= WORTH_RETURNING:
            # By now the compiler has freed its memory, and the program its initial values.
            return_freed_memory()
        self._native_call: Executable | None = None
        ir._record_session()

        self.weights_to_host_on_exit = weights_to_host_on_exit and self._host.has_anywhere_to_fetch_to
        self._was_attached_stack: list[bool] = []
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
        with self._turn():
            was_attached = self.is_attached
            if not was_attached:
                self._attach()
            self._was_attached_stack.append(was_attached)
        return self

    def _turn(self) -> AbstractContextManager[object]:
        """The lock, unless this is a forked child, in which it may be held for ever."""
        forks.refuse_in_child()
        return self._state.lock

    def _attach(self) -> None:
        for variable in self._program.variables:
            log("TRACE", f"Reusing TensorData for d2hWeightBuffer of tensor {variable.id}")
        # The device was last detached by other means than this session's exit.
        if self._fetches_on_exit and self._state.is_loaded and self._host.need_fetching(self._host.variables):
            self._host.fetch()
        self._host.upload()
        self._device.attach()

    @property
    def _fetches_on_exit(self) -> bool:
        return self.weights_to_host_on_exit and self._host.has_anywhere_to_fetch_to

    def __exit__(self, exc_type: type[BaseException] | None, exc_value: object, exc_tb: object) -> None:
        if forks.is_in_child:
            return
        with self._turn():
            if self._was_attached_stack.pop():
                return
            has_diverged = self._program.check_finite and exc_type is FloatingPointError
            fetches = self._fetches_on_exit and not has_diverged
            try:
                # The other instances may never come to a fetch, so the values wait until all ask for them.
                if not (exc_type and fetches and self._program.spread.instances > 1):
                    self._host.release(fetches)
            except Exception as error:
                if not isinstance(exc_value, BaseException):
                    raise
                if LOST not in str(exc_value):
                    exc_value.add_note(f"The variables could not be fetched: {error}")
            finally:
                self._device.detach()

    def run(
        self, inputs: Inputs | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Execute the main graph once on every replica, and return a new array for each output stream.

        A stream's array has shape `(num_host_transfers, replicas, *stream.shape)`, without either of
        the first two axes if its extent is 1. `downcast_inputs` narrows 64-bit data to 32 bits.
        """
        with self._turn():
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
        with self._turn():
            self._io.fill(outputs or {}, *self._execute(inputs, downcast_inputs))

    def _execute(self, inputs: Inputs | None, downcast: bool) -> tuple[Outputs, np.ndarray]:
        """The usual path makes few calls, since each costs a twentieth of a small run."""
        program, state, io = self._program, self._state, self._io
        if not (self._runs and self._device.isAttached and state.is_loaded):
            self._prepare_to_run()
        arguments = io.to_device(inputs or {}, downcast)
        run_number = np.uint32(self._runs % 2**32) if program.counts_runs else None
        if program.spread.instances > 1:
            self._agreement.require_to_run()
        if state.shared.can_change:
            state.shared.take(state.updated, state.fixed)
        self._runs += 1
        given = state.updated, state.fixed, arguments, run_number
        try:
            if self._native_call:
                # Unlike a plain call, this gives Ctrl-C no chance to come before the state is stored.
                ((state.updated[:], results, state.last_counters),) = starmap(self._native_call, (given,))
            else:
                with interrupts.deferred(), jax.enable_x64(True) if program.needs_64_bits else nullcontext():
                    state.updated[:], results, state.last_counters = self._executable(*given)
                if not program.needs_64_bits:
                    self._native_call = native_call(self._executable)
            outputs = io.to_host(results)
            # Reading any result waits for the whole run.
            if outputs and io.fixed_counts is not None:
                return outputs, io.fixed_counts
            counts = np.array(state.last_counters).reshape(program.spread.count, -1)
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
        finally:
            if not self._host.are_all_behind:
                self._host.outdate()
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
            self._host.upload()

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
        with self._turn():
            self._require_attached("upload weights")
            self._host.upload()

    def weights_to_host(self) -> None:
        """Overwrite the host copy of every variable with its value on the device."""
        with self._turn():
            self._require_attached("fetch weights")
            self._fetch()

    def _fetch(self) -> None:
        if not self._host.has_anywhere_to_fetch_to:
            raise RuntimeError(
                "Weights cannot be fetched, because a variable is backed by a read-only memmap, and the "
                "program changes no other."
            )
        self._host.fetch()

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
        variables = [t for t in wanted if isinstance(t, Variable)]
        # A forked child, such as a data loader's worker, may read what needs no device.
        is_on_host = not (self._host.need_fetching(variables) or any(v._storage for v in variables))
        with nullcontext() if forks.is_in_child and is_on_host else self._turn():
            if self._host.need_fetching(variables):
                # A subclass may have added to the public method.
                (self.weights_to_host if self.is_attached else self._fetch)()
            for variable in variables:
                variable._reclaim()
                variable._is_exposed = True
            return {t: layout.read_back(t) if isinstance(t, Variable) else t._data for t in wanted}

    def _latest_values(self, variables: Collection[Variable], action: str) -> Iterator[np.ndarray]:
        """The value of each variable, valid while the turn is held. Few are in memory at a time."""
        for variable in variables:
            self._own(variable)
        self._host.require_current(variables, action)
        if self._host.need_fetching(variables):
            self._host.fetch(to_disk=True)
        # Every instance takes part in reading these, whether or not it looks at the values.
        shared = {v: v._storage.read() for v in variables if v._storage}
        return (shared[v] if v._storage else _read_alone(v) for v in variables)

    def write_variable_data(self, tensor: Variable, data: HostScalarTensor) -> None:
        """Set a variable to `data`, of its dtype and `shape_on_host`. The others keep their values."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        """`write_variable_data` of several variables, with one upload. If any is refused, none is changed."""
        self._write({variable: self._checked_data(variable, data) for variable, data in tensors.items()})

    def _restore(self, values: Mapping[Variable, np.ndarray]) -> None:
        """Set variables to what `_latest_values` gave, even those that a program may not write."""
        self._write({v: checked_data(self._own(v), layout.one_per_group(v, x)) for v, x in values.items()})

    def _write(self, arrays: Mapping[Variable, np.ndarray]) -> None:
        with self._turn():
            self._host.write(arrays)
            if self.is_attached and not self._state.is_loaded:
                self._host.upload()

    def _set_host_copies(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        with self._turn():
            self._host.set(
                {variable: self._checked_data(variable, data) for variable, data in tensors.items()}
            )

    def _checked_data(self, variable: Variable, data: Any) -> np.ndarray:
        if not isinstance(variable, Variable):
            raise TypeError(f"Tensor {getattr(variable, 'id', variable)} is not of type Variable.")
        array = checked_data(self._own(variable), data)
        if variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1:
            raise NotImplementedError(
                f"{variable} cannot be written, as its retrieval mode is 'all_replicas'."
            )
        if variable._is_read_only:
            raise ValueError(f"{variable} cannot be written, as it is backed by a read-only memmap.")
        return array

    def _own(self, tensor: Any) -> Any:
        if tensor.ir is not self._ir:
            raise ValueError(f"{tensor} belongs to {tensor.ir}, and this session runs {self._ir}.")
        return tensor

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


def _read_alone(variable: Variable) -> np.ndarray:
    # These are the pages of the variables that were read before it, from the same file.
    variable._drop_pages()
    return layout.read_back(variable)
