"""A linear layer whose products, forward and backward, take float8 operands."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input
from popxl.ops.utils import cast_if_needed
from popxl_addons.layers._weights import truncated_normal
from popxl_addons.layers.linear import Linear
from popxl_addons.ops.fp8_amax_scale import fp8_amax_scale
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale

__all__ = ["LinearFP8"]

_MEASURES = {"amax": fp8_amax_scale, "mse": fp8_mse_scale}
_MANUAL = "manual_scale"
# The gradient is scaled to leave this many binary orders of magnitude spare.
_GRADIENT_HEADROOM = 3

_POW2_SCALE = Primitive("Pow2Scale", like_input, jnp.ldexp, widen=True)


def _unscaled_product(lhs: Tensor, rhs: Tensor, lhs_scale: Tensor, rhs_scale: Tensor) -> Tensor:
    """The float16 product of two float8 tensors, without the scales that they were cast with."""
    total = -lhs_scale - rhs_scale
    # Small or zero operands have scales whose sum is more than matmul_pow2scaled accepts.
    accepted = ops.clip(total, -32, 31)
    return _POW2_SCALE(ops.matmul_pow2scaled(lhs, rhs, accepted), total - accepted)


def _as_rows(t: Tensor) -> Tensor:
    return t if t.rank == 2 else t.reshape((-1, t.shape[-1]))


class LinearFP8(Linear):
    """`Linear`, with the input and weight cast to float8 1-4-3, and the incoming gradient to 1-5-2.

    Each is first multiplied by a power of two that `scale_metric` chooses: `"amax"` for
    `fp8_amax_scale`, `"mse"` for `fp8_mse_scale`, or `"manual_scale"` for `2 ** scale`. The products
    are float16, and so are the gradients of the input and weight, even in a float32 layer.

    Its gradient is hand-written, so use it through `create_graph` or `call_module`.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        scale_metric: str = "amax",
        scale: int = 0,
        replica_grouping: popxl.ReplicaGrouping | None = None,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        if scale_metric not in (*_MEASURES, _MANUAL):
            raise ValueError(f"scale_metric must be 'amax', 'mse' or 'manual_scale', not {scale_metric!r}.")
        self.scale_metric = scale_metric
        self.scale = scale

    def build(self, x: Tensor) -> Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        declare = partial(self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping)
        weight = declare("weight", partial(truncated_normal, (x.shape[-1], self.out_features)))
        weight_scale, weight8 = self._cast_and_save(weight, "weight")
        x_scale, x8 = self._cast_and_save(x, "x")
        y = cast_if_needed(_unscaled_product(x8, weight8, x_scale, weight_scale), x.dtype)
        return y + declare("bias", partial(np.zeros, self.out_features)) if self.bias else y

    def build_grad(self, dLdy: Tensor) -> Tensor:
        """The gradient of the input, `(..., in)`, from that of the output, `(..., out)`."""
        weight_scale, weight8 = self.aux["weight_scale"], self.aux["weight_fp8"]
        x_scale, x8 = self.aux["x_scale"], self.aux["x_fp8"]
        scale = ops.clip(self._log2_scale(dLdy, popxl.float8_152) - _GRADIENT_HEADROOM, -31, 31)
        dy8 = ops.pow2scale_cast_to_fp8(dLdy, scale, popxl.float8_152)
        self.var_grad["weight"] = _unscaled_product(_as_rows(dy8).T, _as_rows(x8), scale, x_scale).T
        if self.bias:
            self.var_grad["bias"] = ops.sum(_as_rows(dLdy), 0)
        return _unscaled_product(dy8, weight8.T, scale, weight_scale)

    def _log2_scale(self, t: Tensor, dtype: popxl.dtype) -> Tensor:
        if self.scale_metric == _MANUAL:
            return popxl.constant(self.scale, popxl.int32, name="log2_scale")
        return _MEASURES[self.scale_metric](t, dtype)

    def _cast_and_save(self, t: Tensor, name: str) -> tuple[Tensor, Tensor]:
        scale = self.aux[f"{name}_scale"] = self._log2_scale(t, popxl.float8_143)
        cast = self.aux[f"{name}_fp8"] = ops.pow2scale_cast_to_fp8(t, scale, popxl.float8_143)
        return scale, cast
