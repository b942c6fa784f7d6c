"""Making an error in building a program say which op, which tensors and which line of the user's."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from popxl._ir.context import CONTEXT
from popxl._ir.op import describe
from popxl._ir.source import Source
from popxl._ir.tensor import Tensor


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


def locate_errors_of(*modules: ModuleType) -> None:
    """Wrap the functions that `modules` export, so that their own checks of arguments are located too."""
    wrap = functools.cache(_locating)
    for module in modules:
        for name in module.__all__:
            function = getattr(module, name)
            if inspect.isfunction(function):
                # Its own module as well, so that it is one object by whichever path it is imported.
                for holder in (module, sys.modules[function.__module__]):
                    if getattr(holder, name, None) is function:
                        setattr(holder, name, wrap(function))


def _locating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            operands = list(_tensors_in([*args, *kwargs.values()]))
            locate(error, function.__name__, operands, CONTEXT.current_source())
            raise

    return wrapper


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
