"""`torch.autocast("npu")`: products run in the lower precision, and other ops are left alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from torch_npu._device.memory import NAME

aten = torch.ops.aten

_KEY = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_LOWERED_OPS = (
    aten._convolution.default,
    aten.addbmm.default,
    aten.addmm.default,
    aten.addmv.default,
    aten.baddbmm.default,
    aten.bmm.default,
    aten.conv1d.default,
    aten.conv1d.padding,
    aten.conv2d.default,
    aten.conv2d.padding,
    aten.conv3d.default,
    aten.conv3d.padding,
    aten.conv_tbc.default,
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
    aten.convolution.default,
    aten.einsum.default,
    aten.linalg_multi_dot.default,
    aten.linear.default,
    aten.matmul.default,
    aten.mm.default,
    aten.mv.default,
    aten.scaled_dot_product_attention.default,
    aten.tensordot.default,
)


def register_autocast() -> tuple[torch.library.Library, ...]:
    """Register the casts, which last as long as the returned libraries."""
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    products = torch.library.Library("aten", "IMPL")
    for op in _LOWERED_OPS:
        products.impl(op, partial(_run_lowered, op), _KEY.name)
    return others, products


def _run_lowered(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        args, kwargs = tree_map_only(Tensor, _lowered, (args, kwargs))
        return op(*args, **kwargs)


def _lowered(tensor: Tensor) -> Tensor:
    eligible = tensor.device.type == NAME and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(NAME)) if eligible else tensor
