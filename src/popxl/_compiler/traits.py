"""The facts about a traced program that decide XLA's options, read from its jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from abele_kernels.backends import Traits

# `jax.extend` is slow to import, and a program from the cache is never traced.
if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn

_CONTROL_FLOW = {lax.while_p, lax.scan_p, lax.cond_p}
_EXTREMA = {
    *(lax.max_p, lax.min_p, lax.clamp_p, lax.reduce_max_p, lax.reduce_min_p, lax.cummax_p, lax.cummin_p),
    *(lax.reduce_window_max_p, lax.reduce_window_min_p, lax.scatter_max_p, lax.scatter_min_p),
    *(lax.pmax_p, lax.pmin_p),
}
_HARMLESS = "popxl_harmless_maxima"


def with_harmless_maxima(function: Callable[..., jax.Array], *arrays: jax.Array, **options: Any) -> jax.Array:
    """Call a JAX function whose maxima need not keep a NaN, as in a softmax, whose sum passes it on."""

    def marked(*operands: jax.Array) -> jax.Array:
        return function(*operands, **options)

    marked.__name__ = _HARMLESS
    return jax.jit(marked)(*arrays)


def traits_of(program: Jaxpr, platform: str) -> Traits:
    """The traits of the part of `program` that is compiled for `platform`."""
    traits = Traits()
    pending = [(program, False)]
    seen = set(pending)
    while pending:
        jaxpr, is_harmless = pending.pop()
        for equation in jaxpr.eqns:
            primitive = equation.primitive
            if primitive in _CONTROL_FLOW and not equation.params.get("branches_platforms"):
                traits.has_control_flow = True
            elif primitive is lax.optimization_barrier_p:
                traits.has_barrier = True
            elif primitive in _EXTREMA and not is_harmless:
                traits.has_float_extremum |= any(map(_is_float, equation.outvars))
            if not equation.params:
                continue
            is_marked = equation.params.get("name") == _HARMLESS
            inner = {(called, is_harmless or is_marked) for called in _called(equation, platform)} - seen
            pending += inner
            seen |= inner
    return traits


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def _called(equation: JaxprEqn, platform: str) -> Iterable[Jaxpr]:
    from jax.extend.core import jaxprs_in_params

    # A kernel is called in a branch for each platform, of which only one is compiled.
    if platforms := equation.params.get("branches_platforms"):
        branches = zip(equation.params["branches"], platforms, strict=True)
        return [branch.jaxpr for branch, names in branches if names is None or platform in names][:1]
    return jaxprs_in_params(equation.params)
