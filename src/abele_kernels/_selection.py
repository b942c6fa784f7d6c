"""Which implementation of the kernels runs."""

import functools
import os
from collections.abc import Callable, Sequence

import jax
from jax import lax

from abele_kernels import _native

PLAIN_JAX = "xla"


def available_kernels() -> tuple[str, ...]:
    """The paths that this machine's CPU can run, fastest first. `ABELE_KERNEL` may name any of them."""
    return (*_native.instruction_sets(), PLAIN_JAX)


def kernel_name() -> str:
    """The path that a program traced now takes on JAX's default device."""
    on_cpu = cpu_kernel()
    device = jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    return on_cpu if platform == "cpu" else PLAIN_JAX


def cpu_kernel() -> str:
    """The path for a CPU: the one that `ABELE_KERNEL` names, or else the fastest."""
    available = available_kernels()
    name = os.environ.get("ABELE_KERNEL") or available[0]
    if name not in available:
        raise ValueError(
            f"ABELE_KERNEL={name!r} is not a kernel that this machine can run. "
            f"Unset it, or choose one of: {', '.join(available)}."
        )
    return name


def dispatch(
    operands: Sequence[jax.Array], plain: Callable[..., jax.Array], handler: str, kernel: str, **options: bool
) -> jax.Array:
    """Calls the native `handler` with `options` on a CPU, and `plain` on other devices."""
    if kernel == PLAIN_JAX:
        return plain(*operands)
    # The result's type includes the mesh axes that it varies over inside `shard_map`.
    native = jax.ffi.ffi_call(handler, jax.eval_shape(plain, *operands), vmap_method="expand_dims")
    return lax.platform_dependent(
        *operands, cpu=functools.partial(native, kernel=kernel, **options), default=plain
    )
