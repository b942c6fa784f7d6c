import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl_addons.layers.linear_fp8 import LinearFP8
from tests.harness import evaluate

E4M3, E5M2 = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz
RNG = np.random.default_rng(0)


def run(layer, x, dy, *weights):
    """The output, the saved tensors and the gradients."""

    def build(x, dy, *weights):
        _, graph = layer.create_graph(x)
        backward = graph.autodiff()
        site = graph.call_with_info(x, *weights)
        return *site.outputs, *backward.call(dy, args=backward.grad_graph_info.inputs_dict(site))

    results = evaluate(build, x, dy, *weights)
    return results[0], results[1:5], results[5:]


def amax_scale(a, dtype):
    return int(min(np.floor(np.log2(float(ml_dtypes.finfo(dtype).max) / float(np.abs(a).max()))), 31))


def mse_scale(a, dtype):
    return popxl.fp8_utils.host_fp8_mse_scale(a, popxl.float8_143 if dtype is E4M3 else popxl.float8_152)[1]


def rounded(a, dtype, scale):
    return (a.astype(float) * 2.0**scale).astype(dtype).astype(float) / 2.0**scale


def one_binade(shape, low, dtype):
    return (RNG.uniform(low, 1.9 * low, shape) * RNG.choice([-1, 1], shape)).astype(dtype)


@pytest.mark.parametrize(
    ("metric", "measure", "dtype", "rows", "gradient_size"),
    [
        ("amax", amax_scale, "float32", (4,), 1),
        ("amax", amax_scale, "float16", (2, 3), 1),
        ("amax", amax_scale, "float32", (), 2**-12),
        ("mse", mse_scale, "float16", (4,), 1),
        ("manual_scale", lambda *_: 2, "float32", (4,), 1),
    ],
)
def test_products_are_those_of_the_rounded_operands(metric, measure, dtype, rows, gradient_size):
    x, w, b = one_binade((*rows, 8), 2, dtype), one_binade((8, 5), 1 / 32, dtype), one_binade(5, 1, dtype)
    dy = one_binade((*rows, 5), gradient_size, dtype)
    y, saved, (dx, dw, db) = run(LinearFP8(5, scale_metric=metric, scale=2), x, dy, w, b)

    sx, sw = measure(x, E4M3), measure(w, E4M3)
    x8, w8, dy8 = rounded(x, E4M3, sx), rounded(w, E4M3, sw), rounded(dy, E5M2, measure(dy, E5M2) - 3)
    assert (saved[0], saved[2]) == (sw, sx)
    np.testing.assert_array_equal(saved[1].view(E4M3).astype(float), w8 * 2.0**sw)
    np.testing.assert_array_equal(saved[3].view(E4M3).astype(float), x8 * 2.0**sx)
    assert [a.dtype for a in (y, dx, dw, db)] == [dtype, "float16", "float16", dtype]
    np.testing.assert_allclose(y, x8 @ w8 + b, atol=2e-3)
    np.testing.assert_allclose(dx, dy8 @ w8.T, rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(dw, x8.reshape(-1, 8).T @ dy8.reshape(-1, 5), rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(db, dy.reshape(-1, 5).sum(axis=0, dtype=float), rtol=1e-3)


def test_an_input_and_a_gradient_of_zeros_give_zeros():
    zeros = np.zeros((2, 3), "float32")
    y, _, gradients = run(LinearFP8(3, bias=False), zeros, zeros, np.full((3, 3), 0.02, "float32"))
    assert len(gradients) == 2
    assert not any(a.any() for a in (y, *gradients))


def test_a_training_step_is_close_to_torch():
    torch.manual_seed(0)
    peer, x, dy = torch.nn.Linear(16, 4), torch.randn(8, 16), torch.randn(8, 4)
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        factories, graph = LinearFP8(4).create_graph(popxl.constant(x))
        variables, backward = factories.init(), graph.autodiff()
        site = graph.bind(variables).call_with_info(popxl.constant(x))
        _, dw, db = backward.call(popxl.constant(dy), args=backward.grad_graph_info.inputs_dict(site))
        ops.scaled_add_(variables.weight, dw, b=-0.1)
        ops.scaled_add_(variables.bias, db, b=-0.1)
    session = popxl.Session(ir)
    session.write_variables_data(LinearFP8.torch_mapping(variables, peer))
    with session:
        session.run()
    peer(x).backward(dy)
    torch.optim.SGD(peer.parameters(), 0.1).step()
    np.testing.assert_allclose(session.get_tensor_data(variables.weight), peer.weight.detach().T, atol=0.08)
    np.testing.assert_allclose(session.get_tensor_data(variables.bias), peer.bias.detach(), atol=1e-6)


def test_an_unknown_metric_and_inlining_are_refused():
    with pytest.raises(ValueError, match="scale_metric"):
        LinearFP8(4, scale_metric="median")
    with popxl.Ir().main_graph, pytest.raises(Exception, match="`build_grad` has been implemented"):
        LinearFP8(4)(popxl.constant([[1.0]]))
