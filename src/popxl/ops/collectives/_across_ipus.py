"""Reductions of a list of tensors that one replica keeps on several IPUs."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from popxl._ir.context import CONTEXT, Placement
from popxl._ir.gradients import GradOp, no_gradient
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import UndefinedValue, popart_exception
from popxl.ops._rules import required_tensor
from popxl.ops.collectives.collectives import CollectiveOps, reduce_members, to_collective_op
from popxl.ops.copies import init


def _infer(*ts: Tensor, **_: object) -> list[TensorSpec]:
    if len({(t.shape, t.dtype) for t in ts}) != 1:
        raise popart_exception("all_reduce needs one or more tensors, all of one shape and dtype.")
    return [t.spec for t in ts]


def _lower(*xs: jax.Array, op: str, reduces: bool, reduces_gradients: bool) -> Sequence[jax.Array]:
    if not reduces:
        return xs
    return [reduce_members(op, len(xs), lambda x, reduce: reduce(x, axis=0), jnp.stack(xs))] * len(xs)


def _grad(op: GradOp, *dys: Tensor | None) -> Sequence[Tensor | None]:
    if op.attrs["op"] != "add":
        no_gradient(op)
    if not op.attrs["reduces_gradients"]:
        return dys
    arriving = [init(**op.output.spec) if dy is None else dy for dy in dys]
    return all_reduce(arriving, op.forward.hints["ipus"])


ALL_REDUCE = Primitive("AllReduce", _infer, _lower, grad=_grad, widen=True, same_placement=False)


def _apply(
    ts: Iterable[Tensor],
    ipus: Iterable[int] | None,
    op: CollectiveOps,
    reduces: bool,
    reduces_gradients: bool,
) -> list[Tensor]:
    to_collective_op(op)
    tensors = [required_tensor(t, "ts") for t in ts]
    try:
        placed = [t.ipu for t in tensors] if ipus is None else list(ipus)
    except UndefinedValue as error:
        raise ValueError(f"Could not infer the ipus of the tensors; pass `ipus`. {error}") from error
    if len(placed) != len(tensors):
        raise ValueError(f"There must be one ipu for each tensor, not {len(placed)} for {len(tensors)}.")
    placements = [Placement(ipu, CONTEXT.placement.tile_set) for ipu in placed]
    for t, placement in zip(tensors, placements, strict=True):
        t._placement = t._placement or placement
    outputs = ALL_REDUCE.apply(
        *tensors,
        op=op,
        reduces=reduces,
        reduces_gradients=reduces_gradients,
        hints={"ipus": placed},
        name=[f"{t.name}_allreduce" for t in tensors],
    ).outputs
    for output, placement in zip(outputs, placements, strict=True):
        output._placement = placement
    return list(outputs)


@located
def all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """For each of `ipus`, the element-wise reduction of `ts`, which share one shape and dtype.

    By default `ipus` are those of `ts`. Only `"add"` has a gradient: the sum of those of the results.
    """
    return _apply(ts, ipus, op, reduces=True, reduces_gradients=True)


@located
def all_reduce_identical_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Copies of `ts`, of one shape and dtype, whose gradients are summed as in `all_reduce`."""
    return _apply(ts, ipus, op, reduces=False, reduces_gradients=True)


@located
def all_reduce_identical_grad_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """As `all_reduce`, with the same shapes, but each input gets only the gradient of its own result."""
    return _apply(ts, ipus, op, reduces=True, reduces_gradients=False)
