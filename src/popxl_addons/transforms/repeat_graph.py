"""Turning a finished graph into a loop."""

import popxl
from popxl import Graph, Tensor, ops
from popxl.extend import move_op, ops_of, producer, rename, substitute

__all__ = ["repeat_graph"]


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Make `graph`, usually the main graph, run its ops `repeat_count` times. Returns the loop's body.

    Variables, constants and inputs stay in `graph` and enter the loop by reference. Every other
    tensor moves into the body. Streams are used on each iteration, so set `ir.num_host_transfers`
    to match. Outputs are those of the last iteration. With a count below 2, `graph` is returned as it is.
    """
    if repeat_count <= 1:
        return graph
    body = graph.ir.create_empty_graph(f"{graph.name or 'main'}_repeated")
    results = list(dict.fromkeys(t for t in graph.outputs if producer(t) is not None))
    shared: dict[Tensor, Tensor] = {}

    def in_body(tensor: Tensor) -> Tensor:
        if tensor not in body and tensor not in shared:
            shared[tensor] = popxl.graph_input(by_ref=True, **tensor.spec)
            rename(shared[tensor], tensor.name)
        return shared.get(tensor, tensor)

    with body:
        # A loop can return only what it carries, so each result needs an input, which nothing reads.
        for result in results:
            popxl.graph_input(name="previous_result", **result.spec)

        for op in ops_of(graph):
            move_op(op, body, [in_body(t) for t in op.inputs])
        for result in results:
            popxl.graph_output(result)
    with graph, popxl.in_sequence():
        unread = [ops.init(**result.spec) for result in results]
        last = ops.repeat(body, repeat_count, *unread, *shared)
    substitute(graph, dict(zip(results, last, strict=True)))
    return body
