"""The comparisons behind `TestCase`. Each returns a description of the first difference, or None."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMERIC = (Tensor, np.ndarray, np.bool_, Number)


def absolute_difference(x: Any, y: Any, tolerance: float) -> str | None:
    """Compare numbers within `tolerance` and anything else exactly, looking inside containers."""
    if isinstance(x, torch.Size | Enum) or isinstance(y, torch.Size | Enum):
        # Shapes and layout numbers are never merely close.
        tolerance = 0
    if isinstance(x, Mapping) and isinstance(y, Mapping):
        if x.keys() != y.keys():
            return f"keys differ: {list(x)} and {list(y)}"
        return _first((key, absolute_difference(x[key], y[key], tolerance)) for key in x)
    if _is_numeric(x) and _is_numeric(y):
        return _beyond_tolerance(x, y, tolerance)
    if _has_items(x) and _has_items(y):
        pairs = enumerate(zip(x, y, strict=False))
        return _unequal_lengths(x, y) or _first(
            (i, absolute_difference(*pair, tolerance)) for i, pair in pairs
        )
    return None if x == y else f"{x!r} != {y!r}"


def relative_difference(x: Any, y: Any, prec: float, prec16: float, cast: bool) -> str | None:
    """Compare as `TestCase.assertRtolEqual` describes."""
    if _is_sequence(x) and _is_sequence(y):
        pairs = enumerate(zip(x, y, strict=False))
        differences = ((i, relative_difference(*pair, prec, prec16, cast)) for i, pair in pairs)
        return _unequal_lengths(x, y) or _first(differences)
    if cast and isinstance(x, Tensor):
        x = x.to(
            y.dtype if isinstance(y, Tensor) else torch.from_numpy(np.empty(0, np.asarray(y).dtype)).dtype
        )

    left, right = _to_numpy(x), _to_numpy(y)
    dtype = _dtype_name(x)
    if left.shape != right.shape:
        return f"shapes differ: {left.shape} and {right.shape}"
    if dtype != _dtype_name(y):
        return f"dtypes differ: {dtype} and {_dtype_name(y)}"
    if (np.isnan(left) != np.isnan(right)).any():
        return "NaNs are in different places"
    if dtype == "bool":
        return _summary(left != right, left, right)
    if dtype == "bfloat16":
        return _summary(~np.isclose(left, right, rtol=prec16, atol=prec16, equal_nan=True), left, right)

    tolerance, floor = (prec16, 6e-8) if dtype == "float16" else (prec, 1e-9)
    distance = _distance(left, right)
    magnitude = np.maximum(np.abs(_widen(left)), np.abs(_widen(right))) + floor
    far = distance > tolerance
    relatively_far = (distance > tolerance * magnitude) | np.isinf(distance)
    if min(far.sum(), relatively_far.sum()) <= tolerance * left.size:
        return None
    return _summary(far, left, right)


def _beyond_tolerance(x: Any, y: Any, tolerance: float) -> str | None:
    left, right = _to_numpy(x), _to_numpy(y)
    if (isinstance(x, Number) or isinstance(y, Number)) and left.size == right.size == 1:
        left, right = left.reshape(()), right.reshape(())
    if left.shape != right.shape:
        return f"shapes differ: {left.shape} and {right.shape}"
    return _summary(~(_distance(left, right) <= tolerance), left, right)


def _distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`|left - right|` without overflow, and 0 where both hold the same infinity or NaN."""
    same = (left == right) | ((left != left) & (right != right))
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.abs(_widen(left) - _widen(right))
    # Unequal 64-bit integers can be one float64.
    return np.where(same, 0, np.where(distance == 0, 1, distance))


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _summary(wrong: np.ndarray, left: np.ndarray, right: np.ndarray) -> str | None:
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.size} elements differ, first at {first}: {left[first]} and {right[first]}"
    )


def _to_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _dtype_name(value: Any) -> str:
    return str(value.dtype if isinstance(value, Tensor) else np.asarray(value).dtype).removeprefix("torch.")


def _is_numeric(value: Any) -> bool:
    return isinstance(value, _NUMERIC) and not (isinstance(value, np.ndarray) and value.dtype.kind in "OSU")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _has_items(value: Any) -> bool:
    return _is_sequence(value) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _unequal_lengths(x: Any, y: Any) -> str | None:
    return None if len(x) == len(y) else f"lengths differ: {len(x)} and {len(y)}"


def _first(differences: Iterable[tuple[Any, str | None]]) -> str | None:
    return next((f"at [{key!r}], {difference}" for key, difference in differences if difference), None)
