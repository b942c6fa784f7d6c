"""Running a graph a fixed number of times."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from popxl import dtypes
from popxl._compiler.scope import Scope
from popxl._ir.aliasing import before_modifiers
from popxl._ir.context import CONTEXT
from popxl._ir.deferred import Value, dense
from popxl._ir.effects import Effects
from popxl._ir.graph import Graph
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._call_arguments import check_like_inputs, match_arguments
from popxl.ops.calls import CallSiteInfo, call
from popxl.tensor import graph_input, graph_output

__all__ = ["repeat", "repeat_with_info"]

# The wrapper graph takes a counter and a flag before the user's inputs, and returns the flag first.
EXTRA_INPUTS = 2
EXTRA_OUTPUTS = 1


class LoopSiteInfo(CallSiteInfo):
    """The site of a `repeat`. Its called graph and its indices are those of a wrapper around the body."""

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - EXTRA_OUTPUTS

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + EXTRA_OUTPUTS

    def parent_input(self, idx: int) -> Tensor:
        return super().parent_input(idx - EXTRA_INPUTS)

    def _input_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.called_graph._inputs[EXTRA_INPUTS:], self._site.inputs, strict=False))

    def _output_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.called_graph._outputs[EXTRA_OUTPUTS:], self._site.outputs, strict=False))


def body_call(loop: Op) -> Op:
    """The one op of a loop's wrapper graph, which calls the body."""
    return loop.graphs[0]._ops[0]


def _modifies(op: Op, effects: Effects) -> list[int]:
    carried = range(len(op.outputs))
    written = {index - EXTRA_INPUTS for index in effects.written_inputs(op.graphs[0])}
    return sorted(written | {index for index in op.marked | body_call(op).marked if index in carried})


def _is_updated_and_returned(op: Op, index: int) -> bool:
    inner = body_call(op)
    body = inner.graphs[0]
    return (
        index < len(op.outputs)
        and index in inner.marked
        and before_modifiers(body._outputs[index]) is body._inputs[index]
    )


def _lower(scope: Scope, op: Op, *inputs: Value) -> list[Value]:
    wrapper = op.graphs[0]
    for result, first in zip(op.outputs, op.inputs, strict=False):
        if (result.shape, result.dtype) != (first.shape, first.dtype):
            raise popart_exception(f"The loop's result {result} cannot be carried into its input {first}.")
    modified = _modifies(op, scope.effects)
    # Carrying one array twice would make XLA copy it on every iteration.
    tracked = [index for index in modified if not _is_updated_and_returned(op, index)]

    def iterate(counter: jax.Array, carry: Any) -> Any:
        carried, latest, state = carry
        inner = scope.nested(dict(zip(slots, state, strict=True)), scope.active)
        arguments = [*carried, *(latest.get(i, inputs[i]) for i in range(len(carried), len(inputs)))]
        outputs, written = inner.call(wrapper, [counter, jnp.bool_(True), *arguments])
        return (
            [dense(value) for value in outputs[EXTRA_OUTPUTS:]],
            {index: dense(written.get(index + EXTRA_INPUTS, arguments[index])) for index in tracked},
            [inner.state[slot] for slot in slots],
        )

    slots = scope.writable_state(wrapper)
    start = (
        [dense(x) for x in inputs[: len(op.outputs)]],
        {i: dense(inputs[i]) for i in tracked},
        list(slots.values()),
    )
    # Bounds that JAX can read make a scan, which it can differentiate, but which carries a second counter.
    bound = np.int32 if scope.differentiable else jnp.int32
    carried, latest, state = lax.fori_loop(bound(0), bound(op.attrs["count"]), iterate, start)
    scope.state.update(zip(slots, state, strict=True))
    return carried + [latest[index] if index in latest else carried[index] for index in modified]


LOOP = Primitive(
    "Loop",
    lambda *inputs, wrapper, count: [t.spec for t in wrapper._outputs[EXTRA_OUTPUTS:]],
    _lower,
    contextual=True,
    accepts_deferred=True,
    modifies=_modifies,
    same_placement=False,
)


def _wrap(body: Graph, arguments: Sequence[Tensor]) -> Graph:
    wrapper = body.ir.create_empty_graph(f"{body.name}__loop_wrapper")
    wrapper._is_loop_wrapper = True
    with wrapper, CONTEXT.using(name_scopes=()):
        graph_input((), dtypes.int32, "Iterator___")
        graph_output(graph_input((), dtypes.bool, "LoopCond___"))
        outputs = call(body, [graph_input(name=t.name, **t.spec) for t in arguments])
        for index in body._result_indices():
            graph_output(outputs[index])
    return wrapper


@located
def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """As `repeat`, but return the call site, whose called graph is a wrapper around `graph`."""
    if not 0 <= repeat_count < 2**31:
        raise ValueError(f"Repeat count must be >= 0 and below 2**31, not {repeat_count}.")
    names = [graph._outputs[index].name for index in graph._result_indices()]
    if len(graph.inputs) < len(names):
        raise ValueError(
            f"To repeat the subgraph {graph}, each of its {len(names)} outputs needs an input to be "
            f"carried into, but it has {len(graph.inputs)} inputs."
        )
    arguments = match_arguments(graph, inputs, inputs_dict, check_inputs)
    check_like_inputs(graph, arguments)
    return LoopSiteInfo(
        LOOP.apply(*arguments, wrapper=_wrap(graph, arguments), count=int(repeat_count), name=names)
    )


@located
def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Run `graph` `repeat_count` times, and return a tuple of its last outputs.

    Arguments are as for `call`. Output `k` becomes input `k` of the next iteration, so the two have
    one shape and dtype. The other inputs stay as passed, unless they are by reference and changed.
    No gradient flows through a loop.
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs
