"""Ascend's `torch_npu` quantisation ops, on an "npu" device that is emulated in host memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from torch_npu import npu
from torch_npu._device.backend import register_backend as _register_backend
from torch_npu._ops.dynamic_quant import npu_dynamic_quant, npu_dynamic_quant_asymmetric
from torch_npu._ops.group_quant import npu_group_quant
from torch_npu._ops.layout import npu_convert_weight_to_int4pack, npu_format_cast
from torch_npu._ops.quant_matmul import npu_quant_matmul
from torch_npu._ops.quant_param import npu_trans_quant_param
from torch_npu._ops.quantize import npu_anti_quant, npu_quantize
from torch_npu._ops.weight_quant_matmul import npu_weight_quant_batchmatmul

__all__ = [
    "npu",
    "npu_anti_quant",
    "npu_convert_weight_to_int4pack",
    "npu_dynamic_quant",
    "npu_dynamic_quant_asymmetric",
    "npu_format_cast",
    "npu_group_quant",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
]

_register_backend(npu)

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            # Loaded on first use, since it alone needs NumPy.
            return _import_module("torch_npu.testing")
        # An AttributeError rather than a stub, so that `hasattr` tells libraries the truth.
        ops = ", ".join(op for op in __all__ if op.startswith("npu_"))
        raise AttributeError(f"torch_npu.{name} is not emulated by abele-npu, whose ops are: {ops}")
