"""Argument checks. Each names the argument and what was expected; the registry adds the op."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALF_FLOATS)


class ConstraintError(Exception):
    """An argument breaks one of the op's constraints."""

    def __init__(self, name: str, expected: str, actual: object) -> None:
        super().__init__(f"`{name}` must {expected}, but got {actual}")


def check_choice(name: str, value: object, choices: Collection[object], when: str = "") -> None:
    if value not in choices:
        raise ConstraintError(name, f"be {_any_of(choices, when)}", repr(value))


def check_absent(name: str, value: object, when: str) -> None:
    if value is not None:
        raise ConstraintError(name, f"be None {when}", "a tensor" if isinstance(value, Tensor) else value)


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


def _any_of(choices: Collection[object], when: str) -> str:
    return f"{' or '.join(dict.fromkeys(map(repr, choices)))} {when}".rstrip()
