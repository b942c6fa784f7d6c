import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl_addons.optimizers import AdamOptimizerStep
from popxl_addons.remote import load_remote, named_variable_buffers, store_remote
from tests.harness import load

RNG = np.random.default_rng(0)
START = RNG.normal(size=(4, 6)).astype("float32")
GRADS = RNG.normal(size=(3, 4, 6)).astype("float32")
EXACT = {"first_order_dtype": popxl.float32}


def adamw(start, grads, lr, beta1=0.9, beta2=0.999, eps=1e-5, weight_decay=0.01):
    weight = torch.nn.Parameter(torch.tensor(start))
    optimiser = torch.optim.AdamW([weight], lr, (beta1, beta2), eps, weight_decay)
    for grad in grads:
        weight.grad = torch.tensor(grad)
        optimiser.step()
    return weight.detach().numpy()


def train(start, grads, as_tensors=(), **settings):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weight = popxl.variable(start)
        stream, grad = load(start.shape, popxl.dtype.as_dtype(grads))
        tensors = {name: popxl.constant(float(settings[name])) for name in as_tensors}
        factories, graph = AdamOptimizerStep().create_graph(weight, grad, **settings | tensors)
        state = factories.init()
        inputs = {graph.graph.inputs_by_name[name]: t for name, t in tensors.items()}
        assert graph.bind(state).call(weight, grad, args=inputs) == ()
    with popxl.Session(ir) as session:
        for step in grads:
            session.run({stream: step})
    return session.get_tensor_data(weight), state.map(session.get_tensor_data)


@pytest.mark.parametrize("tensors", [False, True])
def test_steps_match_torch(tensors):
    settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.2}
    weight, state = train(START, GRADS, settings if tensors else (), **settings, **EXACT)
    np.testing.assert_allclose(weight, adamw(START, GRADS, **settings), atol=1e-6)
    assert state.step == 3


@pytest.mark.parametrize("tensors", [(), ("lr", "beta1", "beta2", "weight_decay")])
def test_a_first_step_with_a_float16_moment_is_close_to_torch(tensors):
    start, grads = np.float32([1]), np.float32([[1]])
    settings = {"lr": 2, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0}
    weight, state = train(start, grads, tensors, **settings)
    np.testing.assert_allclose(weight, adamw(start, grads, **settings), rtol=0, atol=1.5e-4)
    assert (state.first_order.dtype, state.second_order.dtype) == (np.float16, np.float32)


def test_a_float16_moment_is_updated_in_float16_arithmetic():
    _, state = train(START, GRADS, lr=0.1)
    expected = np.zeros(START.shape, "float16")
    kept, taken = np.float16([0.9, 0.1])
    for grad in GRADS.astype("float16"):
        expected = kept * expected + taken * grad
    np.testing.assert_array_equal(state.first_order, expected)


def test_without_bias_correction_there_is_no_step():
    weight, state = train(START, GRADS[:1], lr=0.1, weight_decay=0, bias_correction=False, **EXACT)
    assert state.keys() == ["first_order", "second_order"]
    g = GRADS[0]
    np.testing.assert_allclose(weight, START - 0.1 * 0.1 * g / (np.sqrt(0.001 * g * g) + 1e-5), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "tensors", "factor"),
    [
        ({"loss_scaling": 8}, (), 1 / 8),
        (
            {"loss_scaling": 8, "global_norm": 5, "global_norm_max": 2},
            ("loss_scaling", "global_norm"),
            1 / 20,
        ),
        ({"global_norm": 1, "global_norm_max": 2}, ("global_norm", "global_norm_max"), 1),
    ],
)
def test_gradients_are_unscaled_and_clipped_in_float32(settings, tensors, factor):
    grads = (1000 * GRADS).astype("float16")
    weight, state = train(START, grads, tensors, lr=0.1, eps=50.0, **settings, **EXACT)
    np.testing.assert_allclose(
        weight, adamw(START, grads.astype("float32") * factor, 0.1, eps=50.0), atol=1e-5
    )
    assert np.isfinite(state.second_order).all()


def test_clipping_needs_a_maximum():
    with pytest.raises(AssertionError, match="global_norm_max"):
        train(START, GRADS, ("global_norm",), lr=0.1, global_norm=1)


def test_a_sharded_variable_has_sharded_remote_state():
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        group, pairs = ir.replica_grouping(), ir.replica_grouping(group_size=2)
        variable, shard = popxl.replica_sharded_variable(START, shard_over=2)
        stream, grad = load(START.shape)
        grad = ops.collectives.replica_sharded_slice(grad, pairs)
        factories, graph = AdamOptimizerStep().create_graph(shard, grad, group, lr=0.1, **EXACT)
        assert (factories.first_order.shape, factories.second_order.meta_shape) == ((12,), (4, 6))
        buffers = named_variable_buffers(factories, shard_over_dict=False)
        state = factories.init_remote(buffers)
        loaded = load_remote(buffers)
        graph.bind(loaded).call(shard, grad)
        store_remote(buffers, loaded)
    with popxl.Session(ir, "ipu_model") as session:
        for step in GRADS:
            session.run({stream: np.stack([step] * 4)})
    np.testing.assert_allclose(session.get_tensor_data(variable), adamw(START, GRADS, 0.1), atol=1e-5)
    first = np.tensordot([0.081, 0.09, 0.1], GRADS, 1)
    np.testing.assert_allclose(session.get_tensor_data(state.first_order), first, atol=1e-6)
