"""The steps of Adam, Lamb and AdaMax."""

import jax
import jax.numpy as jnp

from popxl._compiler.scope import widened
from popxl._ir.effects import Effects
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.ops._optimiser.operands import LoweredScalar, Scalar, fitted, is_number, parameter, rounded, scalar
from popxl.ops._rules import like_input, required_tensor


def _decays(weight_decay: Scalar | None) -> bool:
    return isinstance(weight_decay, Tensor) or bool(weight_decay)


def _direction_spec(m: Tensor, v: Tensor, weight: Tensor, weight_decay: Scalar, **_: object) -> TensorSpec:
    return weight.spec if _decays(weight_decay) else m.spec


def _direction(
    m: jax.Array,
    v: jax.Array,
    *,
    weight: jax.Array,
    time_step: jax.Array | None,
    weight_decay: LoweredScalar,
    beta1: LoweredScalar,
    beta2: LoweredScalar,
    epsilon: LoweredScalar,
    adamax: bool,
) -> list[jax.Array]:
    first, second = widened(m), widened(fitted(v, m.shape))
    stepped = []
    if time_step is not None:
        stepped.append(time_step + 1)
        first = rounded(first / rounded(1 - scalar(beta1) ** scalar(stepped[0]), like=m), like=m)
        second = second if adamax else second / (1 - scalar(beta2) ** scalar(stepped[0]))
    x = rounded(first / ((second if adamax else jnp.sqrt(second)) + scalar(epsilon)), like=v)
    if not is_number(weight_decay, 0):
        x = fitted(x, weight.shape) + scalar(weight_decay) * weight
    return [x, *stepped]


def _time_step_index(op: Op, effects: Effects) -> list[int]:
    return [index for index, key in enumerate(op.keywords, start=2) if key == "time_step"]


def _step(
    t: jax.Array,
    x: jax.Array,
    r1: jax.Array,
    r2: jax.Array,
    learning_rate: LoweredScalar,
    max_weight_norm: LoweredScalar,
) -> jax.Array:
    norm, step_norm = jnp.minimum(jnp.sqrt(scalar(r1)), scalar(max_weight_norm)), jnp.sqrt(scalar(r2))
    trust = jnp.where((norm == 0) | (step_norm == 0), 1, norm / step_norm)
    return t - scalar(learning_rate) * trust * fitted(x, t.shape)


ADAM_UPDATER = Primitive("AdamUpdater", _direction_spec, _direction, modifies=_time_step_index, numeric=True)
ADAM_VAR_UPDATE = Primitive(
    "AdamVarUpdate", like_input, _step, widen=True, in_place=True, same_placement=False
)


def _updater(
    m: Tensor,
    v: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Scalar | None,
    betas: tuple[Scalar | None, Scalar | None],
    epsilon: Scalar,
    adamax: bool = False,
) -> Tensor:
    if _decays(weight_decay) and weight is None:
        raise ValueError("Weight decay requires weight to not be None.")
    if time_step is not None and any(beta is None for beta in betas):
        raise ValueError("Bias correction requires both beta1 and beta2 to not be None.")
    if adamax and time_step is None:
        raise ValueError("AdaMax requires time_step to not be None.")
    return ADAM_UPDATER(
        m,
        v,
        weight=None if weight is None else required_tensor(weight, "weight"),
        time_step=None if time_step is None else required_tensor(time_step, "time_step"),
        weight_decay=parameter(weight_decay, 0),
        beta1=parameter(betas[0], 0),
        beta2=parameter(betas[1], 0),
        epsilon=parameter(epsilon, 0),
        adamax=adamax,
    )


@located
def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Scalar | None = None,
    beta1: Scalar | None = None,
    beta2: Scalar | None = None,
    epsilon: Scalar = 1e-07,
) -> Tensor:
    """Adam's direction `m / (sqrt(v) + epsilon) + weight_decay * weight`, from moments of one shape.

    With a scalar `time_step`, that is first incremented in place, and `m` and `v` are divided by
    `1 - beta ** time_step`. The result is like `weight` if there is decay, and otherwise like `m`.
    """
    betas = (beta1, beta2)
    return _updater(acc_first_order, acc_second_order, weight, time_step, weight_decay, betas, epsilon)


@located
def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Scalar | None = None,
    beta1: Scalar | None = None,
    beta2: Scalar | None = None,
    epsilon: Scalar = 1e-07,
) -> Tensor:
    """Lamb's direction, which is that of `adam_updater`, with its shapes. `adam_var_update` scales it."""
    return adam_updater(
        acc_first_order, acc_second_order, weight, time_step, weight_decay, beta1, beta2, epsilon
    )


@located
def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Scalar | None = None,
    beta1: Scalar = 0.9,
    epsilon: Scalar = 1e-07,
) -> Tensor:
    """AdaMax's direction `m / (1 - beta1 ** time_step) / (v + epsilon) + weight_decay * weight`.

    `time_step` is required, and is first incremented in place. Shapes are as for `adam_updater`.
    """
    betas = (beta1, 0.0)
    return _updater(acc_first_order, acc_second_order, weight, time_step, weight_decay, betas, epsilon, True)


@located
def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Scalar | None = None,
    max_weight_norm: Scalar | None = None,
) -> Tensor:
    """`t -= learning_rate * trust * x` in place, where `x` is shaped like `t`. Returns an alias of `t`.

    The scalars `r1` and `r2` are the squared norms of `t` and `x`. The trust ratio is
    `min(sqrt(r1), max_weight_norm) / sqrt(r2)`, or 1 if any of those three is 0.
    """
    rate, cap = parameter(learning_rate, 1), parameter(max_weight_norm, float("inf"))
    return ADAM_VAR_UPDATE(t, x, r1, r2, learning_rate=rate, max_weight_norm=cap)
