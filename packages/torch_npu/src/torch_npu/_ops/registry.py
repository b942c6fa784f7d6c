"""Turns a function of host tensors into `torch.ops.npu.<name>` and `torch_npu.<name>`.

The function is also the op's fake kernel, so a tracer meets the same refusals. It then gets tensors
without values, and must ask `has_values` before it reads any.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_npu._device.memory import DEVICE_KEY, NAME, as_device, as_host
from torch_npu._ops.checks import ConstraintError
from torch_npu._ops.gradients import Derivative, autograd_kernel
from torch_npu._ops.schema import DTYPES_BY_CODE, HostTensor, parameter_list, result_list, written_type

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library(NAME, "FRAGMENT")
_DTYPE_ANNOTATIONS = (torch.dtype, torch.dtype | None)


def npu_op(
    *,
    left_out: Collection[str] = (),
    writes: Sequence[str] = (),
    derivative: Derivative | None = None,
    keywords: Mapping[str, str] | None = None,
    keeps_strides: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Define an op whose schema is the function's signature.

    Parameters in `left_out` accept only their defaults. Those in `writes` are changed in place, and are
    the result if there is one. `keywords` maps names that `torch_npu.<name>` takes to the schema's.
    """
    renames = keywords or {}

    def define(function: Callable[P, R]) -> Callable[P, R]:
        name, signature = function.__name__, inspect.signature(function)
        kernel = _Kernel(function, signature.parameters, left_out, writes, keeps_strides)
        parameters = parameter_list(signature, renames, writes)
        if writes and signature.return_annotation is not None:
            _define_returning_writes(name, parameters, kernel)
        else:
            _define(name, f"{parameters} -> {result_list(signature)}", kernel, derivative)
        op = getattr(torch.ops.npu, name).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return op(*args, **{renames.get(key, key): value for key, value in kwargs.items()})

        # So that pickles and `help` name the public path.
        call.__module__ = "torch_npu"
        return call

    return define


@dataclass(frozen=True)
class _Kernel:
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    left_out: Collection[str]
    writes: Sequence[str]
    keeps_strides: bool

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        # A caller's autocast block must not lower the precision of our own matrix products.
        with torch._C._DisableAutocast():
            result = self._call(arguments, as_host, as_device)
        if self.writes:
            torch.autograd.graph.increment_version([arguments[name] for name in self.writes])
        return result

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        with torch._C._DisableAutocast():
            return self._call(arguments, lambda tensor: tensor, lambda tensor: tensor)

    def _call(
        self, arguments: dict[str, Any], unwrap: Callable[[Tensor], Tensor], wrap: Callable[[Tensor], Tensor]
    ) -> Any:
        try:
            result = self.function(
                **{name: self._argument(name, value, unwrap) for name, value in arguments.items()}
            )
        except ConstraintError as error:
            raise RuntimeError(f"{self.function.__name__}: {error}") from None
        if self.writes:
            return None
        if isinstance(result, Tensor):
            return wrap(result if self.keeps_strides else result.contiguous())
        return type(result)(wrap(item.contiguous()) if isinstance(item, Tensor) else item for item in result)

    def _argument(self, name: str, value: Any, unwrap: Callable[[Tensor], Tensor]) -> Any:
        parameter = self.parameters[name]
        if parameter.default is None and isinstance(value, list) and not value:
            return None
        if name in self.left_out:
            if isinstance(value, Tensor | list) or value not in (None, parameter.default):
                found = (
                    "a tensor"
                    if isinstance(value, Tensor)
                    else "a list"
                    if isinstance(value, list)
                    else value
                )
                raise ConstraintError(
                    name, f"be {parameter.default!r} (other values are not emulated)", found
                )
            return parameter.default
        if value is None:
            if parameter.annotation is Tensor or parameter.annotation is HostTensor:
                raise ConstraintError(name, "be a tensor", None)
            return None
        if parameter.annotation is HostTensor:
            if value.device.type == NAME:
                raise ConstraintError(name, "be on the host (use `.cpu()`)", f"a {value.device} tensor")
            return value
        if isinstance(value, Tensor):
            return unwrap(_checked_tensor(name, value))
        if isinstance(value, list):
            return [unwrap(_checked_tensor(name, v)) if isinstance(v, Tensor) else v for v in value]
        if parameter.annotation in _DTYPE_ANNOTATIONS:
            if value not in DTYPES_BY_CODE:
                expected = "be a dtype that the op takes (float8 and float4 are not emulated)"
                raise ConstraintError(name, expected, f"the dtype with code {value}")
            return DTYPES_BY_CODE[value]
        return value


def _checked_tensor(name: str, tensor: Tensor) -> Tensor:
    if not (tensor.is_meta or tensor.device.type == NAME):
        raise ConstraintError(name, "be on the npu (use `.npu()`)", f"a {tensor.device} tensor")
    if tensor.is_floating_point() and tensor.itemsize == 1:
        raise ConstraintError(name, "not be float8 or float4, which are not emulated", tensor.dtype)
    return tensor


def _define(name: str, schema: str, kernel: _Kernel, derivative: Derivative | None = None) -> Any:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    op = getattr(torch.ops.npu, name).default
    _LIBRARY.impl(name, kernel.run, DEVICE_KEY)
    # Registered for the host only to refuse its tensors by name.
    _LIBRARY.impl(name, kernel.run, "CPU")
    torch.library.register_fake(op, kernel.trace, lib=_LIBRARY)
    if derivative is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        _LIBRARY.impl(name, autograd_kernel(op, inspect.signature(kernel.function), derivative), "Autograd")
    return op


def _define_returning_writes(name: str, parameters: str, kernel: _Kernel) -> None:
    """torch can compile a write only in an op that returns no argument, so the public op wraps one."""
    write = _define(f"_{name.rstrip('_')}_write", f"{parameters} -> ()", kernel)

    def write_and_return(*args: Any, **kwargs: Any) -> Any:
        write(*args, **kwargs)
        return args[0] if len(kernel.writes) == 1 else args[: len(kernel.writes)]

    results = ", ".join(map(written_type, kernel.writes))
    _LIBRARY.define(f"{name}{parameters} -> ({results})", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, write_and_return, "CompositeImplicitAutograd")
