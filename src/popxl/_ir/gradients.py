"""What a gradient rule is given, and rules that JAX derives from an op's own lowering."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp

from popxl._ir.graph import Graph
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception


class CalleeGradient(Protocol):
    """What the rule of a call reads of a `GradGraphInfo`."""

    @property
    def graph(self) -> Graph: ...

    @property
    def forward_graph(self) -> Graph: ...

    @property
    def expected_inputs(self) -> Sequence[Any]: ...

    @property
    def outputs(self) -> Sequence[Tensor]: ...


@dataclass
class GradOp:
    """A forward op as seen from the gradient graph.

    `inputs` and `outputs` are tensors of the gradient graph. A rule may use any of them and may
    compute every gradient: whatever no required gradient depends on is dropped, and is not saved.
    """

    forward: Op
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Whether each input leads to a required gradient, for rules that make several gradients in one op.
    needed: list[bool]
    grad_infos: Mapping[Graph, CalleeGradient]

    @property
    def output(self) -> Tensor:
        """The first output."""
        return self.outputs[0]

    @property
    def attrs(self) -> dict[str, Any]:
        """The keyword arguments, static or not."""
        return self.forward.arguments(self.inputs)[1]


def no_gradient(op: GradOp, *_: Tensor | None) -> NoReturn:
    """The rule of an op that no gradient may reach."""
    raise popart_exception(
        f"{op.forward.primitive.name} has no gradient. Stop the gradient before it, with ops.detach.\n"
        f"{op.forward.describe()}"
    )


def derived(*differentiable: int) -> Callable[..., list[Tensor | None]]:
    """A rule that differentiates the op's lowering with respect to these inputs. It saves all the inputs."""

    def rule(op: GradOp, *dys: Tensor | None) -> list[Tensor | None]:
        wrt = [index for index in differentiable if index < len(op.inputs) and op.needed[index]]
        return vjp(op, dys, wrt, reads=range(len(op.inputs)))

    return rule


def linear(op: GradOp, *dys: Tensor | None) -> list[Tensor | None]:
    """The rule of an op that is linear in all its inputs together. It saves nothing."""
    return vjp(op, dys, [index for index, needed in enumerate(op.needed) if needed], reads=())


def vjp(
    op: GradOp, dys: Sequence[Tensor | None], wrt: Sequence[int], reads: Sequence[int]
) -> list[Tensor | None]:
    """The gradients of the inputs at `wrt`, which depend only on the values of those at `reads`."""
    gradients: list[Tensor | None] = [None] * len(op.inputs)
    if wrt:
        forward = op.forward
        seeded = [index for index, dy in enumerate(dys) if dy is not None]
        primitive = Primitive(
            f"{forward.primitive.name}Grad",
            lambda *_: [forward.inputs[index].spec for index in wrt],
            lambda scope, _, *arrays: _lower_vjp(scope, forward, arrays, wrt, reads, seeded),
            grad=derived(*range(len(reads) + len(seeded))),
            widen=forward.primitive.widen,
            contextual=True,
        )
        operands = [op.inputs[index] for index in reads] + [dy for dy in dys if dy is not None]
        for index, gradient in zip(wrt, primitive.apply(*operands, hints=forward.hints).outputs, strict=True):
            gradients[index] = gradient
    return gradients


def _lower_vjp(
    scope: Any,
    op: Op,
    arrays: Sequence[jax.Array],
    wrt: Sequence[int],
    reads: Sequence[int],
    seeded: Sequence[int],
) -> Sequence[jax.Array]:
    def zeros(spec: TensorSpec) -> jax.Array:
        half = op.primitive.widen and spec.dtype.is_half_precision
        return jnp.zeros(spec.shape, jnp.float32 if half else spec.dtype.on_device)

    read = dict(zip(reads, arrays, strict=False))
    operands = [read[index] if index in read else zeros(t.spec) for index, t in enumerate(op.inputs)]

    def forward(*varying: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(wrt, varying, strict=True))
        results = op.lower(scope, [replaced.get(index, x) for index, x in enumerate(operands)])
        return [_as_float(results[index]) for index in seeded]

    results, backward = jax.vjp(forward, *(_as_float(operands[index]) for index in wrt))
    return backward([dy.astype(y.dtype) for dy, y in zip(arrays[len(reads) :], results, strict=True)])


def _as_float(x: jax.Array) -> jax.Array:
    # PopXL gives integer tensors gradients, and JAX does not.
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)
