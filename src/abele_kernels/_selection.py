"""Which implementation of the kernels runs."""

import os

import jax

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
