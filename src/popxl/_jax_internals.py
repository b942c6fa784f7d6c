"""All that Abele uses of JAX beyond its public API.

Any release of JAX may change these. `tests/popxl/test_jax_internals.py` has a test for each function, so a
failure there names the one to mend. Modules are looked up on use, so that a change breaks only that use.
"""

import contextlib
from collections.abc import Callable, Sequence
from importlib import import_module
from types import FunctionType
from typing import Any

import jax


def forget_traces() -> None:
    """With `keep_unused`, a weak cache in JAX 0.12 holds its own keys, and so every program's executable.

    The public `jax.clear_caches` would also make the user's own functions compile again.
    """
    with contextlib.suppress(ImportError, AttributeError):
        import_module("jax._src.interpreters.pxla")._dce_jaxpr.cache_clear()


def native_call(executable: Callable[..., Any]) -> Callable[..., Any] | None:
    """The C++ function behind an executable that has been called, if JAX made one.

    Python handles signals only in its own frames and after a call in its own code. So if an iterator
    calls this function, and its result is unpacked into place, no handler can run in between.
    """
    call = getattr(executable, "_call", None)
    return None if isinstance(call, FunctionType) else call


def stands_alone(lowered: Any) -> bool:
    """Whether an executable will need nothing of this process: no callback, and none of JAX's constants."""
    try:
        lowering = lowered._lowering
        return not (lowering.compile_args["host_callbacks"] or lowering.const_args)
    except (AttributeError, KeyError):
        return False


def has_control_flow(compiled: Any) -> bool:
    """Whether a compiled program has a loop or a conditional. If that cannot be told, it may have."""
    try:
        opcodes = import_module("jaxlib._hlo").HloOpcode
        wanted = (opcodes.kWhile, opcodes.kConditional)
        return any(
            instruction.opcode in wanted
            for module in compiled.runtime_executable().hlo_modules()
            for computation in module.make_nonfusion_computations()
            for instruction in computation.instructions()
        )
    except (ImportError, AttributeError):
        return True


def serialize(compiled: Any) -> bytes:
    """XLA's own bytes for an executable. JAX's way of storing one is a pickle."""
    return compiled.runtime_executable().serialize()


def deserialize(payload: bytes, devices: Sequence[Any]) -> Callable[[list[jax.Array]], list[list[jax.Array]]]:
    """A function from a flat list of arguments to each result's part on each of `devices`."""
    executable = devices[0].client.deserialize_executable(payload, list(devices), None)
    return lambda arguments: executable.execute_sharded(arguments).disassemble_into_single_device_arrays()


def mover_to(device: Any) -> Callable[[Any], jax.Array]:
    """A function that puts an array on `device`. `jax.device_put` is slow, and a `jax.jit` must compile."""
    put = import_module("jax._src.interpreters.pxla").batched_device_put
    sharding = jax.sharding.make_single_device_sharding(device)
    return lambda x: put(jax.core.ShapedArray(x.shape, x.dtype), sharding, [x], [device])


def listen_for_collectives(address: str) -> None:
    """Make the CPU's collectives between processes listen only at `address`.

    Call it after `jax.distributed.initialize`, and before JAX first uses a device. JAX has no setting for
    this: it lets gloo listen wherever the machine's name resolves to.
    """
    client = import_module("jax._src.distributed").global_state.client
    gloo = import_module("jax._src.lib")._jax.make_gloo_tcp_collectives(client, hostname=address)
    make_client = import_module("jax._src.xla_bridge").make_cpu_client
    register = import_module("jax.extend.backend").register_backend_factory
    register("cpu", lambda: make_client(gloo), priority=0, fail_quietly=False)
