"""The device's entries in torch's dispatcher."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_npu._device.composites import linear, scaled_dot_product_attention
from torch_npu._device.fallback import host_kernel, run_on_host
from torch_npu._device.memory import DEVICE, DEVICE_KEY, HOST_KEYS, NAME, as_host
from torch_npu._device.recurrent import gru_cell, lstm_cell

aten = torch.ops.aten

# Their host kernels never touch the data, and must act on the device tensor itself.
_METADATA_OPS = (
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)

# torch's generic versions would ask for a vendor kernel, or round differently from the host.
_WHOLE_OPS = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
)

# Common ops whose generic versions would come back to Python several times.
_SHORTCUT_OPS = (
    aten.add.Scalar,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.clone.default,
    aten.div.Scalar,
    aten.embedding.default,
    aten.full.default,
    aten.mul.Scalar,
    aten.ones.default,
    aten.silu_backward.default,
    aten.slice_backward.default,
    aten.zeros.default,
)

# A tracer runs these for real to make its constants, and torch cannot reach a fallback from there.
_CONSTANT_OPS = (
    aten._local_scalar_dense.default,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.fill_.Scalar,
)


def _structured_ops() -> list[OpOverload]:
    """The ops whose generic version allocates a result and then calls their `out=` form."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = {*registered("CPU")} & {*registered("CompositeExplicitAutogradNonFunctional")}
    parts = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    return [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    host_source, host_target = (as_host(t) if t.device == DEVICE else t for t in (source, target))
    host_target.copy_(host_source)
    return target


def _to_copy(tensor: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    if tensor.device == DEVICE and options.get("device") in (None, DEVICE):
        return host_kernel(aten._to_copy.default)(tensor, **options)
    # Copies are always blocking: a non-blocking one would ask for pinned memory.
    return aten._to_copy.default.redispatch(HOST_KEYS, tensor, **options)


def _histc(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Accelerators count integers too, which the host's kernel does not.
    values = tensor if tensor.is_floating_point() else tensor.double()
    return run_on_host(aten.histc.default, values, *args, **kwargs).to(tensor.dtype)


def _clear(tensor: Tensor) -> Tensor:
    return aten.set_.source_Tensor(tensor, tensor.new_empty(0))


def _can_assign_data(tensor: Tensor, source: Tensor) -> bool:
    # Lets `Module.npu()` move a parameter in place, so that shared ones stay shared.
    return all(
        t.device.type in (NAME, "cpu") and t.layout == torch.strided and not t.is_quantized
        for t in (tensor, source)
    )


def register_kernels() -> tuple[torch.library.Library, ...]:
    """Register the kernels, which last as long as the returned libraries."""
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(run_on_host, DEVICE_KEY)

    kernels = torch.library.Library("aten", "IMPL")
    register = partial(kernels.impl, dispatch_key=DEVICE_KEY)
    for op in _METADATA_OPS:
        register(op, partial(op._handle.redispatch_boxed, HOST_KEYS))
    for op in {*_WHOLE_OPS, *_SHORTCUT_OPS, *_CONSTANT_OPS, *_structured_ops()}:
        register(op, host_kernel(op))
    register("record_stream", lambda tensor, stream: None)
    register("_copy_from", _copy_from)
    register("_to_copy", _to_copy)
    register("_efficientzerotensor", torch.zeros)
    register("histc", _histc)
    register("set_", _clear)
    register("_has_compatible_shallow_copy_type", _can_assign_data)
    # At the autograd key as well, so that their gradients come from the ops that they call.
    for key in (DEVICE_KEY, "AutogradPrivateUse1"):
        kernels.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        kernels.impl("_thnn_fused_gru_cell", gru_cell, key)
        kernels.impl("linear", linear, key)
        kernels.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
    # torch resolves a lazy conjugate or negation by copying, so the copy must not ask for that itself.
    for key in ("Conjugate", "Negative"):
        kernels.impl("_copy_from", torch.library.fallthrough_kernel, key)
    return fallbacks, kernels
