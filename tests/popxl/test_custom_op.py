import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.errors import popart_exception
from popxl.extend import custom_op
from tests.harness import evaluate, gradients, load, op_types, run, store

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
DY = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)


@custom_op
def leaky_relu(x, slope=0.01):
    """Leaks."""
    return jnp.where(x > 0, x, slope * x)


@custom_op
def rotary(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def test_leaky_relu_and_its_gradient_match_torch():
    x = torch.tensor(X, requires_grad=True)
    y = torch.nn.functional.leaky_relu(x, 0.2)
    y.backward(torch.tensor(DY))
    np.testing.assert_allclose(evaluate(lambda t: leaky_relu(t, slope=0.2), X), y.detach())
    np.testing.assert_allclose(gradients(lambda t: leaky_relu(t, 0.2), [X], [DY])[0], x.grad)


def test_rotary_is_a_complex_rotation_whose_gradient_turns_back():
    angles = np.arange(6, dtype=np.float32).reshape(3, 2)

    def turned(x, sign):
        z = (x[:, :2] + 1j * x[:, 2:]) * np.exp(sign * 1j * angles)
        return np.concatenate([z.real, z.imag], axis=1)

    arrays = [X, np.cos(angles), np.sin(angles)]
    value = evaluate(lambda x, cos, sin: rotary(sin=sin, x=x, cos=cos), *arrays)
    np.testing.assert_allclose(value, turned(X, 1), atol=1e-6)
    np.testing.assert_allclose(gradients(rotary, arrays, [DY], wrt=[0])[0], turned(DY, -1), atol=1e-6)


def test_in_a_call_in_a_loop_on_replicas():
    def build(x):
        inner = popxl.gir().create_graph(leaky_relu, x, slope=0.5)
        return ops.repeat(popxl.gir().create_graph(lambda t: ops.call(inner, t), x), 3, x)[0]

    np.testing.assert_allclose(evaluate(build, X, replicas=3), np.where(X > 0, X, X / 8))
    (dx,) = gradients(leaky_relu, [X], [DY], replicas=3)
    np.testing.assert_allclose(dx, np.where(X > 0, DY, DY / 100), rtol=1e-6)


def test_a_given_gradient_replaces_the_derived_one():
    @custom_op(grad=lambda dy, x, step, *, gain: (gain * dy, None))
    def snap(x, step, *, gain):
        return jnp.round(x / step) * step

    (dx,) = gradients(lambda x, step: snap(x, step, gain=3), [X, np.array(0.5, np.float32)], [DY], wrt=[0])
    np.testing.assert_allclose(dx, 3 * DY)


@pytest.mark.parametrize("grad", [None, lambda dys, xs: [dys[0], dys[0] + dys[1]]])
def test_several_operands_and_results_of_which_one_has_no_gradient(grad):
    both = custom_op(lambda xs: (xs[0] + xs[1], xs[1]), grad=grad)
    for gradient in gradients(lambda a, b: both([a, b])[0], [X, X], [DY]):
        np.testing.assert_array_equal(gradient, DY)


def test_integer_operands_and_results():
    pick = custom_op(lambda x, rows: (x[rows], jnp.argmax(x, axis=1)))
    rows = np.array([2, 2, 0], np.int32)
    picked, best = evaluate(pick, X, rows)
    np.testing.assert_array_equal(picked, X[rows])
    assert best.dtype == np.int32 and best.tolist() == X.argmax(axis=1).tolist()
    (dx,) = gradients(lambda x, r: pick(x, r)[0], [X, rows], [DY], wrt=[0])
    np.testing.assert_allclose(dx, [DY[2], np.zeros(4), DY[0] + DY[1]])


def test_float64_stays_float64():
    x = np.array([-1e-60, 1 + 1e-12])
    np.testing.assert_array_equal(evaluate(lambda t: leaky_relu(t, 0.5), x), [-5e-61, 1 + 1e-12])


def test_a_given_shape_and_name_and_a_parameter_called_name():
    @custom_op(shape=lambda x, name: popxl.TensorSpec(x.shape[:1], popxl.float16), name="Fold")
    def fold(x, name):
        return getattr(jnp, name)(x, axis=1)

    def build(x):
        y = fold(x, name="max")
        assert op_types(popxl.gcg())[-1] == "Fold"
        return y

    result = evaluate(build, X)
    assert result.dtype == np.float16
    np.testing.assert_array_equal(result, X.max(axis=1).astype(np.float16))
    assert (leaky_relu.__name__, leaky_relu.__doc__) == ("leaky_relu", "Leaks.")


def test_an_array_argument_is_fixed_when_the_op_is_added():
    def build(x):
        slope = np.full(4, 2, np.float32)
        y = leaky_relu(x, slope)
        slope[:] = 0
        return y

    np.testing.assert_array_equal(evaluate(build, X), np.where(X > 0, X, 2 * X))


@pytest.mark.parametrize("shape", [None, lambda x: x.spec])
def test_what_the_function_closes_over_is_fixed_when_the_op_is_added(shape):
    def build(x):
        offsets, results = np.zeros(4, np.float32), []
        for gain in (2, 3):
            offsets[:] = 10 * gain
            results.append(custom_op(lambda t: gain * t + offsets, shape=shape)(x))  # noqa: B023
        offsets[:] = 0
        return results

    np.testing.assert_allclose(evaluate(build, X), [2 * X + 20, 3 * X + 30], rtol=1e-6)


def test_64_bits_within_an_op_or_only_around_it():
    with jax.enable_x64(True):
        tiny = custom_op(lambda x: ((x.astype(jnp.float64) + 1e9) - 1e9).astype(jnp.float32) * 1)
        ir = popxl.Ir()
        with ir.main_graph:
            result = store(tiny(popxl.variable(X)))
    np.testing.assert_allclose(run(ir)[0][result], X, atol=1e-6)
    pick = custom_op(lambda x: x[jnp.argmax(x[:, 0])] * 2)
    row, _ = evaluate(lambda x, wide: (pick(x), wide), X, np.ones(1))
    np.testing.assert_array_equal(row, 2 * X[X[:, 0].argmax()])


def test_a_function_of_jax_itself():
    np.testing.assert_allclose(evaluate(custom_op(jax.nn.softplus), X), np.log1p(np.exp(X)), rtol=1e-5)


def test_the_cache_tells_two_functions_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    for function, expected in ((lambda x: x + 1, X + 1), (lambda x: x * 2, X * 2)):
        ir = popxl.Ir()
        with ir.main_graph:
            source, x = load(X.shape)
            result = store(custom_op(function)(x))
        with popxl.Session(ir, "ipu_hw") as session:
            np.testing.assert_array_equal(session.run({source: X})[result], expected)


@pytest.mark.parametrize(
    ("op", "error", "fragment"),
    [
        (custom_op(lambda x: x @ x), TypeError, "contracting"),
        (custom_op(lambda x: x, shape=lambda x: x.shape), TypeError, "must return a popxl.TensorSpec"),
        (custom_op(lambda x: x.T, shape=lambda x: x.spec), popart_exception, r"shape \(4, 3\)"),
        (custom_op(lambda x: (x, x), shape=lambda x: x.spec), popart_exception, "returns 2 arrays"),
        (custom_op(lambda x: x, grad=lambda dy, x: (dy, dy)), popart_exception, "but it returns 2"),
    ],
)
def test_mistakes_are_reported_with_the_op(op, error, fragment):
    with pytest.raises(error, match=rf"(?s){fragment}.*float32 \(3, 4\)\), at \w+\.py:\d+"):
        gradients(op, [X], [DY])
