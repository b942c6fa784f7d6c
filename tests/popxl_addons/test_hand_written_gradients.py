import re
import warnings
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popart
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import Module
from tests.harness import evaluate, graph_count
from tests.popxl_addons.building import DY, SPEC, Affine, B, W, X, forward_and_backward, module_of


class Manual(Module):
    """An affine layer whose gradients are `gain` times the true ones, to show which were used."""

    gain = 10

    def build(self, x):
        w = self.add_variable_input("w", partial(np.copy, W))
        y = x @ w + self.add_variable_input("b", partial(np.copy, B))
        self.aux["y"], self.aux["w"], self.aux["x"], self.aux["gain"] = y, w, x, self.gain
        return y

    def build_grad(self, dy):
        dy = dy * self.aux["gain"]
        self.var_grad["b"] = ops.sum(dy, 0)
        self.var_grad["w"] = (dy.T @ self.aux["x"]).T
        assert "x" in self.aux and "w" in self.var_grad and self.aux["x"] is self.aux["x"]
        return dy @ self.aux["w"].T


def with_gradient(build_grad):
    return type("Custom", (Manual,), {"build_grad": build_grad})()


def described(connections):
    return [(c.fwd_tensor, c.connection_type.name) for c in connections]


def run(module, x=X, dy=DY, **options):
    def build(x, dy):
        factories, graph = module.create_graph(x)
        return forward_and_backward(graph.bind(factories.init()), graph.autodiff(**options), x, dy)

    return evaluate(build, x, dy)


def assert_affine(results, gain):
    expected = [X @ W + B, gain * DY @ W.T, gain * X.T @ DY, gain * DY.sum(0)]
    for actual, wanted in zip(results, expected, strict=True):
        assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("method", "gain"), [("auto", 10), ("build_grad", 10), ("autodiff", 1)])
def test_each_method(method, gain):
    assert_affine(run(Manual(), method=method), gain)


def test_a_hand_written_product_equals_the_automatic_one_bit_for_bit():
    x, dy = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(np.float32)
    module = Manual()
    module.gain = 1
    for manual, automatic in zip(run(module, x, dy), run(Affine(), x, dy), strict=True):
        assert_array_equal(manual, automatic)


def test_connections_describe_the_real_inputs_and_outputs(ir):
    def build_grad(self, dy):
        self.var_grad["w"], self.var_grad["b"] = self.aux["x"], ops.sum(dy, 0)
        return ops.cast(self.aux["y"], popxl.float16)

    module = with_gradient(build_grad)
    _, graph = module.create_graph(SPEC)
    (x, w, b), (y,) = graph.graph.inputs, graph.graph.outputs
    assert "x" not in module.aux
    info = graph.autodiff(grads_required=[b, x]).grad_graph_info
    assert graph_count() == 3 and graph.graph.outputs == (y, y, w, x)
    assert [t.name for t in info.graph.inputs] == ["dy", "x", "y"]
    assert described(info.expected_inputs) == [(y, "FwdGrad"), (x, "Fwd"), (y, "Fwd")]
    assert described(info.expected_outputs) == [(x, "FwdGrad"), (b, "FwdGrad")]
    assert [t.shape for t in info.graph.outputs] == [(2, 2), (2,)]


def test_the_variables_of_children_have_dotted_names():
    class Parent(Module):
        def build(self, x):
            self.child = Affine()
            return self.child(x)

        def build_grad(self, dy):
            self.var_grad["child.w"], self.var_grad["child.b"] = dy * 2, dy[0]
            return [dy]

    _, dx, dw, db = run(Parent())
    assert (dx.tolist(), dw.tolist(), db.tolist()) == (DY.tolist(), (2 * DY).tolist(), DY[0].tolist())


def test_constructor_errors():
    with pytest.raises(ValueError, match="You cannot use graph caching if you have implemented `build_grad`"):
        Manual(cache=True)
    with pytest.raises(ValueError, match="grad_inlining_error should be one of"):
        Manual(grad_inlining_error="loud")
    assert Manual().implements_grad_graph and not Affine().implements_grad_graph


def test_inlining(ir):
    message = "`build_grad` has been implemented"
    module = Manual()
    module.create_graph(SPEC)
    with pytest.raises(Exception, match=message):
        module(popxl.constant(X))
    with pytest.warns(UserWarning, match=message):
        ir.create_graph(Manual(grad_inlining_error="warning"), SPEC)
    with warnings.catch_warnings(action="error"):
        ir.create_graph(Manual(grad_inlining_error="none"), SPEC)


def assert_closed(module):
    with pytest.raises(Exception, match="get items within the `build_graph` method"):
        module.aux["x"]
    with pytest.raises(Exception, match=" within the `build_graph` method"):
        module.var_grad["w"]
    with pytest.raises(Exception, match=" within the `build_graph` method"):
        module.var_grad["w"] = None


def test_the_containers_are_closed_in_build(ir):
    module_of(assert_closed).create_graph()


def setting(name, value):
    return lambda self, dy: self.var_grad.__setitem__(name, value(dy))


def returning(result):
    def build_grad(self, dy):
        self.var_grad["w"], self.var_grad["b"] = self.aux["x"], dy[0]
        return result(dy)

    return build_grad


SIGNATURE = "method signature must only have a fixed number of positional parameters as inputs."


@pytest.mark.parametrize(
    ("build_grad", "error", "message"),
    [
        (setting("unknown", lambda dy: 1), TypeError, "Not a tensor"),
        (setting("unknown", lambda dy: dy), KeyError, "Not a variable"),
        (setting("b", lambda dy: dy), ValueError, "Shape or meta-shape of Tensor does not match variable."),
        (lambda self, *dys: None, TypeError, SIGNATURE),
        (lambda self, dy, *, other=None: None, TypeError, SIGNATURE),
        (lambda self, dy, dz: None, ValueError, "do not match the signature"),
        (lambda self, dy: (dy, dy), Exception, "Not all variable gradients have been specified"),
        (returning(lambda dy: (dy, dy)), Exception, "Too many outputs in the grad graph"),
        (returning(lambda dy: None), Exception, "Not all forward graph inputs have been specified"),
        (returning(lambda dy: dy[0]), ValueError, "Shape or meta-shape of output Tensor at position 0"),
    ],
)
def test_a_faulty_gradient_changes_nothing(ir, build_grad, error, message):
    module = with_gradient(build_grad)
    _, graph = module.create_graph(SPEC)
    with pytest.raises(error, match=re.escape(message)):
        graph.autodiff()
    assert graph_count() == 2 and len(graph.graph.outputs) == 1
    assert_closed(module)
    type(module).build_grad = Manual.build_grad
    assert len(graph.autodiff().graph.outputs) == 3


def test_foreign_and_repeated_tensors(ir):
    _, graph = Manual().create_graph(SPEC)
    x, y = graph.graph.inputs[0], graph.graph.outputs[0]
    for provided, required, message in [
        ([x], None, "A Tensor specified in `grads_provided` is not a output of `fwd_graph`"),
        (None, [y], "A Tensor specified in `grads_required` is not a input of `fwd_graph`"),
        ([y, y], None, "duplicates"),
        (None, [x, x], "duplicates"),
    ]:
        with pytest.raises(ValueError, match=message):
            graph.autodiff(provided, required)
    with pytest.raises(Exception, match="`from_module` is specified"):
        graph.copy().autodiff(method="build_grad")


def outlining(child, **options):
    return module_of(lambda self, x: self.call_module(child, "child", **options)(x))


def inlining(child):
    def build(self, x):
        self.child = child
        return child(x)

    return module_of(build)


def outlining_by_hand(child, record=False):
    def build(self, x):
        factories, graph = child.create_graph(x)
        if record:
            self.called_graphs_grad_info.add(graph, graph.autodiff())
        return graph.bind(self.add_variable_inputs("child", factories)).call(x)[0]

    return module_of(build)


@pytest.mark.parametrize(
    ("module", "gain"),
    [
        (inlining(outlining(Manual())), 10),
        (outlining(inlining(outlining(Manual()))), 10),
        (outlining(outlining(Manual()), autodiff="autodiff"), 10),
        (outlining_by_hand(outlining_by_hand(Manual(), record=True)), 10),
        (outlining(Manual(), autodiff="autodiff"), 1),
    ],
)
def test_gradients_travel_up_and_survive_rebuilding(module, gain):
    with popxl.Ir().main_graph:
        module.create_graph(SPEC)
    assert_affine(run(module), gain)


def test_call_module_chooses_tensors_from_the_childs_graph(ir):
    chosen = {"grads_provided": lambda g: g.graph.outputs, "grads_required": lambda g: g.graph.inputs[:2]}
    _, graph = outlining(Manual(), **chosen).create_graph(SPEC)
    ((child, info),) = graph.called_graphs_grad_info.items()
    assert info.outputs == child.inputs[:2] and len(graph.graph.outputs) == 1
    with pytest.raises(ValueError, match="autodiff must be one of"):
        Module().call_module(Manual(), autodiff="always")


def test_a_cached_child_is_differentiated_once(ir):
    child = module_of(lambda self, x: ops.exp(x) + x, cache=True)

    def build(self, x):
        for name in range(3):
            (x,) = self.call_module(child, name, "autodiff")(x)
        return x

    module_of(build).create_graph(SPEC)
    assert graph_count() == 4


def test_a_hand_written_gradient_is_never_bypassed_silently():
    def build(x, dy):
        factories, graph = outlining(outlining(Manual(), autodiff="none")).create_graph(x)
        with pytest.raises(popart.popart_exception, match="marked as unsafe to autodiff"):
            graph.autodiff()
        inner = addons.GraphWithNamedArgs(graph.graph.called_graphs[0].called_graphs[0])
        gradient = graph.autodiff(called_graphs_grad_info={inner: addons.autodiff(inner)})
        return forward_and_backward(graph.bind(factories.init()), gradient, x, dy)

    assert_affine(evaluate(build, X, DY), 1)


def test_create_grad_graph_info(ir):
    forward = ir.create_graph(lambda x: ops.exp(x), SPEC)
    backward = ir.create_graph(lambda dy, y: dy * y, SPEC, SPEC)
    (x,), (y,) = forward.inputs, forward.outputs
    info = addons.create_grad_graph_info(
        ir, forward, backward, dict.fromkeys(backward.inputs, y), {backward.outputs[0]: x}, {y}
    )
    assert described(info.expected_inputs) == [(y, "FwdGrad"), (y, "Fwd")]
    assert described(info.expected_outputs) == [(x, "FwdGrad")]
