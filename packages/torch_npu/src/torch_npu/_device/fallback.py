"""Runs any torch op on device tensors with the host's kernel."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._device.generator import device_stream
from torch_npu._device.memory import DEVICE, HOST, NAME, as_device, as_host, check_device, follow_resize


def run_on_host(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Call `op` on the host twins of its arguments, and return its results as device tensors."""
    return host_kernel(op)(*args, **kwargs)


@functools.cache
def host_kernel(op: OpOverload) -> Callable[..., Any]:
    """`run_on_host` for one op, with a short path for the plain calls that make up a model."""
    general = functools.partial(_run_any_call, op)
    written = [parameter.is_write for parameter in op._schema.arguments]
    results = [str(result.type) for result in op._schema.returns]
    in_place = any(written)
    if (
        any(written[1:])
        or (in_place and results != ["Tensor"])
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return general
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op._opname)
    tensor_positions = [
        position
        for position, parameter in enumerate(op._schema.arguments)
        if "Tensor" in str(parameter.type) and not parameter.kwarg_only
    ]
    if any("Tensor" in str(p.type) and p.kwarg_only for p in op._schema.arguments):
        return general
    call, in_autocast = op._op, torch._C._is_any_autocast_enabled

    def kernel(*args: Any, **kwargs: Any) -> Any:
        twins = list(args)
        for position in tensor_positions:
            if position >= len(args):
                break
            value = args[position]
            if isinstance(value, Tensor):
                if value.device != DEVICE or (in_place and position and value is args[0]):
                    return general(*args, **kwargs)
                twins[position] = as_host(value)
            elif isinstance(value, list):
                if not all(item is None or item.device == DEVICE for item in value):
                    return general(*args, **kwargs)
                twins[position] = [None if item is None else as_host(item) for item in value]
            elif value is not None and not takes_numbers:
                return general(*args, **kwargs)
        if in_autocast():
            return general(*args, **kwargs)
        if "device" in kwargs:
            check_device(kwargs["device"])
            kwargs["device"] = HOST
        result = call(*twins, **kwargs)
        if in_place:
            follow_resize(args[0], twins[0])
            return args[0]
        return as_device(result) if isinstance(result, Tensor) else tree_map_only(Tensor, as_device, result)

    return kernel


def _run_any_call(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    args = _numbers_as_tensors(op, args)
    written = list(_checked_outputs(op, args, kwargs))
    twins: dict[int, Tensor] = {}

    def to_host(value: Tensor | torch.device) -> Tensor | torch.device:
        if isinstance(value, torch.device):
            check_device(value)
            return HOST
        if value.device.type != NAME:
            return value
        # Kernels recognise `out=x` by identity, so a tensor has one twin however often it is passed.
        if id(value) not in twins:
            twins[id(value)] = as_host(value)
        return twins[id(value)]

    host_args, host_kwargs = tree_map_only((Tensor, torch.device), to_host, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    # The twins must not fall under an autocast block that was meant for the host.
    with device_stream() if is_random else nullcontext(), torch._C._DisableAutocast():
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
