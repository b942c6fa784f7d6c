"""Argument checks. Each names the argument and what was expected; the registry adds the op."""

from collections.abc import Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALF_FLOATS)
INDICES = (torch.int32, torch.int64)


class ConstraintError(Exception):
    """An argument breaks one of the op's constraints."""

    def __init__(self, name: str, expected: str, actual: object) -> None:
        super().__init__(f"`{name}` must {expected}, but got {actual}")


def has_values(tensor: Tensor) -> bool:
    """False while an op is traced for its shapes, when its tensors are not the host's twins."""
    return tensor.is_cpu


def check_choice(name: str, value: object, choices: Collection[object], when: str = "") -> None:
    if value not in choices:
        raise ConstraintError(name, f"be {_any_of(choices, when)}", repr(value))


def check_absent(name: str, value: object, when: str) -> None:
    if value is not None:
        raise ConstraintError(name, f"be None {when}", "a tensor" if isinstance(value, Tensor) else value)


def required(name: str, value: T | None, when: str) -> T:
    if value is None:
        raise ConstraintError(name, f"be given {when}", None)
    return value


def check_dtype(name: str, tensor: Tensor | None, dtypes: Collection[torch.dtype], when: str = "") -> None:
    if tensor is not None and tensor.dtype not in dtypes:
        raise ConstraintError(name, f"have dtype {_any_of(dtypes, when)}", tensor.dtype)


def check_shape(name: str, tensor: Tensor | None, shapes: Sequence[Sequence[int]], when: str = "") -> None:
    allowed = [tuple(shape) for shape in shapes]
    if tensor is not None and tuple(tensor.shape) not in allowed:
        raise ConstraintError(name, f"have shape {_any_of(allowed, when)}", tuple(tensor.shape))


def check_rank(name: str, tensor: Tensor, least: int, most: int | None = None) -> None:
    if tensor.ndim < least or (most is not None and tensor.ndim > most):
        ranks = f"{least} or more" if most is None else least if least == most else f"{least} to {most}"
        raise ConstraintError(name, f"have rank {ranks}", f"shape {tuple(tensor.shape)}")


def check_not_empty(name: str, tensor: Tensor) -> None:
    if tensor.numel() == 0:
        raise ConstraintError(name, "have no empty axis", f"shape {tuple(tensor.shape)}")


def check_matches(name: str, tensor: Tensor | None, other_name: str, other: Tensor) -> None:
    """An optional tensor has the dtype and shape of its companion."""
    check_dtype(name, tensor, [other.dtype], f"like `{other_name}`")
    check_shape(name, tensor, [other.shape], f"like `{other_name}`")


def check_tensor(
    name: str, tensor: Tensor | None, dtypes: Collection[torch.dtype], *shapes: Sequence[int]
) -> None:
    """An optional tensor has one of `dtypes` and one of `shapes`."""
    check_dtype(name, tensor, dtypes)
    check_shape(name, tensor, shapes)


def check_kind(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], least: int, most: int | None
) -> None:
    """A tensor has one of `dtypes`, and a rank from `least` to `most`."""
    check_dtype(name, tensor, dtypes)
    check_rank(name, tensor, least, most)


def check_between(name: str, value: int, least: int, most: int | None = None) -> None:
    if value < least or (most is not None and value > most):
        raise ConstraintError(
            name, f"be {least} or more" if most is None else f"be from {least} to {most}", value
        )


def checked_axis(name: str, axis: int, tensor: Tensor) -> int:
    """The axis, counted from the front."""
    check_between(name, axis, -tensor.ndim, tensor.ndim - 1)
    return axis % tensor.ndim


def check_indices(name: str, indices: Tensor, end: int, least: int = 0) -> None:
    if has_values(indices) and indices.numel():
        low, high = map(int, indices.aminmax())
        if low < least or high >= end:
            expected = f"be in range, at least {least} and below {end}"
            raise ConstraintError(name, expected, low if low < least else high)


def check_distinct(name: str, places: Tensor) -> None:
    if has_values(places) and (repeats := places.numel() - len(set(places.flatten().tolist()))):
        raise ConstraintError(name, "name each place at most once", f"{repeats} repeated")


def _any_of(choices: Collection[object], when: str) -> str:
    return f"{' or '.join(dict.fromkeys(map(repr, choices)))} {when}".rstrip()
