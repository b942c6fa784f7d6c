"""The fully connected layer."""

from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl_addons.layers._weights import truncated_normal, weight_and_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Linear"]


class Linear(Module):
    """`x @ weight + bias`, from `(..., in)` to `(..., out)`. `weight` is `(in, out)`, and `bias` `(out,)`."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: popxl.ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        declare = partial(self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping)
        y = x @ declare("weight", partial(truncated_normal, (x.shape[-1], self.out_features)))
        return y + declare("bias", partial(np.zeros, self.out_features)) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The data for `variables` from a `torch.nn.Linear`, converted to `dtype`."""
        return weight_and_bias(variables, nn_layer.weight.T, nn_layer.bias, dtype)
