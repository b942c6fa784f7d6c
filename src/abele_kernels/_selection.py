"""Which implementation of the kernels runs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
from jax import lax

from abele_kernels import _native

PLAIN_JAX = "xla"

Result = TypeVar("Result")

_ONLY_PLAIN = ContextVar("only_plain", default=False)


def available_kernels() -> tuple[str, ...]:
    """The paths that this machine's CPU can run, fastest first. `ABELE_KERNEL` may name any of them."""
    return (*_native.instruction_sets(), PLAIN_JAX)


@contextlib.contextmanager
def plain_jax() -> Iterator[None]:
    """Trace every kernel in this block as plain JAX, which can be differentiated and exported."""
    token = _ONLY_PLAIN.set(True)
    try:
        yield
    finally:
        _ONLY_PLAIN.reset(token)


def is_only_plain() -> bool:
    """Whether this is inside `plain_jax`."""
    return _ONLY_PLAIN.get()


def cpu_kernel() -> str:
    """The path for a CPU: the one that `ABELE_KERNEL` names, or else the fastest."""
    if is_only_plain():
        return PLAIN_JAX
    available = available_kernels()
    name = os.environ.get("ABELE_KERNEL") or available[0]
    if name not in available:
        raise ValueError(
            f"ABELE_KERNEL={name!r} is not a kernel that this machine can run. "
            f"Unset it, or choose one of: {', '.join(available)}."
        )
    return name


def dispatch(
    operands: Sequence[jax.Array],
    plain: Callable[..., Result],
    handler: str,
    kernel: str,
    pallas: Callable[..., Result] | None = None,
    /,
    **options: Any,
) -> Result:
    """Calls the native `handler` with `options` on a CPU, `pallas` on a GPU, and otherwise `plain`."""
    if kernel == PLAIN_JAX:
        return plain(*operands)
    # The result's type includes the mesh axes that it varies over inside `shard_map`.
    native = jax.ffi.ffi_call(handler, jax.eval_shape(plain, *operands), vmap_method="expand_dims")
    branches: dict[str, Callable[..., Any]] = {"cpu": functools.partial(native, kernel=kernel, **options)}
    if pallas is not None:
        branches["cuda"] = pallas
    return lax.platform_dependent(*operands, default=plain, **branches)
