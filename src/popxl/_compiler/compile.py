"""From a program to an XLA executable, through the cache if there is one."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from abele_kernels.backends import Options, Traits, current_backend
from popxl import _jax_internals
from popxl._compiler import blame, fingerprint, limits
from popxl._compiler.cache import CacheEntry
from popxl._compiler.program import Arrays, Program
from popxl._compiler.traits import traits_of
from popxl._devices import DeviceInfo
from popxl._logging import log
from popxl.errors import popart_exception

# Called as `Program` describes, with JAX's x64 mode set as the program needs.
Executable = Callable[..., tuple[Arrays, Arrays, jax.Array]]


class Lowering(NamedTuple):
    module: jax.stages.Lowered
    traits: Traits


def compiler_options(traits: Traits) -> Options:
    """XLA's settings for a program with these traits."""
    return current_backend().options(traits)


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
    content = fingerprint.content(program, lambda: lower().module)
    described = f"{device.numIpus} {fingerprint.surroundings(program)} {content}"
    entry = CacheEntry(cache, hashlib.sha256(described.encode()).digest())
    loader: Callable[..., Executable] = _DeserializedOnDevices if program.spread.devices else _Deserialized
    if loaded := entry.load(functools.partial(loader, program)):
        return loaded
    compiled = _compile(program, lower())
    size = temporary_bytes(compiled)
    if _jax_internals.stands_alone(lower().module):
        entry.save(_jax_internals.serialize(compiled), size)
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


def _lower(program: Program) -> Lowering:
    with _blaming(program), limits.explaining_depth(program.ir.main_graph):
        traced = program.trace()
        return Lowering(program.lower(traced), traits_of(traced.jaxpr.jaxpr, current_backend().platform))


def _compile(program: Program, lowering: Lowering) -> Any:
    log("INFO", "Starting compilation.")
    options = compiler_options(lowering.traits)
    with_loops = compiler_options(replace(lowering.traits, has_control_flow=True))
    with _blaming(program), jax.enable_x64(program.needs_64_bits):
        compiled = lowering.module.compile(options)
        # XLA makes loops of its own, out of some scatters for example.
        if options != with_loops and _jax_internals.has_control_flow(compiled):
            return lowering.module.compile(with_loops)
        return compiled


class _Deserialized:
    """An executable from XLA's bytes, which is called with flat lists."""

    def __init__(self, program: Program, payload: bytes) -> None:
        (device,) = jax.device_put(0).devices()
        self._execute = _jax_internals.deserialize(payload, [device])
        self._to_device = _jax_internals.mover_to(device)
        self._updated = len(program.updated)

    def __call__(self, updated: Arrays, fixed: Arrays, inputs: list[Any], run_number: Any) -> Any:
        streamed = map(self._to_device, inputs if run_number is None else [*inputs, run_number])
        arrays = [array for (array,) in self._execute([*updated, *fixed, *streamed])]
        return arrays[: self._updated], arrays[self._updated : -1], arrays[-1]


class _DeserializedOnDevices:
    """The same for a program on several devices, whose results come as a part from each."""

    def __init__(self, program: Program, payload: bytes) -> None:
        self._spread, self._updated = program.spread, len(program.updated)
        self._execute = _jax_internals.deserialize(payload, self._spread.devices)
        self._axes = [0] * self._updated + [1] * len(program.outputs) + [None]

    def __call__(self, updated: Arrays, fixed: Arrays, inputs: Arrays, run_number: Any) -> Any:
        numbers = [] if run_number is None else [jax.device_put(run_number, self._spread.sharding(None))]
        results = self._execute([*updated, *fixed, *inputs, *numbers])
        arrays = list(map(self._spread.joined, self._axes, results))
        return arrays[: self._updated], arrays[self._updated : -1], arrays[-1]
