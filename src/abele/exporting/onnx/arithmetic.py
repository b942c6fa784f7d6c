"""JAX's element-wise primitives and reductions.

A rule takes the builder, the type of the (first) result, and the primitive's operands and parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from abele.exporting.equations import Unsupported
from abele.exporting.onnx.builder import Array, Builder, held_as

Rule = Callable[..., Any]


def _node(op: str, **attributes: Any) -> Rule:
    return lambda b, out, *xs, **_: b(op, *xs, **attributes)


def _by_type(for_bools: str, for_numbers: str) -> Rule:
    return lambda b, out, *xs, **_: b(for_bools if out.dtype == np.bool_ else for_numbers, *xs)


def _numbers(b: Builder, x: Array) -> str:
    return b.cast(x, np.int64) if x.dtype == np.bool_ else x


def _comparison(op: str) -> Rule:
    return lambda b, out, x, y: b(op, _numbers(b, x), _numbers(b, y))


def _integer_pow(b: Builder, out: Any, x: Array, y: int) -> str:
    return b("Mul", x, x) if y == 2 else b("Pow", x, b.constant(y, x.dtype))


def _log1p(b: Builder, out: Any, x: Array, **_: Any) -> str:
    """`1 + x` would lose the digits of a small `x`, for which this series is exact enough."""
    series = b.constant(0, x.dtype)
    for power in range(8, 0, -1):
        series = b("Mul", x, b("Sub", b.constant(1 / power, x.dtype), series))
    is_small = b("Less", b("Abs", x), b.constant(0.1, x.dtype))
    return b("Where", is_small, series, b("Log", b("Add", x, b.constant(1, x.dtype))))


def _expm1(b: Builder, out: Any, x: Array, **_: Any) -> str:
    half = b("Tanh", b("Mul", x, b.constant(0.5, x.dtype)))
    return b("Mul", half, b("Add", b("Exp", x), b.constant(1, x.dtype)))


def _round(b: Builder, out: Any, x: Array, rounding_method: lax.RoundingMethod) -> str:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return b("Round", x)
    return b("Mul", b("Sign", x), b("Floor", b("Add", b("Abs", x), b.constant(0.5, x.dtype))))


def _shift(direction: str, is_arithmetic: bool = False) -> Rule:
    def rule(b: Builder, out: Any, x: Array, count: Array) -> str:
        bits = 8 * x.dtype.itemsize
        # Held in 64 bits, a narrower number is extended by its sign, which a logical shift must not see.
        value = x if is_arithmetic or bits == 64 else b("BitwiseAnd", x, b.constant(2**bits - 1))
        if is_arithmetic and bits == 64:
            raise Unsupported("ONNX has no arithmetic shift of int64.")
        shifted = b("BitShift", b.cast(value, np.uint64), b.cast(count, np.uint64), direction=direction)
        return b.cast(shifted, np.int64)

    return rule


def _convert(b: Builder, out: Any, x: Array, **_: Any) -> str:
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(out.dtype, jnp.integer):
        # XLA saturates, and gives 0 for NaN.
        finite = b("Where", b("IsNaN", x), b.constant(0, x.dtype), b.clip(x, -(2.0**62), 2.0**62, x.dtype))
        return b.clip(b.cast(finite, np.int64), np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    return x if held_as(x.dtype) == held_as(out.dtype) else b.cast(x, held_as(out.dtype))


def _bitcast(b: Builder, out: Any, x: Array, **_: Any) -> str:
    if x.dtype.kind not in "iu" or out.dtype.kind not in "iu" or x.shape != out.shape:
        raise Unsupported(f"ONNX cannot read the bits of {x.dtype} as {out.dtype}.")
    return x


def _select(b: Builder, out: Any, which: Array, *cases: Array) -> str:
    if which.dtype == np.bool_:
        return b.where(which, cases[-1], cases[0], out.dtype)
    result: str = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = b.where(b("Equal", which, b.constant(index)), case, result, out.dtype)
    return result


def _reduction(op: str) -> Rule:
    def rule(b: Builder, out: Any, x: Array, axes: tuple[int, ...], **_: Any) -> str:
        if not axes:
            return x
        result = b(op, _numbers(b, x), b.constant(axes), keepdims=0)
        return b.cast(result, np.bool_) if x.dtype == np.bool_ else result

    return rule


def _position(op: str) -> Rule:
    def rule(b: Builder, out: Any, x: Array, axes: tuple[int], **_: Any) -> str:
        return b(op, b.cast(x, np.float64) if x.dtype.kind in "biu" else x, axis=int(axes[0]), keepdims=0)

    return rule


def _sort(b: Builder, out: Any, *xs: Array, dimension: int, num_keys: int, **_: Any) -> list[str]:
    """TopK keeps equal values in order, so it sorts by each key in turn, from the last."""
    arrays: list[str] = list(xs)
    for index in reversed(range(num_keys)):
        key = b.cast(arrays[index], np.int64) if xs[index].dtype == np.bool_ else arrays[index]
        order = b.nodes_out(2, "TopK", key, b.constant([out.shape[dimension]]), axis=dimension, largest=0)[1]
        arrays = [b("GatherElements", x, order, axis=dimension) for x in arrays]
    return arrays


def _same(b: Builder, out: Any, *xs: Array, **_: Any) -> list[Array]:
    return list(xs)


_NODES = {
    "add": "Add",
    "add_any": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "abs": "Abs",
}
_NODES |= {name.lower(): name for name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tan", "Tanh", "Erf", "Pow")}

# Their results may need rounding or wrapping.
INEXACT: dict[str, Rule] = {name: _node(op) for name, op in _NODES.items()} | {
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
    "cumsum": lambda b, out, x, axis, reverse: b("CumSum", x, b.constant(axis), reverse=int(reverse)),
    "erfc": lambda b, out, x: b("Sub", b.constant(1, x.dtype), b("Erf", x)),
    "exp2": lambda b, out, x, **_: b("Pow", b.constant(2, x.dtype), x),
    "expm1": _expm1,
    "integer_pow": _integer_pow,
    "log1p": _log1p,
    "logistic": _node("Sigmoid"),
    "not": _by_type("Not", "BitwiseNot"),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_sum": _reduction("ReduceSum"),
    "rsqrt": lambda b, out, x, **_: b("Reciprocal", b("Sqrt", x)),
    "shift_left": _shift("LEFT"),
    "shift_right_arithmetic": _shift("RIGHT", is_arithmetic=True),
    "shift_right_logical": _shift("RIGHT"),
    "square": functools.partial(_integer_pow, y=2),
}
EXACT: dict[str, Rule] = {
    **{name.lower(): _node(name) for name in ("Floor", "Ceil", "Sign")},
    **dict.fromkeys(("copy", "device_put", "name", "optimization_barrier", "stop_gradient"), _same),
    "and": _by_type("And", "BitwiseAnd"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "clamp": lambda b, out, least, x, most: b("Min", b("Max", x, least), most),
    "eq": _comparison("Equal"),
    "ge": _comparison("GreaterOrEqual"),
    "gt": _comparison("Greater"),
    "is_finite": lambda b, out, x: b("Less", b("Abs", x), b.constant(np.inf, x.dtype)),
    "le": _comparison("LessOrEqual"),
    "le_to": _comparison("LessOrEqual"),
    "lt": _comparison("Less"),
    "lt_to": _comparison("Less"),
    "max": _by_type("Or", "Max"),
    "min": _by_type("And", "Min"),
    "ne": lambda b, out, x, y: b("Not", b("Equal", x, y)),
    "or": _by_type("Or", "BitwiseOr"),
    "reduce_and": _reduction("ReduceMin"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "rem": _node("Mod", fmod=1),
    "round": _round,
    "select_n": _select,
    "sort": _sort,
    "top_k": lambda b, out, x, k, axis=-1, **_: b.nodes_out(2, "TopK", x, b.constant([k]), axis=axis),
    "xor": _by_type("Xor", "BitwiseXor"),
}
