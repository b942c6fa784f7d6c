"""An op's schema, read from the signature of its function."""

import inspect
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import torch
from torch import Tensor

# Counts and lengths that change from call to call, on which `torch.compile` should not specialise.
Count = Annotated[int, "count"]
Lengths = Annotated[list[int] | None, "lengths"]
HostTensor = Annotated[Tensor, "host"]

# A dtype travels as torch's integer code for it. As a `ScalarType`, an unknown code would crash torch.
_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    HostTensor: "Tensor",
    list[Tensor]: "Tensor[]",
    list[Tensor] | None: "Tensor[]?",
    torch.dtype: "int",
    torch.dtype | None: "int?",
    int: "int",
    int | None: "int?",
    Count: "SymInt",
    Count | None: "SymInt?",
    Lengths: "SymInt[]?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
    list[int]: "int[]",
    list[int] | None: "int[]?",
    list[bool] | None: "bool[]?",
    None: "()",
}
DTYPES_BY_CODE = {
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


def parameter_list(signature: inspect.Signature, renames: Mapping[str, str], written: Collection[str]) -> str:
    entries: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in entries:
            entries.append("*")
        kind = written_type(name) if name in written else _TYPES[parameter.annotation]
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        entries.append(f"{kind} {renames.get(name, name)}{default}")
    return f"({', '.join(entries)})"


def result_list(signature: inspect.Signature) -> str:
    annotation = signature.return_annotation
    if typing.get_origin(annotation) is tuple:
        return f"({', '.join(_TYPES[item] for item in typing.get_args(annotation))})"
    return _TYPES[annotation]


def written_type(name: str) -> str:
    return f"Tensor({name}_memory!)"
