"""torch's attention on the device, by the kernel that the host would choose, so that both agree."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_npu._device.memory import DEVICE, as_host

aten = torch.ops.aten


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = (query, key, value, attn_mask)
    if _is_flash_on_host(operands, dropout_p, is_causal, enable_gqa):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        flash = aten._scaled_dot_product_flash_attention_for_cpu.default
        return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
    return aten.scaled_dot_product_attention.default._op_dk(
        torch._C.DispatchKey.CompositeImplicitAutograd,
        *operands,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )


def _is_flash_on_host(
    operands: tuple[Tensor | None, ...], dropout_p: float, is_causal: bool, enable_gqa: bool
) -> bool:
    mask = operands[-1]
    if mask is not None and (mask.requires_grad or is_causal):
        return False
    if not all(t is None or _is_plain(t) for t in operands):
        return False
    twins = [None if t is None else as_host(t) for t in operands]
    choice = aten._fused_sdp_choice.default(*twins, dropout_p, is_causal, enable_gqa=enable_gqa)
    return choice == SDPBackend.FLASH_ATTENTION.value


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has values on the device, unlike those of a tracer or of `torch.func`."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device == DEVICE
        and tensor.numel() > 0
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
