import jax.numpy as jnp
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._compiler.rounding import round_stochastically
from popxl.ops import var_updates

SPACING = 2.0**-10
UPDATES = {
    "accumulate_": lambda w, step: var_updates.accumulate_(w, step),
    "sparse_accumulate_": lambda w, step: var_updates.sparse_accumulate_(
        w, step, popxl.constant(np.arange(len(w)))
    ),
    "scaled_add_": lambda w, step: ops.scaled_add_(w, step),
    "adam_var_update": lambda w, step: var_updates.adam_var_update(w, -step, *[popxl.constant(1.0)] * 2),
}


def train(update, stochastic):
    """Two runs of 50 steps that each add a tenth of float16's spacing to ones, on three replicas."""

    def body(w: popxl.TensorByRef):
        update(w, popxl.constant(np.full(w.shape, SPACING / 10, np.float32)))

    ir = popxl.Ir(3)
    ir._pb_ir.getSessionOptions().enableStochasticRounding = stochastic
    with ir.main_graph:
        w = popxl.variable(np.ones(4000, np.float16), retrieval_mode="all_replicas")
        ops.repeat(ir.create_graph(body, w), 50, w)
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        session.run()
    return (session.get_tensor_data(w).astype(np.float64) - 1) / SPACING


@pytest.mark.parametrize("update", UPDATES)
def test_tiny_updates_add_up_and_replicas_stay_equal(update):
    steps = train(UPDATES[update], stochastic=True)
    assert (steps == steps[0]).all()
    # Binomial, if every step of every run has bits of its own.
    assert steps.mean() == pytest.approx(100 * 0.1, abs=0.2)
    assert steps.var() == pytest.approx(100 * 0.1 * 0.9, rel=0.1)


def test_tiny_updates_are_lost_without_the_option():
    assert not train(UPDATES["accumulate_"], stochastic=False).any()


def rounded(x):
    return np.asarray(round_stochastically(jnp.asarray(x, jnp.float32), jnp.uint32(0), jnp.int32(0)))


def test_every_float16_value_is_left_alone():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(rounded(every), every, strict=True)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 2**-24), (-(2**-24), 0), (2 - SPACING, 2), (-2, SPACING - 2), (65472, 65504)]
)
@pytest.mark.parametrize("share", [0.25, 0.875])
def test_the_mean_of_the_two_neighbours_is_exact(low, high, share):
    found = rounded(np.full(2**16, low + share * (high - low))).astype(np.float64)
    assert set(found) == {low, high}
    assert (found == high).mean() == pytest.approx(share, abs=0.007)
