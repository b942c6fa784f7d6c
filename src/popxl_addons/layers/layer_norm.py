"""Layer normalisation."""

from typing import Any

import popxl
from popxl import ops
from popxl_addons.layers._weights import add_scale_and_shift, weight_and_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["LayerNorm"]


class LayerNorm(Module):
    """Normalises each row of `(rows, features)`, then applies `weight` and `bias`, both `(features,)`."""

    def build(self, x: popxl.Tensor, eps: float = 1e-5) -> popxl.Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        if x.rank != 2:
            raise ValueError(f"LayerNorm takes (rows, features), not {x.shape}. Reshape the input first.")
        weight, bias = add_scale_and_shift(self, x.shape[-1], x.dtype, None)
        return ops.layer_norm(x, weight, bias, eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The data for `variables` from a `torch.nn.LayerNorm`, flattened and converted to `dtype`."""
        return weight_and_bias(variables, nn_layer.weight.flatten(), nn_layer.bias, dtype)
