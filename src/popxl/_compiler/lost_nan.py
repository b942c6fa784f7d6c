"""Keeping NaN from being lost by XLA's library for large reductions on a CPU, as it is before JAX 0.12.

The library drops NaN from a maximum, even from a relu before a sum. Without it, reductions take twice as
long, so it is turned off only where that could show.
"""

import re
from collections.abc import Callable
from typing import Any

import jax

_FLOAT_EXTREMUM = re.compile(r"stablehlo\.(?:maximum|minimum|clamp)\b.*f\d\d>")
_HARMLESS = re.compile(r"func\.func private @harmless_maxima.*?\n  \}", re.DOTALL)


def with_harmless_maxima(function: Callable[..., jax.Array], *arrays: jax.Array, **options: Any) -> jax.Array:
    """Call a JAX function whose maxima need not keep a NaN, as in a softmax, whose sum passes it on."""

    def harmless_maxima(*operands: jax.Array) -> jax.Array:
        return function(*operands, **options)

    return jax.jit(harmless_maxima)(*arrays)


def cpu_options(text: str) -> dict[str, Any]:
    """The compiler's settings for a StableHLO module."""
    if jax.__version_info__ >= (0, 12) or not _FLOAT_EXTREMUM.search(_HARMLESS.sub("", text)):
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
