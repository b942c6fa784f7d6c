"""One use of a primitive in a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from popxl._ir.context import Order, Placement
from popxl._ir.graph import Graph
from popxl._ir.source import Source
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor

if TYPE_CHECKING:
    from popxl._ir.primitive import Primitive


@dataclass(eq=False, repr=False, slots=True)
class Op:
    id: int
    primitive: Primitive
    graph: Graph
    # The positional operands, then one for each of `keywords`.
    inputs: list[Tensor]
    keywords: tuple[str, ...]
    attrs: dict[str, Any]
    # Settings that are recorded for introspection, and that change no result.
    hints: dict[str, Any]
    # The graphs that it calls.
    graphs: tuple[Graph, ...]
    placement: Placement
    order: Order | None
    source: Source
    outputs: list[Tensor] = field(default_factory=list)
    # For a call site, the indices of the inputs that are marked as modified.
    marked: frozenset[int] = frozenset()
    # The op as PopART shows one to a program's hooks. `_compat` supplies it.
    facade: ClassVar[Callable[[Op], Any]]

    @property
    def output(self) -> Tensor:
        """The first output."""
        return self.outputs[0]

    def add_output(self, spec: TensorSpec, name: str) -> Tensor:
        """Append a new tensor to the outputs."""
        tensor = Tensor._detached(self.graph, spec, "")
        self.graph._register(tensor, name)
        tensor._producer, tensor._placement = self, self.placement
        self.outputs.append(tensor)
        return tensor

    def arguments(self, operands: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments for a rule, given one value for each input."""
        if not self.keywords:
            return operands, self.attrs
        split = len(operands) - len(self.keywords)
        return operands[:split], self.attrs | dict(zip(self.keywords, operands[split:], strict=True))

    def lower(self, scope: Any, operands: Sequence[Any]) -> list[Any]:
        """What the primitive's lowering makes of one value for each input."""
        if self.primitive.contextual:
            results = self.primitive.lower(scope, self, *operands)
        else:
            positional, keywords = self.arguments(operands)
            results = self.primitive.lower(*positional, **keywords)
        return list(results) if isinstance(results, list | tuple) else [results]

    def describe(self) -> str:
        """The operands, and the line that built the op, for an error message."""
        return describe(self.primitive.name, self.inputs, self.source)

    def __repr__(self) -> str:
        return f"{self.primitive.name}.{self.id}"


def describe(name: str, operands: Sequence[Tensor], source: Source) -> str:
    listed = ", ".join(f"{t.name}: {t.dtype.name} {t.shape}" for t in operands)
    return f"  in {name}({listed}), at {source}"
