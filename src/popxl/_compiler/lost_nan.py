"""Keeping NaN from being lost by XLA's library for large reductions on a CPU, as it is before JAX 0.12.

The library drops NaN from a maximum, even from a relu before a sum. Without it, reductions take twice as
long, so it is turned off only where that could show.
"""

import functools
import re
from typing import Any

import jax

_FLOAT_EXTREMUM = re.compile(r"stablehlo\.(?:maximum|minimum|clamp)\b.*f\d\d>")
_SOFTMAX = re.compile(r"func\.func private @softmax_keeping_nan.*?\n  \}", re.DOTALL)


@functools.partial(jax.jit, static_argnames="axis")
def softmax_keeping_nan(x: jax.Array, axis: tuple[int, ...]) -> jax.Array:
    """A softmax that `cpu_options` knows by name. Its sum passes a NaN on, whatever its maximum does."""
    return jax.nn.softmax(x, axis)


def cpu_options(text: str) -> dict[str, Any]:
    """The compiler's settings for a StableHLO module."""
    if jax.__version_info__ >= (0, 12) or not _FLOAT_EXTREMUM.search(_SOFTMAX.sub("", text)):
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
