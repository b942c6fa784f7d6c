"""Functions of one tensor, applied to each element."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from popxl._ir.gradients import GradOp, derived
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.tensor import Tensor
from popxl.ops._rules import elementwise, like_input, required_tensor
from popxl.ops.copies import init
from popxl.ops.logic import equal, greater, kept_where, zeroed_where

__all__ = [
    "abs",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "exp",
    "exp_",
    "floor",
    "gelu",
    "gelu_",
    "geluerf",
    "geluerf_",
    "increment_mod",
    "increment_mod_",
    "log",
    "log2",
    "relu",
    "relu_",
    "sign",
    "sin",
    "sqrt",
    "swish",
    "swish_",
    "tanh",
]


def _flat(op: GradOp, dy: Tensor) -> Tensor:
    return init(**dy.spec)


def _sign(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _gelu_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    # With the forward pass's own tanh, XLA would keep that until the backward pass, and not compute it again.
    slope, cubic = math.sqrt(8 / math.pi), 0.044715
    share = jax.nn.sigmoid(slope * x * (1 + cubic * x * x))
    return dy * (share + share * (1 - share) * x * slope * (1 + 3 * cubic * x * x))


def _relu_grad(op: GradOp, dy: Tensor) -> Tensor:
    return kept_where(greater(op.output, dy._ensure_tensor(0)), dy)


def _clip_grad(op: GradOp, dy: Tensor) -> Tensor:
    at_min, at_max = (equal(op.output, dy._ensure_tensor(op.attrs[bound])) for bound in ("min", "max"))
    return zeroed_where(at_min | at_max, dy)


def _increment_mod(x: jax.Array, increment: float, modulus: float) -> jax.Array:
    # Through a Python int, so that a negative step of an unsigned counter wraps round.
    exact: Any = int if jnp.issubdtype(x.dtype, jnp.integer) else float
    step, period = (np.asarray(exact(number)).astype(x.dtype) for number in (increment, modulus))
    return jnp.fmod(x + step, period)


ABS = elementwise("Abs", jnp.abs, grad=lambda op, dy: dy * sign(op.inputs[0]))
SIGN = elementwise("Sign", _sign, grad=_flat)
FLOOR = elementwise("Floor", jnp.floor, grad=_flat)
CEIL = elementwise("Ceil", jnp.ceil, grad=_flat)
SIN = elementwise("Sin", jnp.sin, grad=derived(0))
COS = elementwise("Cos", jnp.cos, grad=derived(0))
TANH = elementwise("Tanh", jnp.tanh, grad=lambda op, dy: dy * (1 - op.output * op.output))
EXP = elementwise("Exp", jnp.exp, grad=lambda op, dy: dy * op.output)
LOG = elementwise("Log", jnp.log, grad=lambda op, dy: dy / op.inputs[0])
SQRT = elementwise("Sqrt", jnp.sqrt, grad=lambda op, dy: dy / (2 * op.output))
RELU = elementwise("Relu", lambda x: jnp.maximum(x, 0), grad=_relu_grad)
GELU_GRAD = elementwise("GeluGrad", _gelu_gradient, grad=derived(0, 1))
GELU = elementwise(
    "Gelu", partial(jax.nn.gelu, approximate=True), grad=lambda op, dy: GELU_GRAD(op.inputs[0], dy)
)
GELU_ERF = elementwise("GeluErf", partial(jax.nn.gelu, approximate=False), grad=derived(0))
SWISH = elementwise("Swish", jax.nn.silu, grad=derived(0))
CLIP = elementwise("Clip", jnp.clip, grad=_clip_grad)
INCREMENT_MOD = Primitive("IncrementMod", like_input, _increment_mod, numeric=True)
EXP_ = EXP.as_modifier()
RELU_ = RELU.as_modifier()
GELU_ = GELU.as_modifier()
GELU_ERF_ = GELU_ERF.as_modifier()
SWISH_ = SWISH.as_modifier()
INCREMENT_MOD_ = INCREMENT_MOD.as_modifier()


@located
def abs(t: Tensor) -> Tensor:
    """The magnitude of each element, in the shape of `t`."""
    return ABS(t)


@located
def sign(t: Tensor) -> Tensor:
    """-1, 0 or 1 for each element, and 0 for NaN, in the shape of `t`. The gradient is zero."""
    return SIGN(t)


@located
def floor(t: Tensor) -> Tensor:
    """Each element rounded down, in the shape and dtype of `t`. The gradient is zero."""
    return FLOOR(t)


@located
def ceil(t: Tensor) -> Tensor:
    """Each element rounded up, in the shape and dtype of `t`. The gradient is zero."""
    return CEIL(t)


@located
def sin(t: Tensor) -> Tensor:
    """The sine of each element, taken as radians, in the shape of `t`."""
    return SIN(t)


@located
def cos(t: Tensor) -> Tensor:
    """The cosine of each element, taken as radians, in the shape of `t`."""
    return COS(t)


@located
def tanh(t: Tensor) -> Tensor:
    """The hyperbolic tangent of each element, in the shape of `t`."""
    return TANH(t)


@located
def exp(t: Tensor) -> Tensor:
    """e to the power of each element, in the shape of `t`."""
    return EXP(t)


@located
def exp_(t: Tensor) -> Tensor:
    """`exp` written into `t`. Returns an alias of `t`."""
    return EXP_(t)


@located
def log(t: Tensor) -> Tensor:
    """The natural logarithm of each element, NaN for a negative one, in the shape of `t`."""
    return LOG(t)


@located
def log2(t: Tensor) -> Tensor:
    """`log(t) / log(2)`, in the shape of `t`. Each step is rounded to its dtype."""
    return LOG(t) / LOG(t._ensure_tensor(2))


@located
def sqrt(t: Tensor) -> Tensor:
    """The square root of each element, NaN for a negative one, in the shape of `t`."""
    return SQRT(t)


@located
def relu(t: Tensor) -> Tensor:
    """`t` with its negative elements set to zero. The gradient at zero is zero."""
    return RELU(t)


@located
def relu_(t: Tensor) -> Tensor:
    """`relu` written into `t`. Returns an alias of `t`."""
    return RELU_(t)


@located
def gelu(t: Tensor) -> Tensor:
    """The Gaussian error linear unit by its tanh approximation, in the shape of `t`."""
    return GELU(t)


@located
def gelu_(t: Tensor) -> Tensor:
    """`gelu` written into `t`. Returns an alias of `t`."""
    return GELU_(t)


@located
def geluerf(t: Tensor) -> Tensor:
    """The exact Gaussian error linear unit, `x Φ(x)`, in the shape of `t`."""
    return GELU_ERF(t)


@located
def geluerf_(t: Tensor) -> Tensor:
    """`geluerf` written into `t`. Returns an alias of `t`."""
    return GELU_ERF_(t)


@located
def swish(t: Tensor) -> Tensor:
    """`x / (1 + exp(-x))` for each element, also known as SiLU, in the shape of `t`."""
    return SWISH(t)


@located
def swish_(t: Tensor) -> Tensor:
    """`swish` written into `t`. Returns an alias of `t`."""
    return SWISH_(t)


def _bound(number: float, dtype: np.dtype) -> np.generic:
    if dtype.kind in "iu":
        number = max(np.iinfo(dtype).min, min(number, np.iinfo(dtype).max))
    elif dtype == np.float16:
        number = np.clip(number, np.finfo(dtype).min.item(), np.finfo(dtype).max.item())
    with np.errstate(over="ignore"):
        return dtype.type(number)


@located
def clip(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    """`t` limited to the range from `min` to `max`, in the same shape.

    The bounds are converted to the dtype of `t`, and are finite for integers and float16. No
    gradient flows where the result is on a bound.
    """
    dtype = required_tensor(t).dtype.on_device
    return CLIP(t, min=_bound(min, dtype), max=_bound(max, dtype))


clamp = clip


@located
def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`fmod(t + increment, modulus)` in the shape and dtype of `t`. No gradient flows through it."""
    return INCREMENT_MOD(t, increment=increment, modulus=modulus)


@located
def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`increment_mod` written into `t`. Returns an alias of `t`."""
    return INCREMENT_MOD_(t, increment=increment, modulus=modulus)
