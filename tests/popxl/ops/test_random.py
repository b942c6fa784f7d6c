from functools import partial

import numpy as np
import pytest
from popxl.ops.random_seed import create_random_seed
from scipy import stats

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate, gradients

SEED = np.uint32([3, 4])
COUNT = 2**16


@pytest.mark.parametrize("dtype", [popxl.float32, popxl.float16], ids=str)
def test_distributions(dtype):
    def build(seed):
        return ops.random_uniform(seed, (COUNT,), -1, 3, dtype), ops.random_normal(
            seed, [256, 256], 2, 3, dtype
        )

    uniform, normal = evaluate(build, np.uint32([0, 0]))
    assert uniform.dtype == normal.dtype == dtype.as_numpy()
    assert -1 <= uniform.min() < uniform.max() <= 3
    assert stats.kstest(uniform.astype(np.float64), stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(normal.astype(np.float64).ravel(), stats.norm(2, 3).cdf).pvalue > 0.001


def test_draws_depend_on_both_words_and_not_on_the_replica():
    seeds = np.uint32([[0, 0], [0, 1], [1, 0], [1, 1], [2, 2], [2**31, 0], [0, 2**31], [0, 0]])
    draws = evaluate(lambda seed: ops.random_uniform(seed, (COUNT,)), seeds, replicas=len(seeds))
    np.testing.assert_array_equal(draws[0], draws[-1])
    shifted = [np.roll(draw, lag) for draw in draws[:-1] for lag in (0, 1, 2, 256)]
    assert abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 5 / np.sqrt(COUNT)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dropout_and_its_gradient_share_one_mask(dtype):
    x, dy = np.random.default_rng(0).uniform(1, 2, (2, COUNT)).astype(dtype)
    dropout = partial(ops.dropout, p=0.3)
    y = evaluate(dropout, x, SEED)
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.007)
    np.testing.assert_array_equal(y, x * (1 / 0.7) * (y != 0), strict=True)
    np.testing.assert_array_equal(gradients(dropout, [x, SEED], [dy], wrt=[0])[0], dy * (1 / 0.7) * (y != 0))


def test_the_gradient_of_dropout_saves_only_the_seed():
    with popxl.Ir().main_graph as main:
        graph = main.ir.create_graph(ops.dropout, popxl.variable([1, 2]), popxl.variable(SEED), 0.5)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    assert info.inputs == (*graph.outputs, graph.inputs[1])


def test_dropping_nothing_or_everything():
    x = np.float32([1, np.inf, -3])
    found = evaluate(lambda t, seed: [ops.dropout(t, seed, p) for p in (0, 1)], x, SEED)
    np.testing.assert_array_equal(found, [x, [0, 0, 0]])


def test_a_shaped_mask_is_broadcast():
    x = np.random.default_rng(0).uniform(1, 2, (3, 2000, 2)).astype(np.float32)
    dropout = partial(ops.shaped_dropout, shape=(2000, 1), ratio=0.6)
    y = evaluate(dropout, x, SEED)
    kept = y[0, :, :1] != 0
    assert kept.mean() == pytest.approx(0.4, abs=0.04)
    np.testing.assert_array_equal(y, x * (1 / (1 - 0.6)) * kept)
    np.testing.assert_array_equal(gradients(dropout, [x, SEED], [x], wrt=[0])[0], y)


def test_split_seeds():
    def build(seed):
        third = create_random_seed(seed, popxl.constant(2, popxl.uint32))
        return *ops.split_random_seed(seed), third, *ops.split_random_seed(seed, 4)

    parents = np.uint32([[0, 0], [0, 1], [1, 0]])
    found = np.array(evaluate(build, parents, replicas=3))
    np.testing.assert_array_equal(found[:3], found[3:6])
    assert (found[..., 0] == parents[:, 0]).all()
    assert len({*found[3:, :, 1].ravel(), 0, 1}) == 4 * 3 + 2


def test_splitting_adds_a_constant_and_a_seed_for_each():
    with popxl.Ir().main_graph as graph:
        assert isinstance(ops.split_random_seed(popxl.variable(SEED), 3), tuple)
    assert (len(graph.tensors), len(graph.constants)) == (7, 3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda seed: ops.split_random_seed(popxl.constant([1, 2])), ValueError, "uint32"),
        (lambda seed: ops.split_random_seed(ops.reshape(seed, (1, 2))), ValueError, "shape"),
        (lambda seed: create_random_seed(seed, popxl.constant(1)), popart_exception, "modifier"),
        (lambda seed: create_random_seed(seed, seed), popart_exception, "modifier"),
        (lambda seed: ops.shaped_dropout(seed, seed, (3,), 0.5), popart_exception, "broadcast"),
        (lambda seed: ops.shaped_dropout(seed, seed, (2, 2), 0.5), popart_exception, "broadcast"),
    ],
)
def test_errors(build, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        build(popxl.variable(SEED))
