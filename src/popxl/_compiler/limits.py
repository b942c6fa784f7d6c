"""Refusing programs that are past what NumPy, XLA or Python can take, before those fail obscurely."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from popxl._ir.graph import Graph
from popxl._ir.spec import Shape
from popxl.errors import popart_exception

# NumPy has 64, and a stream's array needs one for transfers and one for replicas.
_MOST_AXES = 62
# XLA counts bytes in 64 bits, and aborts the process if a sum of them overflows.
_MOST_ELEMENTS = 2**48
# XLA compiles each call site again, at several kilobytes an op.
_MOST_INLINED_OPS = 10**7


def check(graphs: list[Graph], replicas: int) -> None:
    """Raise if a program, whose graphs each come after those that they call, is past a limit."""
    inlined: dict[Graph, int] = {}
    for graph in graphs:
        shapes = {tensor._shape for tensor in graph.tensors}
        for tensor in graph.tensors if any(_fault(shape, replicas) for shape in shapes) else ():
            # An op that makes a negative length from its inputs says why when it is lowered.
            is_computed = bool(tensor._producer and tensor._producer.inputs)
            if fault := _fault(tensor.shape, replicas, may_be_negative=is_computed):
                origin = f"\n{tensor._producer.describe()}" if tensor._producer else ""
                raise popart_exception(f"{tensor} {fault}.{origin}")
        inlined[graph] = len(graph._ops) + sum(inlined[callee] for op in graph._ops for callee in op.graphs)
        if inlined[graph] > _MOST_INLINED_OPS:
            raise popart_exception(
                f"{graph} has {inlined[graph]:,} ops once its calls are written out, and the limit is "
                f"{_MOST_INLINED_OPS:,}. Use ops.repeat, whose body counts once."
            )


def _fault(shape: Shape, replicas: int, may_be_negative: bool = False) -> str | None:
    if len(shape) > _MOST_AXES:
        return f"has {len(shape)} axes, and the limit is {_MOST_AXES}"
    if min(shape, default=0) < 0 and not may_be_negative:
        return "has an axis of negative length"
    if (elements := math.prod(shape) * replicas) > _MOST_ELEMENTS:
        return f"has {elements:,} elements on all replicas, and the limit is 2**48"
    return None


@contextmanager
def explaining_depth(main: Graph) -> Iterator[None]:
    """Say what to do if graphs are nested too deeply for a walk through them, such as tracing."""
    try:
        yield
    except (RecursionError, popart_exception) as error:
        if not isinstance(error.__cause__ or error, RecursionError):
            raise
        depths: dict[Graph, int] = {}
        for graph in main._reachable():
            below = max((depths[callee] + 1 for callee in graph.called_graphs), default=0)
            depths[graph] = below - graph._is_loop_wrapper
        raise popart_exception(
            f"Compiling passed Python's recursion limit of {sys.getrecursionlimit()}, with calls, loops and "
            f"branches nested {depths[main]} deep. Nest them less, or raise it with sys.setrecursionlimit."
            f"\n{error}"
        ) from None
