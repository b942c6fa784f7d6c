"""A loop that takes several decoding steps in one run, and samples the tokens between them.

Passing a model's hundreds of arrays to XLA takes a fifth as long as a step of a small one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import popxl
from abele.models.sampling import draw_on_device
from popxl import Tensor, TensorSpec
from popxl.extend import Op, Primitive, Scope, dense
from popxl_addons.graph import BoundGraph


def _infer(
    limit: Tensor, temperature: Tensor, uniforms: Tensor, *_: Tensor, step: popxl.Graph, stops: Sequence[int]
) -> list[TensorSpec]:
    return [TensorSpec(uniforms.shape[:1], popxl.int32), *(t.spec for t in step.outputs)]


def _lower(scope: Scope, op: Op, *operands: jax.Array) -> list[jax.Array]:
    limit, temperature, uniforms, first, start, keys, values, *weights = operands
    (step,), stops = op.graphs, jnp.asarray(op.attrs["stops"], jnp.int32)

    def take_step(carry: Any) -> Any:
        _, done, token, taken, _, *cache = carry
        outputs, _ = scope.call(step, [token, start + done, *cache, *weights])
        logits, *cache = map(dense, outputs)
        following, is_drawn = lax.cond(
            (done + 1 < limit) & (token != stops).all(),
            lambda: draw_on_device(logits[0], temperature, uniforms[done]),
            lambda: (token[0], False),
        )
        taken = taken.at[done].set(token[0])
        # One answer for all the replicas, or those that share a device would each select a whole cache.
        return scope.replicas.any(is_drawn), done + 1, following[None], taken, logits, *cache

    nothing = jnp.full(len(uniforms), -1, jnp.int32), jnp.zeros(op.outputs[1].shape, jnp.float32)
    carry = jnp.bool_(True), jnp.int32(0), first, *nothing, keys, values
    return list(lax.while_loop(lambda carry: carry[0], take_step, carry)[3:])


_STEPS = Primitive("DecodingSteps", _infer, _lower, contextual=True)


def take_steps(
    step: BoundGraph,
    inputs: Sequence[Tensor],
    limit: Tensor,
    temperature: Tensor,
    uniforms: Tensor,
    stops: Sequence[int],
) -> list[Tensor]:
    """Call `step` on its `inputs (token, start, *cache)`, and then on each token that is drawn.

    It ends after `limit` steps, one of `stops`, or logits that are not finite. Row `i` of `uniforms` draws
    from the logits of step `i`. Returns the tokens that were taken, then -1s, and the last step's outputs.
    """
    weights = [step.args[t] for t in step.graph.inputs[len(inputs) :]]
    operands = limit, temperature, uniforms, *inputs, *weights
    return _STEPS.apply(*operands, step=step.graph, stops=tuple(stops)).outputs
