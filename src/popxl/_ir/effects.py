"""What graphs overwrite and what hidden state they use, through any depth of calls."""

from collections.abc import Sequence

from popxl._ir.aliasing import storage_roots
from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.slots import ConstantData, Roundings, RunNumber, Slot
from popxl._ir.tensor import Constant, Tensor

# XLA prints, hashes and constant-folds what is embedded, all at compile time.
_LARGEST_EMBEDDED_CONSTANT = 1024


def is_passed_in(tensor: Tensor) -> bool:
    """Whether `tensor` is a constant that reaches the compiled program as an argument."""
    return isinstance(tensor, Constant) and tensor.nelms > _LARGEST_EMBEDDED_CONSTANT


def rounds_stochastically(op: Op) -> bool:
    """Whether `op` is an update of 16-bit floats in a program that asks for stochastic rounding."""
    return (
        op.primitive.in_place
        and op.output.dtype.is_half_precision
        and op.graph.ir._options.enableStochasticRounding
    )


class Effects:
    """Remembers its answers, so it is valid only until a graph is next edited."""

    def __init__(self) -> None:
        self._written: dict[Graph, set[Tensor]] = {}
        self._slots: dict[Graph, tuple[Slot, ...]] = {}

    def also_modified(self, op: Op) -> Sequence[int]:
        """The indices of the inputs that `op` overwrites, apart from an in-place op's target."""
        return op.primitive.modifies(op, self) if op.primitive.modifies else ()

    def modified(self, op: Op) -> Sequence[int]:
        """The indices of all the inputs that `op` overwrites."""
        return (0, *self.also_modified(op)) if op.primitive.in_place else self.also_modified(op)

    def written(self, graph: Graph) -> set[Tensor]:
        """The tensors of `graph` that own storage which it overwrites."""
        if graph not in self._written:
            self._written[graph] = storage_roots(op.inputs[i] for op in graph._ops for i in self.modified(op))
        return self._written[graph]

    def written_inputs(self, graph: Graph) -> list[int]:
        """The indices of the inputs that `graph` overwrites."""
        written = self.written(graph)
        return [index for index, tensor in enumerate(graph._inputs) if tensor in written]

    def op_slots(self, op: Op) -> list[Slot]:
        """The hidden state that `op` and the graphs that it calls use."""
        slots = list(op.primitive.slots(op)) if op.primitive.slots else []
        if rounds_stochastically(op):
            slots += [RunNumber(), Roundings()]
        return slots + [slot for callee in op.graphs for slot in self.slots(callee)]

    def slots(self, graph: Graph) -> tuple[Slot, ...]:
        """The hidden state that `graph` uses, in order of first use."""
        if graph not in self._slots:
            slots: list[Slot] = [ConstantData(t) for t in graph.constants if is_passed_in(t)]
            slots += [slot for op in graph._ops for slot in self.op_slots(op)]
            self._slots[graph] = tuple(dict.fromkeys(slots))
        return self._slots[graph]
