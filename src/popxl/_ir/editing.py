"""Edits to graphs that exist, for transforms."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from popxl._ir.context import Chain
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor


def rename(tensor: Tensor, name: str) -> None:
    """Give `tensor` another name, with a suffix if that is taken."""
    move_tensor(tensor, tensor._graph, name)


def move_tensor(tensor: Tensor, graph: Graph, name: str | None = None) -> None:
    """Make `tensor` belong to `graph`. The ops that use it are left as they are."""
    del tensor._graph._tensors[tensor.name]
    graph._register(tensor, name or tensor.name)


def substitute(graph: Graph, replacements: Mapping[Tensor, Tensor]) -> None:
    """Make the ops and outputs of `graph` use other tensors."""
    for op in graph._ops:
        op.inputs = [replacements.get(t, t) for t in op.inputs]
    graph._outputs = [replacements.get(t, t) for t in graph._outputs]


def apply_patterns(graph: Graph) -> None:
    """Give each op of `graph` the primitive that its own resolves to."""
    for op in graph._ops:
        op.primitive = op.primitive.resolves_to or op.primitive


def copy_op(op: Op, graph: Graph, copies: dict[Tensor, Tensor]) -> Op:
    """Append a copy of `op` to `graph`. Its inputs are looked up in `copies`, and its outputs are added."""
    copy = replace(
        op,
        id=next(graph.ir._op_ids),
        graph=graph,
        inputs=[copies[t] for t in op.inputs],
        attrs=dict(op.attrs),
        hints=dict(op.hints),
        outputs=[],
    )
    for tensor in op.outputs:
        copies[tensor] = copy.add_output(tensor.spec, tensor.name)
        copies[tensor]._placement = tensor._placement
    graph._append(copy)
    return copy


def move_op(op: Op, graph: Graph, inputs: Iterable[Tensor]) -> None:
    """Make `op` the last op of `graph`, with new `inputs`. Its outputs go with it."""
    op.graph._ops.remove(op)
    op.graph, op.inputs = graph, list(inputs)
    for tensor in op.outputs:
        move_tensor(tensor, graph)
    graph._ops.append(op)


def delay_until_made(op: Op, tensor: Tensor) -> None:
    """If `tensor` is made after `op`, move `op` behind its producer, with all that must follow `op`."""
    ops, source = op.graph._ops, tensor._producer
    if source is None:
        return
    start, end = ops.index(op), ops.index(source) + 1
    if end <= start:
        return
    delayed: dict[Op, None] = {}
    first_steps: dict[Chain, int] = {}
    for other in ops[start:end]:
        order = other.order
        is_sequenced = order is not None and order.step > first_steps.get(order.chain, order.step)
        if other is op or is_sequenced or any(t._producer in delayed for t in other.inputs):
            delayed[other] = None
            if order is not None:
                first_steps.setdefault(order.chain, order.step)
    if source in delayed:
        raise ValueError(f"{tensor} cannot be passed to {op}, which has to run before it is made.")
    ops[start:end] = [*(other for other in ops[start:end] if other not in delayed), *delayed]


def remove_ops(graph: Graph, ops: Iterable[Op]) -> None:
    """Delete `ops`, and their outputs, from `graph`."""
    removed = set(ops)
    graph._ops = [op for op in graph._ops if op not in removed]
    for op in removed:
        for tensor in op.outputs:
            del graph._tensors[tensor.name]
    for callee in {callee for op in removed for callee in op.graphs}:
        callee._call_sites = [site for site in callee._call_sites if site not in removed]


def remove_graph(graph: Graph) -> None:
    """Delete a graph that nothing calls from its Ir."""
    remove_ops(graph, graph._ops)
    del graph.ir._graphs[graph.id]


def ops_leading_to(
    graph: Graph, targets: Iterable[Tensor], given: Iterable[Tensor] = ()
) -> tuple[list[Op], set[Tensor]]:
    """The ops that compute `targets` from `given`, in order, and all the tensors that they need."""
    known = set(given)
    needed = set(targets)
    ops = []
    for op in reversed(graph._ops):
        if not known.issuperset(needed.intersection(op.outputs)):
            ops.append(op)
            needed.update(op.inputs)
    return ops[::-1], needed
