"""Ops that torch builds from others. Where no gradient is wanted, the host runs them whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from torch_npu._device.fallback import host_kernel
from torch_npu._device.memory import DEVICE, as_device, as_host

aten = torch.ops.aten

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_whole_linear = host_kernel(aten.linear.default)


def linear(*operands: Tensor | None) -> Tensor:
    is_whole = _are_plain(operands) and not _are_tracked(operands)
    return (_whole_linear if is_whole else _in_parts(aten.linear.default))(*operands)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """By the kernel that the host would choose, so that both round alike."""
    op, operands = aten.scaled_dot_product_attention.default, (query, key, value, mask)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if dropout_p == 0 and _are_plain(operands):
        twins = [None if operand is None else as_host(operand) for operand in operands]
        if not _are_tracked(operands):
            with torch._C._DisableAutocast():
                return as_device(op._op(*twins, 0.0, is_causal, **options))
        if _suits_flash(query, mask, is_causal) and (
            aten._fused_sdp_choice.default(*twins, 0.0, is_causal, **options)
            == SDPBackend.FLASH_ATTENTION.value
        ):
            if mask is not None and mask.dtype == torch.bool:
                mask = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
            flash = aten._scaled_dot_product_flash_attention_for_cpu.default
            return flash(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    return _in_parts(op)(*operands, dropout_p, is_causal, **options)


def _suits_flash(query: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    return query.numel() > 0 and (mask is None or not (mask.requires_grad or is_causal))


def _in_parts(op: OpOverload) -> Callable[..., Any]:
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def _are_plain(operands: tuple[Tensor | None, ...]) -> bool:
    """Whether they have values on the device, and no tracer or `torch.func` transform is watching."""
    for tensor in operands:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or tensor.device != DEVICE or _is_wrapped(tensor)
        ):
            return False
    return not torch._C._len_torch_dispatch_stack() and forward_ad._current_level < 0


def _are_tracked(operands: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
