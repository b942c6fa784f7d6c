"""Group normalisation."""

from typing import Any

import popxl
from popxl import ops
from popxl_addons.layers._weights import add_scale_and_shift, weight_and_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["GroupNorm"]


class GroupNorm(Module):
    """Normalises groups of channels of `(batch, channels, ...)`. `weight` and `bias` are `(channels,)`."""

    def __init__(
        self,
        num_groups: int,
        replica_grouping: popxl.ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups = num_groups
        self.replica_grouping = replica_grouping
        self.eps = eps

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        if x.rank < 2:
            raise ValueError(f"GroupNorm takes (batch, channels, ...), not {x.shape}.")
        weight, bias = add_scale_and_shift(self, x.shape[1], x.dtype, self.replica_grouping)
        return ops.group_norm(x, weight, bias, self.num_groups, self.eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The data for `variables` from a `torch.nn.GroupNorm`, converted to `dtype`."""
        return weight_and_bias(variables, nn_layer.weight, nn_layer.bias, dtype)
