from functools import partial

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate, gradients


@pytest.mark.parametrize(
    ("dtype", "floor", "divisor"), [("float32", 1e-7, 1e-10), ("float16", 6.104e-5, 6.104e-5)]
)
def test_a_probability_of_zero_has_a_finite_loss_and_gradient(dtype, floor, divisor):
    arrays = [np.array([[0, 1]], dtype), np.int32([0])]
    np.testing.assert_allclose(evaluate(ops.nll_loss, *arrays), -np.log(floor), rtol=1e-3)
    (found,) = gradients(ops.nll_loss, arrays, [np.array(1, dtype)], wrt=[0])
    np.testing.assert_allclose(found, [[-1 / divisor, 0]], rtol=1e-3)


def test_ignoring_every_label_gives_zeros():
    def build(probs, labels):
        return ops.nll_loss(probs, labels, -1), *ops.nll_loss_with_softmax_grad(
            probs, labels, ignore_index=-1
        )

    found = evaluate(build, np.full((2, 3), np.nan, np.float32), np.full(2, 2**32 - 1, np.uint32))
    assert [np.count_nonzero(y) for y in found] == [0, 0, 0]


def test_a_float32_loss_grad_scales_only_the_float16_gradient():
    fused = partial(ops.nll_loss_with_softmax_grad, loss_grad=2**17)
    loss, dx = evaluate(fused, np.float16([[0.25, 0.75]] * 4), np.int32([0] * 4))
    assert loss == np.float16(np.log(4))
    np.testing.assert_array_equal(dx, np.float16([[-24576, 24576]] * 4), strict=True)


def test_the_fused_loss_checks_nothing_and_adds_one_constant():
    with popxl.Ir().main_graph as graph:
        ops.nll_loss_with_softmax_grad(popxl.variable(np.ones((2, 2))), popxl.variable(np.ones((2, 2))))
    assert (len(graph.tensors), len(graph.constants)) == (5, 1)


@pytest.mark.parametrize(
    ("probs", "labels", "reduction", "error", "message"),
    [
        (1.0, 0, "mean", popart_exception, "need labels of shape"),
        ([[1.0]], [[0]], "mean", popart_exception, "need labels of shape"),
        ([[1.0]], [0.0], "mean", popart_exception, "integers"),
        ([[1.0]], [0], "max", ValueError, "reduction"),
    ],
)
def test_errors(probs, labels, reduction, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        ops.nll_loss(popxl.constant(probs), popxl.constant(labels), reduction=reduction)
