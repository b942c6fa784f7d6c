import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import truncnorm
from torch import nn

import popxl
import popxl_addons as addons
from popxl_addons.layers import Conv2D, Embedding, GroupNorm, LayerNorm, Linear
from popxl_addons.layers.layer_norm_distributed import LayerNormDistributed
from popxl_addons.testing_utils import TensorInput, run_module
from tests.harness import evaluate, store
from tests.popxl_addons.building import forward_and_backward


def spec(*shape, dtype=popxl.float32):
    return popxl.TensorSpec(shape, dtype)


def initial_values(layer, like, replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        factories, _ = layer(ir).create_graph(like)
        return {name: factory.next_data() for name, factory in factories.to_dict().items()}


@pytest.mark.parametrize(
    ("layer", "reference", "shape"),
    [
        (Linear(3), nn.Linear(5, 3), (5,)),
        (Linear(3), nn.Linear(5, 3), (2, 4, 5)),
        (Linear(3, bias=False), nn.Linear(5, 3, bias=False), (4, 5)),
        (LayerNorm(), nn.LayerNorm(6), (4, 6)),
        (GroupNorm(2), nn.GroupNorm(2, 6), (4, 6)),
        (GroupNorm(3, eps=0.1), nn.GroupNorm(3, 6, eps=0.1), (2, 6, 3, 2)),
        (Conv2D(4, 3), nn.Conv2d(2, 4, 3), (2, 2, 5, 6)),
        (
            Conv2D(4, 3, paddings="same_upper", bias=False),
            nn.Conv2d(2, 4, 3, 1, "same", bias=False),
            (1, 2, 4, 5),
        ),
        (
            Conv2D(4, (3, 2), (2, 1), (1, 2, 1, 2), (1, 2), 2),
            nn.Conv2d(6, 4, (3, 2), (2, 1), (1, 2), (1, 2), 2),
            (2, 6, 7, 5),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_and_gradients_match_torch(layer, reference, shape):
    torch.manual_seed(0)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(shape, requires_grad=True)
    y = reference(x)
    dy = torch.randn_like(y)
    expected = [y.detach(), *torch.autograd.grad(y, [x, *reference.parameters()], dy)]
    if isinstance(layer, Linear):
        expected[2] = expected[2].T

    ir = popxl.Ir()
    with ir.main_graph:
        factories, graph = layer.create_graph(spec(*shape))
        variables = factories.init()
        results = forward_and_backward(graph.bind(variables), graph.autodiff(), *map(popxl.variable, (x, dy)))
        streams = [store(t) for t in results]
    with popxl.Session(ir, "ipu_model") as session:
        session.write_variables_data(layer.torch_mapping(variables, reference))
        outputs = session.run()
    assert outputs[streams[0]].shape == y.shape
    for stream, wanted in zip(streams, expected, strict=True):
        assert_allclose(outputs[stream].squeeze(), wanted.squeeze(), rtol=1e-4, atol=2e-5)


def test_torch_mapping_converts_and_maps_only_the_variables_there_are():
    with popxl.Ir().main_graph:
        variables = Linear(3, bias=False).create_graph(spec(2, dtype=popxl.float16))[0].init()
        biased = Linear(3).create_graph(spec(2))[0].init()
    reference = nn.Linear(2, 3)
    (weight,) = Linear.torch_mapping(variables, reference, popxl.float16).values()
    assert_array_equal(weight, reference.weight.detach().half().numpy().T, strict=True)
    with pytest.raises(ValueError, match="no bias"):
        Linear.torch_mapping(biased, nn.Linear(2, 3, bias=False))


def test_layer_norm_takes_eps_when_it_is_built():
    (y,) = run_module(LayerNorm(), TensorInput(np.float32([[1, 3]])), eps=3.0)
    assert_allclose(y, [[-0.5, 0.5]], rtol=1e-6)


def halves(ir):
    return ir.replica_grouping(group_size=2)


@pytest.mark.parametrize(
    ("layer", "like", "weight", "bias"),
    [
        (lambda ir: Linear(3, replica_grouping=halves(ir)), spec(5), (5, 3), (2, 3)),
        (
            lambda ir: Conv2D(4, 2, groups=2, replica_grouping=halves(ir)),
            spec(1, 6, 3, 3),
            (4, 3, 2, 2),
            (2, 1, 4, 1, 1),
        ),
        (
            lambda ir: Embedding(popxl.float32, 50, 3, 0, halves(ir)),
            spec(2, dtype=popxl.int32),
            (32, 3),
            None,
        ),
    ],
)
def test_seeded_weights_are_the_second_and_later_truncated_normal_draws(layer, like, weight, bias):
    np.random.seed(1)
    draws = [truncnorm.rvs(-2, 2, scale=0.02, size=weight) for _ in range(3)]
    np.random.seed(1)
    values = initial_values(layer, like, replicas=4)
    assert_array_equal(values.pop("weight"), np.float32(draws[1:]), strict=True)
    assert {name: v.tolist() for name, v in values.items()} == (
        {"bias": np.zeros(bias).tolist()} if bias else {}
    )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda ir: LayerNorm(), (6,)),
        (lambda ir: GroupNorm(2, halves(ir)), (4, 6)),
        (lambda ir: LayerNormDistributed(halves(ir)), (2, 6)),
        (lambda ir: LayerNormDistributed(), (8, 6)),
    ],
)
def test_norms_start_as_the_identity(layer, shape):
    values = initial_values(layer, spec(3, 6, dtype=popxl.float16), replicas=8)
    assert list(values) == ["weight", "bias"]
    assert_array_equal(values["weight"], np.ones(shape, np.float16), strict=True)
    assert_array_equal(values["bias"], np.zeros(shape, np.float16), strict=True)


@pytest.mark.parametrize(
    ("layer", "like", "error"),
    [
        (LayerNorm(), spec(2, 3, 4), ValueError),
        (GroupNorm(1), spec(4), ValueError),
        (Conv2D(1, 1), spec(2, 3, 4), AssertionError),
    ],
)
def test_wrong_ranks(layer, like, error):
    with popxl.Ir().main_graph, pytest.raises(error):
        layer.create_graph(like)


def test_vocabulary_shards_are_multiples_of_16():
    sizes = [Embedding.get_vocab_shard_size(*case) for case in [(50, 1), (64, 1), (65, 4), (50257, 8)]]
    assert sizes == [64, 64, 32, 6288]
    assert Embedding.get_offsets(65, 4).tolist() == [0, 32, 64, 96]
    assert Embedding(popxl.float16, 50, 2).offsets.tolist() == [0]


def test_a_sharded_embedding_matches_torch():
    torch.manual_seed(0)
    table, dy = torch.randn(32, 3, requires_grad=True), torch.randn(5, 3)
    tokens = torch.tensor([0, 15, 16, 29, 15])
    expected = nn.functional.embedding(tokens, table)
    expected.backward(dy)

    def build(indices, weight, dy):
        layer = Embedding(popxl.float32, 30, 3, replica_grouping=popxl.gir().replica_grouping(group_size=1))
        assert layer.offsets.tolist() == [0, 16]
        _, graph = layer.create_graph(indices)
        gradient = graph.autodiff(grads_required=graph.args.tensors)
        return forward_and_backward(graph.bind(addons.NamedTensors(weight=weight)), gradient, indices, dy)

    shifted = np.int32([tokens.numpy(), tokens.numpy() - 16])
    y, dw = evaluate(build, shifted, table.detach().numpy().reshape(2, 16, 3), np.stack([dy, dy]), replicas=2)
    assert_array_equal(y.sum(0), expected.detach())
    assert_allclose(dw.reshape(32, 3), table.grad, rtol=1e-6)


def test_distributed_layer_norm_matches_torch_in_each_group():
    torch.manual_seed(0)
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 8), (2, 8), (2, 8)])
    dy = torch.randn(2, 3, 8)
    y = torch.stack([nn.functional.layer_norm(x[g], (8,), w[g], b[g], eps=0.01) for g in range(2)])
    expected = [y, *torch.autograd.grad(y, [x, w, b], dy)]

    def by_replica(t):
        return np.concatenate(np.split(t.detach().numpy(), 2, axis=-1))

    def build(x, w, b, dy):
        _, graph = LayerNormDistributed(popxl.gir().replica_grouping(stride=2)).create_graph(x, eps=0.01)
        return forward_and_backward(
            graph.bind(addons.NamedTensors(weight=w, bias=b)), graph.autodiff(), x, dy
        )

    for actual, wanted in zip(
        evaluate(build, *map(by_replica, (x, w, b, dy)), replicas=4), expected, strict=True
    ):
        assert_allclose(actual, by_replica(wanted), rtol=1e-5, atol=1e-5)
