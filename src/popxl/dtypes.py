"""The element types of tensors."""

import builtins
import sys
from typing import Any

import ml_dtypes
import numpy as np

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])


class dtype:
    """An element type. Each is a singleton, such as `popxl.float32`."""

    _name: str
    _numpy: np.dtype

    def __init__(self) -> None:
        raise TypeError("dtypes cannot be constructed; use one such as popxl.float32, or dtype.as_dtype.")

    @property
    def name(self) -> str:
        """The canonical name, such as `"float32"`."""
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        """Whether this is a complex type."""
        return self._numpy.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        """Whether this is an integer type; `bool` is not."""
        return self._numpy.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether this is a real floating-point type, float8 included."""
        return self._numpy.kind in "fV"

    @property
    def is_float8(self) -> builtins.bool:
        """Whether this is one of the two 8-bit floating-point formats."""
        return self._numpy.names is not None

    @property
    def is_half_precision(self) -> builtins.bool:
        """Whether this is float16 or bfloat16, with which ops compute in float32."""
        return self._name in ("float16", "bfloat16")

    @property
    def is_signed(self) -> builtins.bool:
        """Whether values can be negative."""
        return self._numpy.kind not in "bu"

    @property
    def on_device(self) -> np.dtype:
        """The type of the arrays that hold it in a compiled program: raw bytes for float8."""
        return np.dtype(np.uint8) if self.is_float8 else self._numpy

    @classmethod
    def from_name(cls, name: str) -> "dtype":
        """The type with this canonical name."""
        if name not in _BY_NAME:
            raise ValueError(f"There is no dtype named {name!r}. The names are: {', '.join(_BY_NAME)}.")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> "dtype":
        """The type that matches a name, a Python, NumPy or torch type, or an array. Never downcasts."""
        if isinstance(type_value, dtype):
            return type_value
        if isinstance(type_value, str) and type_value in _BY_NAME:
            return _BY_NAME[type_value]
        if type_value is builtins.float:
            return float32
        torch = sys.modules.get("torch")
        if isinstance(type_value, np.ndarray | np.generic) or (torch and torch.is_tensor(type_value)):
            type_value = type_value.dtype
        try:
            if torch and isinstance(type_value, torch.dtype):
                return _BY_NAME[str(type_value).removeprefix("torch.")]
            return _NP_TO_POPXL[np.dtype(type_value)]
        except (KeyError, TypeError):
            raise ValueError(f"No popxl dtype matches {type_value!r}.") from None

    def as_numpy(self) -> np.dtype:
        """The type of host arrays; for float8, a structured type that holds the raw byte."""
        return self._numpy

    def as_torch(self) -> Any:
        """The matching `torch.dtype`."""
        import torch

        if self in _NOT_IN_TORCH:
            raise TypeError(f"{self} has no torch equivalent.")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        # A bare name makes copies and pickles resolve to the singleton.
        return self._name


_BY_NAME: dict[str, dtype] = {}
_NP_TO_POPXL: dict[np.dtype, dtype] = {}


def _define(name: str, numpy: np.dtype | None = None) -> dtype:
    defined = object.__new__(dtype)
    defined._name, defined._numpy = name, np.dtype(name) if numpy is None else numpy
    _BY_NAME[name] = _NP_TO_POPXL[defined._numpy] = defined
    return defined


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float8_143 = _define("float8_143", np_dtype_float8_143)
float8_152 = _define("float8_152", np_dtype_float8_152)
bfloat16 = _define("bfloat16", np.dtype(ml_dtypes.bfloat16))
half = float16 = _define("float16")
float = float32 = _define("float32")
double = float64 = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")

_NOT_IN_TORCH = (uint16, uint32, uint64, float8_143, float8_152)


def __getattr__(name: str) -> Any:
    # Built on demand, so that importing popxl never imports torch.
    if name == "_PT_TO_POPXL":
        return {d.as_torch(): d for d in _BY_NAME.values() if d not in _NOT_IN_TORCH}
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
