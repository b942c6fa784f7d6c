"""A linear layer with 4-bit weights."""

from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl.utils import to_numpy
from popxl_addons.layers._weights import bias_data
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from popxl_addons.ops.group_quantize_decompress._host import CODES_PER_WORD, check_group_size
from popxl_addons.utils import WeightsDict

__all__ = ["LinearGQ", "group_quantize_compress_numpy", "group_quantize_decompress"]


class LinearGQ(Module):
    """`x @ weight + bias`, from `(..., in)` to `(..., out)`, without ever decompressing the whole weight.

    Groups of `group_size` weights run along axis `dim` of the `(in, out)` weight. With (R, Q) for
    (in, out), or for (out, in) if `dim` is 0, the variables, which all start at zero, are:

    - `weight_compressed`, uint16 `(R, Q / group_size, group_size / 4)`;
    - `weight_decompression_scale` and `weight_decompression_bias`, `(R, Q / group_size, 1)`;
    - `bias`, `(out,)`.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: popxl.ReplicaGrouping | None = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__()
        if dim not in (-1, 0, 1):
            raise ValueError(f"dim must be 0, for groups along the inputs, or else 1 or -1, not {dim}.")
        check_group_size(0 if dim == 0 else out_features, group_size)
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping
        self.group_size = group_size
        self.dim = dim

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        """Declare the variables and apply them to `x`."""

        def zeros(name: str, dtype: popxl.dtype, *shape: int) -> popxl.Tensor:
            data = partial(np.zeros, shape, dtype.as_numpy())
            return self.add_variable_input(name, data, dtype, replica_grouping=self.replica_grouping)

        rows, length = (self.out_features, x.shape[-1]) if self.dim == 0 else (x.shape[-1], self.out_features)
        check_group_size(length, self.group_size)
        groups = length // self.group_size
        y = x @ group_quantize_decompress(
            zeros("weight_compressed", popxl.uint16, rows, groups, self.group_size // CODES_PER_WORD),
            zeros("weight_decompression_scale", x.dtype, rows, groups, 1),
            zeros("weight_decompression_bias", x.dtype, rows, groups, 1),
            self.dim,
        )
        return y + zeros("bias", x.dtype, self.out_features) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: popxl.dtype = popxl.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        """The data for `variables` that compresses a `torch.nn.Linear`. Its bias is converted to `dtype`."""
        weight = to_numpy(nn_layer.weight, downcast=False, copy=False)
        parts = group_quantize_compress_numpy(weight.T, group_size, dim)
        targets = (
            variables.weight_compressed,
            variables.weight_decompression_scale,
            variables.weight_decompression_bias,
        )
        compressed = {v: to_numpy(part, v.dtype) for v, part in zip(targets, parts, strict=True)}
        return WeightsDict(compressed | bias_data(variables, getattr(nn_layer, "bias", None), dtype))
