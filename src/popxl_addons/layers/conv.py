"""The two-dimensional convolution layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl import ops
from popxl_addons.layers._weights import truncated_normal, weight_and_bias
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Conv2D"]


class Conv2D(Module):
    """`ops.conv` plus a bias, from `(batch, in, height, width)` to `(batch, out, height', width')`.

    `weight` is `(out, in / groups, *kernel_size)`, and `bias` is `(1, out, 1, 1)`. `paddings` is
    `(top, left, bottom, right)`, or the name of a pad type such as `"same_upper"`.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: int | Sequence[int],
        strides: Sequence[int] = (1, 1),
        paddings: Sequence[int] | str = (0, 0, 0, 0),
        dilations: Sequence[int] = (1, 1),
        groups: int = 1,
        bias: bool = True,
        available_memory_proportions: Sequence[float] | None = None,
        partials_types: Sequence[str] | None = None,
        enable_conv_dithering: Sequence[int] | None = None,
        replica_grouping: popxl.ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.kernel_size = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
        self.strides = strides
        self.paddings = paddings
        self.dilations = dilations
        self.groups = groups
        self.bias = bias
        self.available_memory_proportions = available_memory_proportions
        self.partials_types = partials_types
        self.enable_conv_dithering = enable_conv_dithering
        self.replica_grouping = replica_grouping

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        """Declare the variables, in the dtype of `x`, and apply them to it."""
        if x.rank != 4:
            raise AssertionError(f"Conv2D takes (batch, channels, height, width), not {x.shape}.")
        declare = partial(self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping)
        shape = (self.out_channels, x.shape[1] // self.groups, *self.kernel_size)
        padding: dict[str, Any] = {"pad_type" if isinstance(self.paddings, str) else "padding": self.paddings}
        y = ops.conv(
            x,
            declare("weight", partial(truncated_normal, shape)),
            stride=self.strides,
            dilation=self.dilations,
            groups=self.groups,
            available_memory_proportions=self.available_memory_proportions,
            partials_types=self.partials_types,
            enable_conv_dithering=self.enable_conv_dithering,
            **padding,
        )
        return y + declare("bias", partial(np.zeros, (1, self.out_channels, 1, 1))) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The data for `variables` from a `torch.nn.Conv2d`, converted to `dtype`."""
        return weight_and_bias(variables, nn_layer.weight, nn_layer.bias, dtype)
