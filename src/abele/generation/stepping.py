"""An op that takes several decoding steps in one run, and samples the tokens between them.

Passing a model's hundreds of arrays to XLA takes a fifth as long as a step of a small one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import popxl
from abele_kernels import sample_tokens
from popxl import Tensor, TensorSpec
from popxl.extend import Op, Primitive, Scope, dense

# The operands that come before the graph's own inputs, and the inputs that it must start with.
SAMPLING = "limit", "stops", "options", "seeds", "bias", "counts", "recent"
FIRST_INPUTS = "keys", "values", "scales", "tokens", "positions", "slots"


def _infer(*operands: Tensor, step: popxl.Graph) -> list[TensorSpec]:
    return [operands[SAMPLING.index("recent")].spec, TensorSpec((), popxl.int32), step.outputs[0].spec]


def _lower(scope: Scope, op: Op, *operands: jax.Array) -> list[jax.Array]:
    limit, stops, options, seeds, bias, counts, recent, *inputs = operands
    keys, values, scales, first, positions, slots, *others = inputs
    is_real, seeds = slots >= 0, seeds.astype(jnp.uint32)

    def take_step(carry: Any) -> Any:
        _, tokens, drawn, done, _, *cache = carry
        (logits,), written = scope.call(op.graphs[0], [*cache, tokens, positions + done, slots, *others])
        logits = dense(logits)
        tokens = sample_tokens(
            logits, options, seeds, jnp.where(is_real, positions + done, -1), bias, counts, drawn
        )
        if scope.replicas.count > 1:
            # Processors of two kinds may round a close race differently.
            tokens = scope.replicas.everyone(tokens)[0]
        has_ended = (is_real & ((tokens < 0) | (tokens[:, None] == stops).any(axis=1))).any()
        # One answer for all the replicas, or those that share a device would each select a whole cache.
        goes_on = scope.replicas.any((done + 1 < limit) & ~has_ended)
        drawn = lax.dynamic_update_index_in_dim(drawn, tokens, done, 1)
        return (
            goes_on,
            tokens,
            drawn,
            done + 1,
            logits,
            *(dense(written[index]) for index in range(len(cache))),
        )

    no_logits = jnp.zeros(op.outputs[2].shape, jnp.float32)
    carry = jnp.bool_(True), first, recent, jnp.int32(0), no_logits, keys, values, scales
    return list(lax.while_loop(lambda carry: carry[0], take_step, carry)[2:])


# Calls the graph `step` for its logits, and again on the tokens that it draws: `limit` times, or until a row
# draws one of `stops` or nothing. Gives `recent` with a column of tokens for each step, the number of steps,
# and the last logits.
TAKE_STEPS = Primitive(
    "DecodingSteps",
    _infer,
    _lower,
    contextual=True,
    modifies=lambda *_: range(len(SAMPLING), len(SAMPLING) + 3),
)
