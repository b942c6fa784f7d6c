"""Loops over named tensors."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import popxl
from popxl import Tensor, ops

Tensors: TypeAlias = Mapping[str, Tensor]


def fold(
    count: int, body: Callable[[Tensor, Tensors], Tensors], carried: Tensors, shared: Tensors
) -> Tensors:
    """What `carried` is after `count` turns of `body`, which is traced once.

    `body` takes the number of the turn, and all of `shared` and `carried`. It returns the next `carried`.
    """
    inputs = {**carried, **{name: t for name, t in shared.items() if name not in carried}}

    def turn(index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = body(index, dict(zip(inputs, tensors, strict=True)))
        return index + 1, *(results[name] for name in carried)

    arguments = popxl.constant(0, popxl.int32), *inputs.values()
    _, *last = ops.repeat(popxl.gir().create_graph(turn, *arguments), count, *arguments)
    return dict(zip(carried, last, strict=True))


def entry(t: Tensor, index: Tensor) -> Tensor:
    """`t[index]`."""
    return ops.dynamic_slice(t, index, axes=[0], sizes=[1], no_overlap=False).reshape(t.shape[1:])


def added_at(t: Tensor, index: Tensor, term: Tensor) -> Tensor:
    """`t`, with `term` added to `t[index]`."""
    total = (entry(t, index) + term).reshape((1, *term.shape))
    return ops.dynamic_update(t, index, total, axes=[0], sizes=[1], no_overlap=False)
