"""Runs any torch op on device tensors with the host's kernel."""

from collections.abc import Iterator
from contextlib import nullcontext
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._device.generator import device_stream
from torch_npu._device.memory import NAME, as_device, as_host, check_device, follow_resize


def run_on_host(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Call `op` on the host twins of its arguments, and return its results as device tensors."""
    args = _numbers_as_tensors(op, args)
    written = list(_checked_outputs(op, args, kwargs))
    twins: dict[int, Tensor] = {}

    def to_host(value: Tensor | torch.device) -> Tensor | torch.device:
        if isinstance(value, torch.device):
            check_device(value)
            return torch.device("cpu")
        if value.device.type != NAME:
            return value
        # Kernels recognise `out=x` by identity, so a tensor has one twin however often it is passed.
        if id(value) not in twins:
            twins[id(value)] = as_host(value)
        return twins[id(value)]

    host_args, host_kwargs = tree_map_only((Tensor, torch.device), to_host, (args, kwargs))
    with device_stream() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*host_args, **host_kwargs)

    originals = {}
    for tensor in written:
        follow_resize(tensor, twins[id(tensor)])
        originals[id(twins[id(tensor)])] = tensor
    return tree_map_only(
        Tensor, lambda host: originals[id(host)] if id(host) in originals else as_device(host), result
    )


def _numbers_as_tensors(op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Undo torch's unwrapping of the 2 in `x % 2`, which only a few ops would take back as a number."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return args
    return tuple(
        _promoted(value, args) if isinstance(value, Number) and str(parameter.type) == "Tensor" else value
        for parameter, value in zip(op._schema.arguments, args, strict=False)
    )


def _promoted(number: Any, args: tuple[Any, ...]) -> Tensor:
    """A host scalar that gives the same result type as `number` would."""
    operand = next((value for value in args if isinstance(value, Tensor)), number)
    # Beside a tensor with axes an int64 scalar widens nothing, and it keeps values that int8 cannot.
    keep_wide = isinstance(number, int) and getattr(operand, "ndim", 0) > 0
    return torch.tensor(number, dtype=None if keep_wide else torch.result_type(operand, number), device="cpu")


def _checked_outputs(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the tensors that `op` writes to, refusing host tensors wherever hardware would."""
    for position, parameter in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        for tensor in tree_leaves(value):
            if not isinstance(tensor, Tensor):
                continue
            if tensor.device.type == NAME:
                if parameter.is_write:
                    yield tensor
            elif parameter.is_write or not _may_stay_on_host(parameter, tensor):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op.name()} got `{parameter.name}` "
                    f"on {tensor.device} and others on npu:0. Move it with `.npu()`."
                )


def _may_stay_on_host(parameter: torch.Argument, tensor: Tensor) -> bool:
    is_index_list = str(parameter.type) == "List[Optional[Tensor]]"
    return tensor.is_cpu and (tensor.ndim == 0 or is_index_list)
