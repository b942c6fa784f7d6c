"""From a program to an XLA executable, through the cache if there is one."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

from popxl._compiler import blame, fingerprint, in_place, limits, lost_nan
from popxl._compiler.cache import CacheEntry
from popxl._compiler.program import Arrays, Program
from popxl._devices import DeviceInfo
from popxl._logging import log
from popxl.errors import popart_exception

# Called as `Program` describes, with JAX's x64 mode set as the program needs.
Executable = Callable[..., tuple[Arrays, Arrays, jax.Array]]


def compiler_options(lowered: jax.stages.Lowered) -> dict[str, Any]:
    """The settings that XLA needs to keep the program's meaning and its use of memory."""
    # Otherwise XLA may drop a rounding to float16 that the program asked for.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if jax.default_backend() == "cpu":
        text = lowered.as_text()
        options |= in_place.cpu_options(text) | lost_nan.cpu_options(text)
    return options


def compile_program(program: Program, device: DeviceInfo, cache: str | None = None) -> tuple[Executable, int]:
    """`program`, ready to run, and its `temporary_bytes`. A hit in the cache neither traces nor compiles."""
    options = program.ir._options
    if cache is None and options.enableEngineCaching and device.is_hardware:
        cache = options.cachePath
    # A checked program holds the ids of its ops, which the cache's key leaves out.
    if (
        program.check_finite
        or not cache
        # What is deserialized knows of one process, and of one memory on each device.
        or program.spread.instances > 1
        or program.on_host
    ):
        compiled = compile_afresh(program)
        return compiled, temporary_bytes(compiled)

    lower = functools.cache(lambda: _lower(program))
    content = fingerprint.content(program, lower)
    described = f"{device.numIpus} {fingerprint.surroundings(program)} {content}"
    entry = CacheEntry(cache, hashlib.sha256(described.encode()).digest())
    loader: Callable[..., Executable] = _DeserializedOnDevices if program.spread.devices else _Deserialized
    if loaded := entry.load(functools.partial(loader, program)):
        return loaded
    compiled = _compile(program, lower())
    size = temporary_bytes(compiled)
    if _stands_alone(lower()):
        entry.save(compiled.runtime_executable().serialize(), size)
    return compiled, size


def compile_afresh(program: Program) -> Any:
    """`program` as JAX's own compiled object, which has XLA's text and figures."""
    return _compile(program, _lower(program))


def temporary_bytes(executable: Any) -> int:
    """What a run takes on each device, apart from its arguments and results."""
    plan = executable.memory_analysis()
    return plan.temp_size_in_bytes if plan else 0


@contextmanager
def _blaming(program: Program) -> Iterator[None]:
    """Name the op behind a failure that comes after tracing, when JAX and XLA no longer know of ops."""
    try:
        yield
    except popart_exception:
        raise
    except Exception as error:
        op = blame.uncompilable_op(program)
        raise popart_exception(f"{error}\n{op.describe()}" if op else str(error)) from error


def _lower(program: Program) -> jax.stages.Lowered:
    with _blaming(program), limits.explaining_depth(program.ir.main_graph):
        return program.lower()


def _compile(program: Program, lowered: jax.stages.Lowered) -> Any:
    log("INFO", "Starting compilation.")
    with _blaming(program), jax.enable_x64(program.needs_64_bits):
        options = compiler_options(lowered)
        compiled = lowered.compile(options)
        # XLA makes loops of its own, out of some scatters for example.
        if options.get(in_place.REGION_ANALYSIS) and in_place.has_control_flow(compiled.as_text() or ""):
            return lowered.compile(options | {in_place.REGION_ANALYSIS: False})
        return compiled


def _stands_alone(lowered: jax.stages.Lowered) -> bool:
    """Whether the executable needs nothing of this process: no Python callback, no constant held by JAX."""
    return re.search(r"custom_call @\w*callback|jax\.const\b", lowered.as_text()) is None


class _Deserialized:
    """An executable from XLA's bytes. JAX's own way of storing one is a pickle, so it is called directly."""

    def __init__(self, program: Program, payload: bytes) -> None:
        (device,) = jax.device_put(0).devices()
        self._executable = device.client.deserialize_executable(payload, [device], None)
        # `jax.device_put` takes eight times as long.
        self._to_device = jax.jit(lambda arrays: arrays, out_shardings=make_single_device_sharding(device))
        self._updated = len(program.updated)

    def __call__(self, updated: Arrays, fixed: Arrays, inputs: list[Any], run_number: Any) -> Any:
        streamed = self._to_device(inputs if run_number is None else [*inputs, run_number])
        results = self._executable.execute_sharded([*updated, *fixed, *streamed])
        arrays = [array for (array,) in results.disassemble_into_single_device_arrays()]
        return arrays[: self._updated], arrays[self._updated : -1], arrays[-1]


class _DeserializedOnDevices:
    """The same for a program on several devices, whose results come as a part from each."""

    def __init__(self, program: Program, payload: bytes) -> None:
        self._spread, self._updated = program.spread, len(program.updated)
        devices = list(self._spread.devices)
        self._executable = devices[0].client.deserialize_executable(payload, devices, None)
        self._axes = [0] * self._updated + [1] * len(program.outputs) + [None]

    def __call__(self, updated: Arrays, fixed: Arrays, inputs: Arrays, run_number: Any) -> Any:
        numbers = [] if run_number is None else [jax.device_put(run_number, self._spread.sharding(None))]
        results = self._executable.execute_sharded([*updated, *fixed, *inputs, *numbers])
        arrays = list(map(self._spread.joined, self._axes, results.disassemble_into_single_device_arrays()))
        return arrays[: self._updated], arrays[self._updated : -1], arrays[-1]
