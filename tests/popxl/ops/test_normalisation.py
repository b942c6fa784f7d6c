import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate, gradients


@pytest.mark.parametrize(
    "x",
    [np.float32([[29997, 29999, 30001, 30003]]), np.float16([[-60000, -20000, 20000, 60000]])],
    ids=["large mean", "large spread"],
)
def test_statistics_neither_cancel_nor_overflow(x):
    arrays = [x, np.ones(4, x.dtype), np.zeros(4, x.dtype)]
    tolerance = 1e-4 if x.dtype == np.float32 else 1e-3
    found = evaluate(ops.layer_norm, *arrays)
    np.testing.assert_allclose(found, [[-1.3416, -0.4472, 0.4472, 1.3416]], atol=tolerance)

    dy = np.array([[1000, 0, -2000, 500]], x.dtype)
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    F.layer_norm(exact, (4,)).backward(torch.tensor(dy).double())
    (dx,) = gradients(ops.layer_norm, arrays, [dy], wrt=[0])
    np.testing.assert_allclose(dx, exact.grad.numpy(), rtol=tolerance)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("width", [2, 41, 768])
def test_a_block_with_no_spread_gives_the_bias(dtype, width):
    x = np.array([[2.5], [0.1], [1000], [-31415.9]], dtype).repeat(width, 1)
    bias = np.arange(width, dtype=dtype)
    np.testing.assert_array_equal(evaluate(ops.layer_norm, x, np.full(width, 3, dtype), bias), [bias] * 4)


def test_the_statistics_are_tensors_that_autodiff_saves():
    with popxl.Ir().main_graph as main:
        x, parameter = ops.init((3, 4, 5), popxl.float16), ops.init((4,), popxl.float16)
        graph = main.ir.create_graph(ops.group_norm, x, parameter, parameter, 2)
    assert len(graph.tensors) == 6
    popxl.transforms.autodiff(graph)
    assert [t.shape for t in graph.outputs] == [(3, 4, 5), (6,), (6,)]


def test_a_graph_whose_statistics_became_outputs_can_be_differentiated_again():
    x, weight, dy = np.random.default_rng(0).standard_normal((3, 2, 4), np.float32)

    def through_a_differentiated_graph(t, w):
        inner = t.ir.create_graph(ops.layer_norm, t, w, w)
        popxl.transforms.autodiff(inner)
        return ops.call(inner, t, w, w)[0]

    exact = torch.tensor(x, requires_grad=True)
    (F.layer_norm(exact, (4,), torch.tensor(weight[0]))).backward(torch.tensor(dy))
    (dx,) = gradients(through_a_differentiated_graph, [x, weight[0]], [dy], wrt=[0])
    np.testing.assert_allclose(dx, exact.grad.numpy(), atol=1e-5)


@pytest.mark.parametrize(("channels", "groups", "message"), [(5, 1, "4 channels"), (4, 3, "3 equal groups")])
def test_shapes_of_group_norm_are_checked_when_compiling(channels, groups, message):
    with popxl.Ir().main_graph as graph:
        parameter = ops.init((channels,), popxl.float32)
        ops.group_norm(ops.init((2, 4, 5), popxl.float32), parameter, parameter, groups)
    with pytest.raises(popart_exception, match=message):
        popxl.Session(graph.ir)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3), "rank 3"), ((2, 4, 3), "one entry a channel"), ((2, 3, 4), "has no gradient")],
)
def test_batch_norm_errors(shape, message):
    with popxl.Ir().main_graph as main, pytest.raises(popart_exception, match=message):
        inputs = [ops.init(shape, popxl.float16), *[ops.init((3,), popxl.float32)] * 4]
        popxl.transforms.autodiff(main.ir.create_graph(ops.batch_norm_inference, *inputs))


def test_a_constant_row_gives_the_bias_however_large_it_is():
    x = np.float32(2.0 ** np.arange(0, 100, 9)[:, None] * np.arange(1, 30)).reshape(-1, 1).repeat(41, 1)
    y = evaluate(ops.layer_norm, x, np.ones(41, np.float32), np.full(41, 0.5, np.float32))
    np.testing.assert_array_equal(y, 0.5)
