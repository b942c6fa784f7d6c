"""What new ops and transforms are written with: the op record, and the IR behind the public classes."""

from popxl._compiler.scope import Scope, widened
from popxl._compiler.traits import with_harmless_maxima
from popxl._custom_op import custom_op
from popxl._host_data import file_position
from popxl._ir.aliasing import aliased_inputs, storage_roots
from popxl._ir.deferred import Deferred, Value, dense
from popxl._ir.editing import (
    apply_patterns,
    copy_op,
    move_op,
    move_tensor,
    ops_leading_to,
    remove_graph,
    remove_ops,
    rename,
    substitute,
)
from popxl._ir.effects import Effects
from popxl._ir.gradients import GradOp, derived, linear, no_gradient, vjp
from popxl._ir.graph import Graph
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.options import SessionOptions
from popxl._ir.primitive import Primitive
from popxl._ir.tensor import Tensor
from popxl._memory import require_memory
from popxl.ir import Ir
from popxl.ops._labels import as_classes, label_slots, report_labels
from popxl.ops._rules import elementwise, like_input
from popxl.ops._sites import operands_of, pass_operand
from popxl.ops.arithmetic import divide
from popxl.ops.calls import CallSiteInfo
from popxl.ops.transfers import moves_data
from popxl.tensor import keep_resident
from popxl.transforms.grad_info import connection, grad_graph_info

__all__ = [
    "Deferred",
    "Effects",
    "GradOp",
    "Op",
    "Primitive",
    "Scope",
    "Value",
    "aliased_inputs",
    "apply_patterns",
    "as_classes",
    "call_sites",
    "connection",
    "copy_op",
    "custom_op",
    "dense",
    "derived",
    "divide",
    "elementwise",
    "file_position",
    "grad_graph_info",
    "graph_of",
    "graphs_of",
    "is_by_ref",
    "keep_resident",
    "label_slots",
    "like_input",
    "linear",
    "located",
    "mark_as_recomputing",
    "move_op",
    "move_tensor",
    "moves_data",
    "no_gradient",
    "operands_of",
    "ops_leading_to",
    "ops_of",
    "options_of",
    "pass_operand",
    "producer",
    "remove_graph",
    "remove_ops",
    "rename",
    "report_labels",
    "require_memory",
    "require_supplied_gradient",
    "set_outputs",
    "site_of",
    "storage_roots",
    "substitute",
    "vjp",
    "widened",
    "with_harmless_maxima",
]


def graphs_of(graph: Graph) -> tuple[Graph, ...]:
    """All the graphs of the Ir that `graph` belongs to, in the order made."""
    return tuple(graph.ir._graphs.values())


def options_of(ir: Ir) -> SessionOptions:
    """The options that a Session of `ir` is compiled with, under PopART's names. They can be edited."""
    return ir._options


def ops_of(graph: Graph) -> tuple[Op, ...]:
    """The ops of `graph`, in the order that they run."""
    return tuple(graph._ops)


def call_sites(graph: Graph) -> tuple[Op, ...]:
    """The ops that call `graph`."""
    return tuple(graph._call_sites)


def site_of(info: CallSiteInfo) -> Op:
    """The op of a call, a loop or a conditional."""
    return info._site


def graph_of(tensor: Tensor) -> Graph:
    """The graph that `tensor` belongs to."""
    return tensor._graph


def producer(tensor: Tensor) -> Op | None:
    """The op that makes `tensor`; None for an input, a variable or a constant."""
    return tensor._producer


def is_by_ref(graph_input: Tensor) -> bool:
    """Whether changes to this input of a graph reach the caller."""
    return graph_input in graph_input._graph._by_ref_inputs


def set_outputs(graph: Graph, outputs: list[Tensor]) -> None:
    """Replace the outputs of a graph that nothing calls yet."""
    if graph._call_sites:
        raise ValueError(f"The outputs of {graph} cannot be replaced, because it is already called.")
    graph._outputs = list(outputs)


def mark_as_recomputing(graph: Graph) -> None:
    """Keep XLA from sharing the work of `graph` with an earlier call, which would keep its results alive."""
    graph._recomputes = True


def require_supplied_gradient(graph: Graph) -> None:
    """Make differentiating any caller of `graph` an error, unless the gradient of `graph` is supplied."""
    graph._needs_supplied_gradient = True
