"""Printing tensors as a program runs."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from popxl import dtypes
from popxl._compiler.scope import Scope
from popxl._float8 import decode
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.slots import Counter
from popxl._ir.tensor import Tensor
from popxl.ops._rules import check_choice, like_input, required_tensor

__all__ = ["print_tensor"]

_FLOAT_FORMATS: dict[str, Callable[[Any, int | None], str]] = {
    "auto": lambda x, digits: str(x),
    "fixed": lambda x, digits: np.format_float_positional(x, digits, unique=digits is None),
    "scientific": lambda x, digits: np.format_float_scientific(x, digits, unique=digits is None),
    "none": lambda x, digits: str(x),
}


@dataclass(frozen=True)
class Prints(Counter):
    """How many prints are done. Each takes the count from the last, which orders them and is waited for."""


@dataclass(frozen=True)
class _Layout:
    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: str
    # The separator, the opening bracket and the closing one.
    punctuation: str

    def text(self, values: np.ndarray) -> str:
        formatter: Any = {"float_kind": lambda x: _FLOAT_FORMATS[self.float_format](x, self.digits or None)}
        if not self.digits:
            formatter["int_kind"] = str
        is_numpy_style = self.float_format == "auto" and self.digits
        text = np.array2string(
            values,
            max_line_width=self.max_line_width or sys.maxsize,
            precision=self.digits,
            separator="\0",
            formatter={} if is_numpy_style else formatter,
            threshold=self.summarise_threshold or sys.maxsize,
            edgeitems=self.edge_items,
        )
        lines = text.translate(str.maketrans("\0[]", self.punctuation)).split("\n")
        return "\n".join(line.rstrip() for line in lines)


def _write(
    title: str, layout: _Layout, dtype: dtypes.dtype, done: jax.Array, values: jax.Array, active: jax.Array
) -> np.ndarray:
    everyone = decode(np.asarray(values), dtype) if dtype.is_float8 else np.asarray(values)
    sys.stderr.flush()
    with open(2, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as standard_error:
        for replica in np.flatnonzero(np.asarray(active)):
            heading = title if len(everyone) == 1 else f"{title} (replica {replica})"
            text = layout.text(everyone[replica, ...])
            print(f"{heading}:", text, sep="\n" if "\n" in text else " ", file=standard_error)
    return np.asarray(done) + np.int32(1)


def _print(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    if op.attrs["print_self"]:
        active = jnp.asarray(True) if scope.active is None else scope.active
        # One call for all the replicas keeps their lines in order, and the program small. It passes
        # for pure, because JAX refuses `io_callback` in a conditional under `vmap`.
        scope.state[Prints()] = jax.pure_callback(
            functools.partial(_write, op.attrs["title"], op.attrs["layout"], op.output.dtype),
            jax.ShapeDtypeStruct((), np.int32),
            scope.state[Prints()],
            scope.replicas.everyone(x),
            scope.replicas.everyone(active) & scope.replicas.reported(),
        )
    return x


def _print_grad(op: GradOp, dy: Tensor) -> Tensor:
    if not op.attrs["print_gradient"]:
        return dy
    title = f"{op.attrs['title']}_gradient"
    return PRINT(dy, title=title, print_self=True, print_gradient=False, layout=op.attrs["layout"])


PRINT = Primitive(
    "PrintTensor",
    like_input,
    _print,
    grad=_print_grad,
    named_after_input=True,
    contextual=True,
    slots=lambda op: [Prints()] if op.attrs["print_self"] else [],
)


@located
def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: Literal["auto", "fixed", "scientific", "none"] = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """A copy of `t`, of any shape. Each execution on each replica writes it to standard error.

    Args:
        title: By default `print_<t.name>`.
        print_self, print_gradient: Whether to print `t`, and its gradient as `<title>_gradient`.
        summarise_threshold: Above this many elements, show only `edge_items` at each end; 0 shows all.
        max_line_width: Where lines are wrapped; 0 for nowhere.
        digits: The digits after the point; 0 for as many as each value needs, unaligned.
        separator, open_bracket, close_bracket: One character each.
    """
    marks = {"separator": separator, "open_bracket": open_bracket, "close_bracket": close_bracket}
    for name, mark in marks.items():
        if len(mark) != 1:
            raise ValueError(f"`{name}` must be a single character, not {mark!r}.")
    check_choice("float_format", float_format, _FLOAT_FORMATS, KeyError)
    punctuation = "".join(marks.values())
    return PRINT(
        t,
        title=f"print_{required_tensor(t).name}" if title is None else title,
        print_self=print_self,
        print_gradient=print_gradient,
        layout=_Layout(summarise_threshold, edge_items, max_line_width, digits, float_format, punctuation),
    )
