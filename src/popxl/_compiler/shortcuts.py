"""Lowering an op that is just one JAX primitive without going through `jax.numpy` each time."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from popxl._ir.deferred import Value
from popxl._ir.op import Op

# Finding a shortcut costs about as much as lowering this many ops without one.
_USES_BEFORE_LOOKING = 8

Evaluate = Callable[[Op, list[Value]], list[Value]]


class Shortcuts:
    """The JAX primitive behind each kind of op that a program uses often, where there is only one."""

    def __init__(self) -> None:
        self._uses: Counter[Hashable] = Counter()
        self._found: dict[Hashable, Callable[..., Value] | None] = {}

    def find(self, op: Op, operands: Sequence[Value], evaluate: Evaluate) -> Callable[..., Value] | None:
        """A function of `operands` that gives the one result that `evaluate` would, if one is known."""
        primitive = op.primitive
        if op.attrs or primitive.contextual or primitive.accepts_deferred or primitive.in_place:
            return None
        if not all(isinstance(x, jax.core.Tracer) for x in operands):
            return None
        key = (primitive, op.keywords, *[(t._shape, t._dtype) for t in (*op.inputs, *op.outputs)])
        if key not in self._found:
            self._uses[key] += 1
            if self._uses[key] < _USES_BEFORE_LOOKING:
                return None
            self._found[key] = _single_primitive(op, evaluate)
        return self._found[key]


def _single_primitive(op: Op, evaluate: Evaluate) -> Callable[..., Any] | None:
    # It is slow to import, and a program from the cache is never traced.
    from jax.extend.core import jaxprs_in_params

    types = [jax.ShapeDtypeStruct(t.shape, t.dtype.on_device) for t in op.inputs]
    jaxpr = jax.make_jaxpr(lambda *operands: evaluate(op, list(operands)))(*types).jaxpr
    if len(jaxpr.eqns) != 1:
        return None
    (equation,) = jaxpr.eqns
    is_plain = not (equation.primitive.multiple_results or any(jaxprs_in_params(equation.params)))
    if is_plain and (equation.invars, equation.outvars) == (jaxpr.invars, jaxpr.outvars):
        return functools.partial(equation.primitive.bind, **equation.params)
    return None
