"""`abele.to_jax`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abele
import popxl
import popxl_addons as addons
from popxl import ops
from popxl.extend import custom_op, elementwise
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce_identical_inputs
from tests.harness import run
from tests.popxl.ops import table

VECTOR = popxl.TensorSpec((3,), popxl.float32)
# These are tested where they have no derivative, and JAX has other conventions there.
KINKED = ("abs", "pow-zeros")
X = np.float32([0.25, 1.5, -2.75])


class Perceptron(addons.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = Linear(64), Linear(2, bias=False)

    def build(self, x, scale=1.0):
        return self.output(ops.relu_(self.hidden(x))) * scale


def perceptron(p, x):
    return jax.nn.relu(x @ p["hidden"]["weight"] + p["hidden"]["bias"]) @ p["output"]["weight"] * 3


def test_a_module_is_jitted_differentiated_mapped_and_trained():
    # Large enough for a Session to call a native kernel, which JAX cannot differentiate.
    batches = np.random.default_rng(0).normal(size=(2, 32, 64)).astype("float32")
    function, parameters = abele.to_jax(Perceptron(), batches[0], scale=3.0)

    def trained(model):
        gradients = jax.grad(lambda p: jnp.square(jax.vmap(model, (None, 0))(p, batches) - 1).mean())(
            parameters
        )
        optimiser = optax.sgd(0.5)
        return optax.apply_updates(parameters, optimiser.update(gradients, optimiser.init(parameters))[0])

    found, expected = (jax.jit(partial(trained, model))() for model in (function, perceptron))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), found, expected)
    with pytest.raises(abele.AbeleError, match=r"x has the shape \(64,\)"):
        function(parameters, batches[0, 0])
    with pytest.raises(abele.AbeleError, match="no hidden.weight"):
        function({}, batches[0])


def test_built_graphs(ir):
    np.random.seed(0)
    factories, graph = Linear(2).create_graph(VECTOR)
    variables = factories.init("layer")
    first = variables.weight._data.copy()
    ops.add_(variables.weight, popxl.constant(1.0))
    run(ir)
    function, parameters = abele.to_jax(graph.bind(variables))
    np.testing.assert_allclose(function(parameters, X), X @ (first + 1), rtol=1e-6)
    assert abele.to_jax(graph)[1]["weight"].std() > 0
    function, parameters = abele.to_jax(graph.graph)
    np.testing.assert_allclose(function(parameters, X, first, np.ones(2)), X @ first + 1, rtol=1e-6)
    np.random.seed(0)
    np.testing.assert_array_equal(abele.to_jax(Linear(2), VECTOR)[1]["weight"], first)


class Reversing(addons.Module):
    def build(self, x):
        self.aux["x"] = x
        return x * self.add_variable_input("w", partial(np.ones, 3), x.dtype)

    def build_grad(self, dy):
        self.var_grad["w"] = dy * self.aux["x"]
        return -dy


class Outer(addons.Module):
    def build(self, x):
        return self.call_module(Reversing(), "inner")(x * 2)[0]


def cubed(x):
    body = popxl.gir().create_graph(lambda y, x: y * x, x, x)
    return ops.repeat(body, 2, x, x)[0]


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (Reversing(), [-1, -1, -1]),
        (Outer(), [-2, -2, -2]),
        (lambda x: x * x.detach(), X),
        (lambda x: ops.relu(x - 1.5), [0, 0, 0]),
        (replicated_all_reduce_identical_inputs, [1, 1, 1]),
        (cubed, 3 * X**2),
        (custom_op(lambda x: jnp.round(x), grad=lambda dy, x: dy * x), X),
        (lambda x: elementwise("Round", jnp.round, grad=lambda op, dy: dy)(x), [1, 1, 1]),
    ],
)
def test_gradients_are_the_authors(module, expected):
    function, parameters = abele.to_jax(module, VECTOR)
    to_parameters, to_x = jax.grad(lambda p, x: function(p, x).sum(), (0, 1))(parameters, X)
    np.testing.assert_array_equal(to_x, expected)
    for gradient in jax.tree.leaves(to_parameters):
        np.testing.assert_array_equal(gradient, -X * expected)


def test_a_stray_label_gives_nan():
    function, _ = abele.to_jax(addons.cross_entropy, X[None], np.int32([0]))
    assert np.isnan([function({}, X[None], np.int32([label])) for label in (2, 3)]).tolist() == [False, True]


def changing(x: popxl.TensorByRef):
    x += 1


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda x: ops.print_tensor(x), "prints"),
        (lambda x: ops.host_load(popxl.h2d_stream(x.shape, x.dtype)), "loads from a stream"),
        (changing, "cannot change its input x"),
    ],
)
def test_side_effects_are_refused_by_their_line(module, message):
    with pytest.raises(abele.AbeleError, match=rf"{message}(?s:.*)test_modules.py:\d+"):
        abele.to_jax(module, VECTOR)


@pytest.mark.manual
@pytest.mark.parametrize(
    "case", [case for case in table.all_cases() if case.wrt and str(case) not in KINKED], ids=str
)
def test_the_gradient_of_every_op_matches_torch(case, monkeypatch):
    def gradients(build, arrays, dys, wrt):
        function, _ = abele.to_jax(lambda *xs: build(*xs), *arrays)

        def total(*xs):
            return sum((y * dy).sum() for y, dy in zip(jax.tree.leaves(function({}, *xs)), dys, strict=False))

        return [np.asarray(gradient) for gradient in jax.jit(jax.grad(total, tuple(wrt)))(*arrays)]

    monkeypatch.setattr(table, "gradients", gradients)
    table.assert_gradients_match(case, case.dtypes[0])
