"""Where gradients are a matter of convention: ties, bounds, what is saved, and where they stop."""

import numpy as np
import pytest

import popxl
from popart import popart_exception
from popxl import ops
from popxl.transforms import autodiff
from tests.harness import gradients
from tests.popxl.ops.building import ones


def largest_of_two_halves(t):
    return ops.scatter_reduce(t, popxl.constant([0, 0, 1, 1]), "max", axis_size=2)


def largest_with_initial_values(t):
    return ops.scatter_reduce(t[:2], popxl.constant([0, 1]), "max", t[2:])


@pytest.mark.parametrize(
    ("function", "x", "dy", "expected"),
    [
        (ops.max, [3, 1, 3], 2, [2, 0, 2]),
        (ops.min, [1, 1, 3], 2, [2, 2, 0]),
        (lambda t: ops.maximum(t[0], t[1], t[2]), [3, 1, 3], 2, [2, 0, 2]),
        (largest_of_two_halves, [5, 5, -2, -1], [2, 3], [2, 2, 0, 3]),
        (largest_with_initial_values, [5, 1, 5, 4], [2, 3], [2, 0, 2, 3]),
        (lambda t: ops.clip(t, 0, 2), [-1, 0, 1, 2, 3], [2] * 5, [0, 0, 2, 0, 0]),
        (ops.l1, [-2, 0, 2], 3, [-3, 0, 3]),
        (ops.l2, [0, 0], 1, [np.nan, np.nan]),
        (lambda t: ops.fmod(t[0], t[1]), [7, 2], 3, [3, 0]),
    ],
)
def test_conventions(function, x, dy, expected):
    (dx,) = gradients(function, [np.float32(x)], [np.array(dy, np.float32)])
    np.testing.assert_array_equal(dx, expected)


def test_one_of_tied_medians_gets_the_gradient():
    (dx,) = gradients(ops.median, [np.float32([2, 2, 2, 9])], [np.array(5, np.float32)])
    assert sorted(dx[:3]) == [0, 0, 5]
    assert dx[3] == 0


def test_a_frequent_index_accumulates_beyond_the_precision_of_float16():
    table, indices = np.zeros(2, np.float16), np.zeros(4096, np.int32)
    (dx,) = gradients(ops.gather, [table, indices], [np.ones(4096, np.float16)], wrt=[0])
    np.testing.assert_array_equal(dx, [4096, 0])


def test_a_corner_of_the_data_has_no_gradient():
    def corner(data, indices):
        return ops.scatter_reduce(data, indices, "sum", axis_size=2, enable_index_broadcast=False)

    with pytest.raises(popart_exception, match="a gradient needs indices of shape"):
        gradients(corner, [np.ones(3, np.float32), np.int32([0, 1])], [np.ones(2, np.float32)], wrt=[0])


def differentiated(function):
    forward = popxl.gir().create_graph(lambda t, u: function(t, u), ones(2, 2), ones(2, 2))
    return autodiff(forward, grads_required=forward.inputs[:1])


@pytest.mark.usefixtures("in_main_graph")
class TestGradientGraphs:
    def test_shape_ops_and_sums_need_no_forward_value(self):
        def function(t, u):
            joined = ops.concat([-t.T[::-1], ops.split(t + u, 2)[0]]).reshape((1, 6))
            return ops.mean(ops.sum(ops.subsample(ops.squeeze(joined), 2), []))

        assert len(differentiated(function).graph.inputs) == 1

    @pytest.mark.parametrize("op", [ops.mul, ops.div, ops.pow])
    def test_products_save_both_operands_and_the_result(self, op):
        info = differentiated(lambda t, u: op(t, u) + u)
        assert (len(info.forward_graph.outputs), len(info.graph.inputs)) == (2, 4)

    @pytest.mark.parametrize(
        "blocker",
        [
            ops.detach,
            ops.detach_,
            ops.flatten_,
            ops.transpose_,
            ops.lamb_square,
            lambda t: ops.scaled_add(t, t),
            lambda t: ops.increment_mod(t, 1, 2),
            lambda t: ops.cast(ops.argmax(t), t.dtype),
            lambda t: ops.cast(ops.isnan(t), t.dtype),
            lambda t: ops.cast(ops.greater(t, t), t.dtype),
            lambda t: ops.cast(ops.histogram(t, [0], False), t.dtype),
        ],
    )
    def test_gradients_stop(self, blocker):
        with pytest.raises(popart_exception, match="No gradient reaches t"):
            differentiated(lambda t, u: ops.sum(blocker(t)) + u)

    @pytest.mark.parametrize("op", [lambda t, u: ops.slice_(t, 1), ops.equal, ops.greater, ops.logical_or])
    def test_a_gradient_must_not_reach(self, op):
        with pytest.raises(popart_exception, match="has no gradient"):
            differentiated(op)

    @pytest.mark.parametrize("op", [ops.add_, ops.scaled_add_, lambda t, u: ops.relu_(t)])
    def test_modifiers_are_refused(self, op):
        with pytest.raises(popart_exception, match="inplace modifying ops"):
            differentiated(op)
