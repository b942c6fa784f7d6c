"""The host arrays of streams: checking them, and moving them in and out of a run."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from abele_kernels.backends import current_backend
from popxl import dtypes
from popxl._compiler.program import Program
from popxl._host_data import is_aligned
from popxl._ir.effects import Effects
from popxl._ir.slots import Cursor
from popxl._ir.spec import Shape
from popxl._memory import require_memory
from popxl._runtime import shards
from popxl._runtime.large_arrays import LARGE_BYTES, AlignedInputs, taken_over
from popxl.errors import popart_runtime_error
from popxl.streams import DeviceToHostStream, Stream
from popxl.utils import to_numpy


class HostIo:
    def __init__(self, program: Program) -> None:
        self._transfers, self._replicas = program.transfers, program.replicas
        self._leading = tuple(extent for extent in (self._transfers, self._replicas) if extent > 1)
        self._counters, self._graphs = program.counters, program.graphs
        self._spread = program.spread
        axes = (self._transfers, self._replicas) if self._spread.count > 1 else program.transfer_axis
        self._input_shapes = {slot.stream: (*axes, *slot.stream.shape) for slot in program.inputs}
        self.inputs = self._input_shapes.keys()
        self._cursor_of = {
            slot.stream: program.counters.index(Cursor(slot.stream)) for slot in program.outputs
        }
        self.outputs = self._cursor_of.keys()
        self._input_forms = [(*self._form(stream), shape) for stream, shape in self._input_shapes.items()]
        self._output_forms = [self._form(stream) for stream in self.outputs]
        self._needs_no_conversion = not self._spread.devices and not any(
            stream.dtype.is_float8 for stream in self.inputs
        )
        self._copies_results_whole = self._spread.count == 1 and all(
            not stream.dtype.is_float8 and math.prod(shape) * dtype.itemsize < LARGE_BYTES
            for stream, shape, dtype in self._output_forms
        )
        # Without a conditional, every run makes the same transfers, so only the first needs checking.
        self._counts_can_vary = any(len(op.graphs) > 1 for graph in self._graphs for op in graph._ops) or any(
            not isinstance(counter, Cursor) for counter in self._counters
        )
        self.fixed_counts: np.ndarray | None = None
        sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype, _ in self._input_forms]
        aligns = current_backend().uses_host_memory and max(sizes, default=0) >= LARGE_BYTES
        self._aligned = AlignedInputs() if aligns else None
        # The first run takes the long way, which checks that there is room for the inputs.
        self._has_taken_inputs = False

    def _form(self, stream: Any) -> tuple[Any, Shape, np.dtype]:
        return stream, self.host_shape(stream.shape), np.dtype(stream.dtype.as_numpy())

    def host_shape(self, shape: Iterable[int]) -> Shape:
        """The shape on the host of a stream whose single transfers have `shape`."""
        return (*self._leading, *shape)

    def check(self, arrays: Mapping[Any, Any], expected: Any, role: str) -> None:
        """Require one array of the right shape for each of the `expected` streams, and no others."""
        if arrays.keys() != expected:
            missing = [str(stream) for stream in expected if stream not in arrays]
            unexpected = [str(stream) for stream in arrays if stream not in expected]
            raise ValueError(
                f"The {role}s must be exactly the streams that the program uses. "
                f"Missing: {missing}. Unexpected: {unexpected}."
            )
        for stream, array in arrays.items():
            shape = np.shape(array)
            if shape != self.host_shape(stream.shape) and not self._fits(tuple(shape), stream):
                raise ValueError(
                    f"The {role} for {stream} has shape {tuple(shape)}, but with num_host_transfers "
                    f"{self._transfers} and replication_factor {self._replicas} it needs "
                    f"{self.host_shape(stream.shape)}."
                )

    def _fits(self, shape: Shape, stream: Stream) -> bool:
        leading, rest = shape[: len(self._leading)], shape[len(self._leading) :]
        if len(leading) < len(self._leading):
            return False
        if (self._transfers > 1 and leading[0] < self._transfers) or (
            self._replicas > 1 and leading[-1] != self._replicas
        ):
            return False
        return rest == stream.shape or math.prod(rest) == math.prod(stream.shape) == 1

    def to_device(self, inputs: Mapping[Any, Any], downcast: bool) -> list[Any]:
        """The arguments for the program's inputs."""
        # The usual case, in which the general checks would take as long as a small run.
        if self._has_taken_inputs and self._needs_no_conversion and len(inputs) == len(self._input_forms):
            arguments = []
            for stream, host_shape, dtype, shape in self._input_forms:
                array = inputs.get(stream)
                if type(array) is not np.ndarray or array.shape != host_shape or array.dtype is not dtype:
                    break
                arguments.append(array if shape == host_shape else array.reshape(shape))
            else:
                return self._aligned.of(arguments) if self._aligned else arguments
        return self._converted(inputs, downcast)

    def _converted(self, inputs: Mapping[Any, Any], downcast: bool) -> list[Any]:
        arrays = {stream: _as_input(data, stream, downcast) for stream, data in inputs.items()}
        self.check(arrays, self.inputs, "input")
        arguments = []
        for stream, shape in self._input_shapes.items():
            array = _raw(arrays[stream], stream)
            arguments.append((array[: self._transfers] if self._transfers > 1 else array).reshape(shape))
        if self._aligned:
            if not self._has_taken_inputs:
                copied = (array.nbytes for array in arguments if not is_aligned(array))
                require_memory(sum(copied), "The device's copy of the inputs")
            arguments = self._aligned.of(arguments)
        self._has_taken_inputs = True
        if self._spread.devices:
            with jax.enable_x64(True):
                return [shards.from_stream(self._spread, array) for array in arguments]
        return arguments

    def abandon_inputs(self) -> None:
        """Never again write to the memory that the last run was given."""
        if self._aligned:
            self._aligned.abandon()

    def check_outputs(self, outputs: Mapping[DeviceToHostStream, np.ndarray]) -> None:
        """Require arrays that a run can fill."""
        self.check(outputs, self.outputs, "output")
        for stream, array in outputs.items():
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise ValueError(f"The output for {stream} must be a writable NumPy array.")
            _raw(array, stream)

    def check_counters(self, counts: np.ndarray) -> None:
        """Raise what a run, whose counters ended as `counts[replica, counter]`, has met."""
        for counter, count in zip(self._counters, counts.max(axis=0).tolist(), strict=False):
            if isinstance(counter, Cursor) and count > self._transfers:
                ops = (op for graph in self._graphs for op in graph._ops if op.primitive.slots)
                users = "".join(f"\n{op.describe()}" for op in ops if counter in Effects().op_slots(op))
                raise popart_runtime_error(
                    f"{counter.stream} was used {count} times in one run, but ir.num_host_transfers is "
                    f"{self._transfers}. Set it to at least {count} before making the Session.{users}"
                )
            counter.check(count)
        self.fixed_counts = None if self._counts_can_vary else counts

    def to_host(self, results: list[jax.Array]) -> dict[DeviceToHostStream, np.ndarray]:
        """New arrays of a run's results."""
        if self._copies_results_whole:
            return dict(zip(self.outputs, map(np.array, results)))  # noqa: B905
        arrays = {}
        for result, (stream, shape, dtype) in zip(results, self._output_forms, strict=True):
            local = shards.to_stream(self._spread, result) if self._spread.devices else np.asarray(result)
            array = taken_over(local).reshape(shape)
            arrays[stream] = array if array.dtype == dtype else array.view(dtype)
        return arrays

    def fill(
        self, outputs: Mapping[Any, np.ndarray], results: Mapping[Any, np.ndarray], counts: np.ndarray
    ) -> None:
        """Copy into `outputs` the transfers that were made, leaving the rest as they are."""
        for stream, cursor in self._cursor_of.items():
            array = _raw(outputs[stream], stream)
            array = array[: self._transfers] if self._transfers > 1 else array
            made = np.arange(self._transfers)[:, None] < counts[self._spread.local, cursor]
            made = made.reshape(self._leading + (1,) * (array.ndim - len(self._leading)))
            np.copyto(array, _raw(results[stream], stream).reshape(array.shape), where=made)


def _as_input(data: Any, stream: Any, downcast: bool) -> np.ndarray:
    # A memory-mapped input is ordinary data, and data of a 64-bit stream's own type is not narrowed.
    array = to_numpy(np.asarray(data) if isinstance(data, np.memmap) else data, downcast=False, copy=False)
    if not isinstance(stream, Stream) or array.dtype == stream.dtype.as_numpy():
        return array
    downcast = downcast or (array.dtype == np.int64 and stream.dtype is dtypes.int32)
    try:
        return to_numpy(array, downcast=downcast, copy=False)
    except ValueError as error:
        raise ValueError(f"{stream} cannot take its input. {error}") from None


def _raw(array: np.ndarray, stream: Stream) -> np.ndarray:
    """A view of `array` in the stream's type on the device."""
    if array.dtype == stream.dtype.on_device:
        return array
    if array.dtype != stream.dtype.as_numpy():
        raise popart_runtime_error(
            f"{stream} was given {array.dtype} data. Convert it to {stream.dtype.name} first."
        )
    return array.view(stream.dtype.on_device)
