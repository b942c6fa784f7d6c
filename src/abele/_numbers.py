"""Numbers that users pass, which may be NumPy's or PyTorch's."""

import operator
from typing import Any

from abele.errors import AbeleError


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        raise AbeleError(f"{name} must be a whole number, not {value!r}.") from error


def real(value: Any, name: str) -> float:
    if not hasattr(value, "__float__") or getattr(value, "shape", ()) != ():
        raise AbeleError(f"{name} must be a number, not {value!r}.")
    return float(value)
