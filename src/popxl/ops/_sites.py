"""Reading and changing what an existing call or loop passes to its graph."""

from popxl._ir.editing import delay_until_made
from popxl._ir.op import Op
from popxl._ir.tensor import Tensor, Unconnected
from popxl.ops.loops import EXTRA_INPUTS


def _fed_inputs(site: Op) -> list[Tensor]:
    if len(site.graphs) != 1:
        raise ValueError(f"Only the operands of a call or a loop can be edited.\n{site.describe()}")
    (graph,) = site.graphs
    return graph._inputs[EXTRA_INPUTS if graph._is_loop_wrapper else 0 :]


def operands_of(site: Op) -> dict[Tensor, Tensor]:
    """Each input of the graph that a call or a loop runs, with the tensor passed for it, if any is."""
    pairs = zip(_fed_inputs(site), site.inputs, strict=False)
    return {graph_input: operand for graph_input, operand in pairs if not isinstance(operand, Unconnected)}


def pass_operand(site: Op, graph_input: Tensor, operand: Tensor, modified: bool = False) -> None:
    """Make a call or a loop pass `operand` for `graph_input`. With `modified`, changes reach `operand`."""
    inputs = _fed_inputs(site)
    index = inputs.index(graph_input)
    delay_until_made(site, operand)
    site.inputs += [
        Unconnected._detached(site.graph, t.spec, t.name) for t in inputs[len(site.inputs) : index + 1]
    ]
    site.inputs[index] = operand
    if modified:
        site.marked |= {index}
