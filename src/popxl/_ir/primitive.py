"""The record that defines a kind of op. The compiler and autodiff know ops only through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from popxl._ir.checks import are_plainly_fit, check_membership, check_placement
from popxl._ir.context import CONTEXT
from popxl._ir.graph import Graph
from popxl._ir.locating import locate
from popxl._ir.op import Op
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor

_LONGEST_STEM = 256


@dataclass(frozen=True, eq=False)
class Primitive:
    """A kind of op. Calling it adds an op to the current graph.

    Positional arguments are Tensors. A keyword argument is an input too if it is a Tensor, and
    otherwise a static attribute. Each rule takes the arguments in the form that they were given.

    Attributes:
        name: The op's type, as introspection reports it.
        infer: `(*tensors, **keywords)` to the `TensorSpec` of the output, or a sequence of them.
        lower: `(*arrays, **keywords)` to the output as a JAX array, or a sequence of them. Results
            are converted to the inferred dtypes. An exception here fails `Session(...)`.
        grad: `(op: GradOp, *output_gradients)` to the gradient of the first input, or a sequence
            with a gradient or None for each, built from PopXL ops. An output that has no gradient
            gives None. Results are summed over broadcast axes and cast to the inputs' dtypes.
            Without a rule, gradients stop here silently.
        widen: `lower` gets float16 and bfloat16 inputs as float32, so that its results are rounded once.
        numeric: It computes with its inputs, so they cannot be float8. `widen` implies this.
        contextual: `lower` is `(scope: Scope, op, *arrays)`, to reach state, replicas or graphs.
        accepts_deferred: `lower` may be given `Deferred` values instead of arrays.
        in_place: The first output overwrites the first input, and is an alias of it.
        modifies: `(op, effects: Effects)` to the indices of any other inputs that it overwrites. `lower`
            returns their new values after the outputs.
        write_back: Makes the output a view. `(new_output, *arrays, **keywords)` to the new values
            of all the inputs, after a write to the view.
        slots: `(op)` to the `Slot`s of hidden state that it uses through its scope.
        same_placement: The inputs must be on one IPU and tile set.
        saves_all: Autodiff saves every input and output, whatever `grad` reads, because programs
            count the outputs that it adds.
        mirrors_outputs: The inputs and outputs are those of the graph that it calls, one for one.
        named_after_input: Unless given a name, an output has the first input's and a suffix, as that
            of an in-place op has. Programs sort tensors by name, and look for words in names.
        resolves_to: What applying patterns replaces it with.
    """

    name: str
    infer: Callable[..., Any]
    lower: Callable[..., Any]
    _: KW_ONLY
    grad: Callable[..., Any] | None = None
    widen: bool = False
    numeric: bool = False
    contextual: bool = False
    accepts_deferred: bool = False
    in_place: bool = False
    modifies: Callable[[Op, Any], Sequence[int]] | None = None
    write_back: Callable[..., Sequence[Any]] | None = None
    slots: Callable[[Op], Iterable[Any]] | None = None
    same_placement: bool = True
    saves_all: bool = False
    mirrors_outputs: bool = False
    named_after_input: bool = False
    resolves_to: Primitive | None = None

    def __call__(self, *operands: Tensor, **keywords: Any) -> Tensor:
        """Add an op, as `apply` does, and return its first output."""
        return self.apply(*operands, **keywords).output

    def apply(
        self,
        *operands: Tensor,
        name: str | Sequence[str] | None = None,
        hints: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Op:
        """Add an op to the current graph. `name` names its outputs. Graphs among `keywords` are called."""
        graph = CONTEXT.graph
        source = CONTEXT.current_source()
        named, attrs, graphs = _sorted_by_role(keywords)
        inputs = [*operands, *named.values()]
        placement = CONTEXT.placement
        try:
            if not are_plainly_fit(graph, inputs, placement if CONTEXT.checks_placement else None):
                self._check(graph, operands, named)
            specs = self.infer(*operands, **keywords)
        except Exception as error:
            locate(error, self.name, [t for t in inputs if isinstance(t, Tensor)], source)
            raise

        if graphs:
            placement = placement._replace(binding=False)
        op_id, order, hints = next(graph._ir._op_ids), CONTEXT.next_order(), dict(hints) if hints else {}
        op = Op(op_id, self, graph, inputs, tuple(named), attrs, hints, graphs, placement, order, source)
        specs = [specs] if isinstance(specs, TensorSpec) else specs
        if name is None and (self.named_after_input or self.in_place):
            name = _names_after(inputs[0], self.name.lower(), len(specs))
        elif name is None or isinstance(name, str):
            name = [name or f"{self.name.lower()}_out"] * len(specs)
        for spec, output_name in zip(specs, name, strict=True):
            op.add_output(spec, CONTEXT.scoped(output_name))
        for tensor in inputs:
            if tensor._placement is None:
                tensor._placement = placement
        graph._append(op)
        return op

    def _check(self, graph: Graph, operands: Sequence[Tensor], named: Mapping[str, Tensor]) -> None:
        labelled = [(f"Input {i} of {self.name}", t) for i, t in enumerate(operands)] + list(named.items())
        check_membership(graph, labelled)
        if self.same_placement and CONTEXT.checks_placement and len(labelled) > 1:
            check_placement(labelled)

    def as_modifier(self, name: str | None = None) -> Primitive:
        """The form of this primitive that overwrites its first input."""
        return replace(self, name=name or f"{self.name}Inplace", in_place=True, grad=None)

    def as_view(
        self, write_back: Callable[..., Sequence[Any]], grad: Callable[..., Any] | None = None
    ) -> Primitive:
        """The form of this primitive whose output shares the storage of its inputs."""
        return replace(self, name=f"{self.name}Inplace", write_back=write_back, grad=grad)


def _sorted_by_role(keywords: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any], tuple[Graph, ...]]:
    """The keywords that are inputs, those that are attributes, and the graphs among those."""
    if not keywords:
        return {}, {}, ()
    named = {key: value for key, value in keywords.items() if isinstance(value, Tensor)}
    attrs = {key: value for key, value in keywords.items() if key not in named}
    return named, attrs, tuple(value for value in attrs.values() if isinstance(value, Graph))


def _names_after(t: Tensor, suffix: str, count: int) -> list[str]:
    """Names that sort in order. Neither the scope nor, in a long chain of ops, the suffixes pile up."""
    stem = t.name.removeprefix("".join(f"{scope}/" for scope in CONTEXT.name_scopes))[:_LONGEST_STEM]
    if count == 1:
        return [f"{stem}_{suffix}"]
    return [f"{stem}_{suffix}_{index:0{len(str(count - 1))}}" for index in range(count)]
