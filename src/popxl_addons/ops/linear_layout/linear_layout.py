"""A request to spread a tensor evenly over an IPU's tiles, which elsewhere is a copy."""

from popxl import Tensor
from popxl.extend import Primitive, like_input

__all__ = ["linear_layout"]

_LINEAR_LAYOUT = Primitive("LinearLayout", like_input, lambda x: x)


def linear_layout(t: Tensor, bs: int = 1) -> Tensor:
    """A copy of `t`, with no gradient. The block size `bs` is only recorded."""
    return _LINEAR_LAYOUT(t, hints={"block_size": bs})
