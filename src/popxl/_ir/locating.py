"""Making an error in building a program say which op, which tensors and which line of the user's."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from popxl._ir.context import CONTEXT
from popxl._ir.op import describe
from popxl._ir.source import Source
from popxl._ir.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def locate(error: Exception, name: str, operands: Sequence[Tensor], source: Source) -> None:
    """Add the op to the message of `error`, unless an op further in has been added."""
    if hasattr(error, "_is_located"):
        return
    vars(error)["_is_located"] = True
    where = describe(name, operands, source)
    if error.args == (str(error),):
        error.args = (f"{error}\n{where}",)
    else:
        error.add_note(where)


def located(function: Function) -> Function:
    """Decorate a public op, so that its own checks of its arguments name the op and the line too."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            operands = list(_tensors_in([*args, *kwargs.values()]))
            locate(error, function.__name__, operands, CONTEXT.current_source())
            raise

    return cast(Function, wrapper)


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
