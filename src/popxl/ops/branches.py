"""Running one of two graphs, as each replica chooses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from popxl import dtypes
from popxl._compiler.scope import Scope
from popxl._ir.deferred import Value, dense
from popxl._ir.gradients import GradOp
from popxl._ir.graph import Graph
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._call_arguments import match_arguments
from popxl.ops._rules import required_tensor
from popxl.ops.calls import CallSiteInfo, gradient_arguments, gradient_positions

__all__ = ["ConditionalSiteInfo", "conditional", "conditional_with_info"]


def _split(op: Op, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The operands of the two branches, which follow the condition."""
    boundary = 1 + op.attrs["then_count"]
    return operands[1:boundary], operands[boundary:]


class ConditionalSiteInfo(CallSiteInfo):
    """The site of a `conditional`. Its inputs are the condition, then those of each branch in turn."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:  # type: ignore[override]
        """The then-branch and the else-branch."""
        return self._site.graphs

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """The index at the site of input `idx` of one branch."""
        indices = _split(self._site, range(len(self._site.inputs)))[0 if then_branch else 1]
        return indices[_checked_index(idx, range(len(indices)))]

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The index of input `idx` of the site within the branch that it is passed to."""
        return idx - 1 - (0 if self.is_parent_index_in_then_branch(idx) else self._site.attrs["then_count"])

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Whether input `idx` of the site is passed to the then-branch."""
        return _checked_index(idx, range(1, len(self._site.inputs))) <= self._site.attrs["then_count"]

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _checked_index(idx, range(len(self._site.outputs)))

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _checked_index(idx, range(len(self._site.outputs)))

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        raise NotImplementedError("The inputs of a conditional are passed by value, and cannot be modified.")

    def _input_pairs(self) -> list[tuple[Tensor, Tensor]]:
        branches = zip(self._site.graphs, _split(self._site, self._site.inputs), strict=True)
        return [pair for graph, passed in branches for pair in zip(graph._inputs, passed, strict=False)]

    def _output_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (graph._outputs[source], result)
            for graph, sources in zip(self._site.graphs, self._site.attrs["sources"], strict=True)
            for source, result in zip(sources, self._site.outputs, strict=True)
            if source is not None
        ]


def _checked_index(index: int, valid: range) -> int:
    if index not in valid:
        raise IndexError(f"The index {index} is outside {valid} at this conditional.")
    return index


def _check_runnable(op: Op) -> None:
    condition = op.inputs[0]
    if condition.dtype is not dtypes.bool or condition.nelms != 1:
        raise popart_exception(f"The condition must be one bool, not {condition}.")
    for graph, passed, sources in zip(op.graphs, _split(op, op.inputs), op.attrs["sources"], strict=True):
        returned = [(graph._outputs[s], t) for s, t in zip(sources, op.outputs, strict=True) if s is not None]
        for inner, outer in (*zip(graph._inputs, passed, strict=False), *returned):
            if (inner.shape, inner.dtype) != (outer.shape, outer.dtype):
                raise popart_exception(f"{inner} of a branch does not match {outer} of the conditional.")


def _lower(scope: Scope, op: Op, *operands: Value) -> list[jax.Array]:
    _check_runnable(op)
    condition = dense(operands[0]).reshape(())
    slots = scope.writable_state(*op.graphs)

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(t.shape, t.dtype.on_device) for t in op.outputs]

    def branch(side: int, active: jax.Array | None) -> Callable[[Any], Any]:
        def run(state: Any) -> Any:
            inner = scope.nested(dict(zip(slots, state, strict=True)), active)
            outputs, _ = inner.call(op.graphs[side], _split(op, operands)[side])
            sources = op.attrs["sources"][side]
            results = [
                zero if s is None else dense(outputs[s]) for s, zero in zip(sources, zeros(), strict=True)
            ]
            return results, [inner.state[slot] for slot in slots]

        return run

    state = list(slots.values())
    if scope.replicas.count == 1:
        results, state = lax.cond(condition, branch(0, None), branch(1, None), state)
    else:
        # Each branch runs for all the replicas if any takes it, which keeps their collectives in step.
        sides = []
        for side, taken in enumerate((condition, ~condition)):
            active = taken if scope.active is None else taken & scope.active
            outputs, state = lax.cond(
                scope.replicas.any(active), branch(side, active), lambda s: (zeros(), s), state
            )
            sides.append(outputs)
        results = [jnp.where(condition, a, b) for a, b in zip(*sides, strict=True)]
    scope.state.update(zip(slots, state, strict=True))
    return results


def _grad(op: GradOp, *dys: Tensor | None) -> list[Tensor | None]:
    infos = [op.grad_infos[graph] for graph in op.forward.graphs]
    arguments = []
    # Each differentiable input of the site, with its branch and the output there that is its gradient.
    origins: dict[int, tuple[int, int]] = {}
    for side, (info, indices) in enumerate(
        zip(infos, _split(op.forward, range(len(op.inputs))), strict=True)
    ):
        sources = op.forward.attrs["sources"][side]
        order = sorted((s, index) for index, s in enumerate(sources) if s is not None)
        outputs, arriving = [op.outputs[index] for _, index in order], [dys[index] for _, index in order]
        arguments.append(gradient_arguments(info, [op.inputs[i] for i in indices], outputs, arriving))
        origins |= {
            i: (side, p) for i, p in zip(indices, gradient_positions(info), strict=True) if p is not None
        }
    site = IF.apply(
        op.inputs[0],
        *arguments[0],
        *arguments[1],
        then_branch=infos[0].graph,
        else_branch=infos[1].graph,
        then_count=len(arguments[0]),
        sources=[
            [position if owner == side else None for owner, position in origins.values()] for side in (0, 1)
        ],
    )
    gradients = dict(zip(origins, site.outputs, strict=True))
    return [gradients.get(index) for index in range(len(op.inputs))]


def _infer(
    *inputs: Tensor, then_branch: Graph, else_branch: Graph, then_count: int, sources: Sequence[Sequence[Any]]
) -> list[TensorSpec]:
    return [
        (else_branch._outputs[b] if a is None else then_branch._outputs[a]).spec
        for a, b in zip(*sources, strict=True)
    ]


# `sources[side][k]` is the output of that branch which becomes result `k`, or None for zeros.
IF = Primitive("If", _infer, _lower, grad=_grad, contextual=True, accepts_deferred=True, same_placement=False)


def pass_on_saved_transfers(site: Op) -> None:
    """Give a conditional a result for each value that the gradient of a branch cannot load again."""
    for side, graph in enumerate(site.graphs):
        for index, t in enumerate(graph._outputs):
            sources = site.attrs["sources"]
            if t in graph._saved_transfers and index not in sources[side]:
                site.attrs["sources"] = [[*s, index if n == side else None] for n, s in enumerate(sources)]
                site.add_output(t.spec, t.name)


@located
def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """As `conditional`, but return the call site."""
    required_tensor(cond, "cond")
    then_passed = match_arguments(
        then_branch, _or_empty(then_inputs), then_inputs_dict, check_inputs, "then_branch"
    )
    else_passed = match_arguments(
        else_branch, _or_empty(else_inputs), else_inputs_dict, check_inputs, "else_branch"
    )
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise NotImplementedError("A branch of a conditional cannot have inputs by reference.")
    sources = [then_branch._result_indices(), else_branch._result_indices()]
    if len(sources[0]) != len(sources[1]):
        raise ValueError(
            f"The branches must have equally many outputs, not {len(sources[0])} and {len(sources[1])}."
        )
    site = IF.apply(
        cond,
        *then_passed,
        *else_passed,
        then_branch=then_branch,
        else_branch=else_branch,
        then_count=len(then_passed),
        sources=sources,
        name=[then_branch._outputs[index].name for index in sources[0]],
    )
    return ConditionalSiteInfo(site)


def _or_empty(inputs: Iterable[Any] | None) -> Iterable[Any]:
    return () if inputs is None else inputs


@located
def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
) -> tuple[Tensor, ...]:
    """Run one branch, chosen on each replica by the one-element bool `cond`, and return its outputs.

    Each branch has its own arguments, as for `call` but always by value. The outputs of the two
    agree in shape and dtype. The branch that is not taken has no effect, and its gradient is zero.
    """
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs
