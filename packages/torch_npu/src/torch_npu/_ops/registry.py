"""Turns a function of host tensors into `torch.ops.npu.<name>` and `torch_npu.<name>`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_npu._device.memory import NAME, as_device, as_host
from torch_npu._ops.checks import ConstraintError

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library(NAME, "FRAGMENT")

# A dtype travels as torch's integer code for it. As a `ScalarType`, an unknown code would crash torch.
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "int",
    torch.dtype | None: "int?",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    list[int] | None: "int[]?",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    tuple[Tensor, Tensor, Tensor]: "(Tensor, Tensor, Tensor)",
}
_DTYPES_BY_CODE = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    12: torch.qint8,
    13: torch.quint8,
    14: torch.qint32,
    15: torch.bfloat16,
    16: torch.quint4x2,
}


def npu_op(**schema_names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Define an op whose schema is the function's signature, with `schema_names` as renames."""

    def define(function: Callable[P, R]) -> Callable[P, R]:
        name, signature = function.__name__, inspect.signature(function)
        _LIBRARY.define(name + _schema(signature, schema_names))
        kernel = functools.partial(_run, function, signature)
        _LIBRARY.impl(name, kernel, "PrivateUse1")
        # Registered for the host only to refuse its tensors by name.
        _LIBRARY.impl(name, kernel, "CPU")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        op = getattr(torch.ops.npu, name).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return op(*args, **{schema_names.get(key, key): value for key, value in kwargs.items()})

        # So that pickles and `help` name the public path.
        call.__module__ = "torch_npu"
        return call

    return define


def _schema(signature: inspect.Signature, schema_names: dict[str, str]) -> str:
    entries: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in entries:
            entries.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        entries.append(f"{_SCHEMA_TYPES[parameter.annotation]} {schema_names.get(name, name)}{default}")
    return f"({', '.join(entries)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def _run(function: Callable[..., Any], signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
    arguments = signature.bind(*args, **kwargs).arguments
    try:
        on_host = {name: _host_value(signature.parameters[name], value) for name, value in arguments.items()}
        # A caller's autocast block must not lower the precision of our own matrix products.
        with torch._C._DisableAutocast():
            return tree_map_only(Tensor, as_device, function(**on_host))
    except ConstraintError as error:
        raise RuntimeError(f"{function.__name__}: {error}") from None


def _host_value(parameter: inspect.Parameter, value: Any) -> Any:
    if value is None and parameter.annotation is Tensor:
        raise ConstraintError(parameter.name, "be a tensor", None)
    if isinstance(value, Tensor):
        if value.device.type != NAME:
            raise ConstraintError(parameter.name, "be on the npu (use `.npu()`)", f"a {value.device} tensor")
        if value.is_floating_point() and value.itemsize == 1:
            raise ConstraintError(
                parameter.name, "not be float8 or float4, which are not emulated", value.dtype
            )
        return as_host(value)
    if value is not None and parameter.annotation in (torch.dtype, torch.dtype | None):
        if value not in _DTYPES_BY_CODE:
            expected = "be a dtype that the op takes (float8 and float4 are not emulated)"
            raise ConstraintError(parameter.name, expected, f"the dtype with code {value}")
        return _DTYPES_BY_CODE[value]
    return value
