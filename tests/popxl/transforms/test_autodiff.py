import numpy as np
import pytest
import torch

import popart
import popxl
from popxl import ops
from popxl.extend import connection, grad_graph_info
from popxl.transforms import ExpectedConnectionType, autodiff, decompose_sum
from tests.harness import evaluate, gradients, graph_count

VECTOR = popxl.TensorSpec((2,), popxl.float32)
X = np.array([2, 3], np.float32)
ONES = np.ones(2, np.float32)


def affine(x, w, b):
    return x * w + b


def test_connections_names_and_saved_outputs(ir):
    graph = ir.create_graph(affine, VECTOR, VECTOR, VECTOR)
    x, w, b = graph.inputs
    arguments = [popxl.variable(X) for _ in range(3)]
    forward = ops.call_with_info(graph, *arguments)
    info = autodiff(graph, grads_required=[b, x])
    y, product = graph.outputs
    assert (info.graph.id, info.forward_graph, len(forward.outputs)) == (f"{graph.id}_bwd", graph, 2)
    assert info.inputs == (y, *sorted([x, w, product], key=lambda t: t.id))
    assert [c.connection_type.value for c in info.expected_inputs] == ["FwdGrad", "Fwd", "Fwd", "Fwd"]
    assert {c.connection_type for c in info.expected_outputs} == {ExpectedConnectionType.FwdGrad}
    assert [t.name for t in info.graph.inputs] == [f"Gradient___{y.name}", *(t.name for t in info.inputs[1:])]

    backward = ops.call_with_info(info.graph, arguments[0], inputs_dict=info.inputs_dict(forward))
    db, dx = backward.outputs
    assert (db.name, dx.name) == ("Gradient___b", "Gradient___x")
    assert info.fwd_graph_ins_to_grad_parent_outs(backward) == {b: db, x: dx}
    assert info.fwd_parent_ins_to_grad_parent_outs(forward, backward) == {arguments[2]: db, arguments[0]: dx}
    assert repr(info).startswith("GradGraphInfo[") and decompose_sum(info.graph) is info.graph
    with pytest.raises(TypeError):
        info.inputs_dict(backward)

    again = autodiff(graph)
    assert (again.graph.id, again.inputs[:2]) == (f"{graph.id}_bwd_1", (y, product))


def test_only_what_the_required_gradients_need_is_saved():
    graph = popxl.Ir().create_graph(affine, VECTOR, VECTOR, VECTOR)
    assert autodiff(graph, grads_required=graph.inputs[2:]).inputs == graph.outputs


def test_contributions_are_summed():
    def function(x):
        y = x * x
        return y, y * x, x

    (dx,) = gradients(function, [X], [ONES, 10 * ONES, 100 * ONES])
    np.testing.assert_array_equal(dx, 2 * X + 30 * X**2 + 100)


def test_integers_and_intermediates_have_gradients():
    def build(n):
        graph = popxl.gir().create_graph(lambda n: -ops.identity(n + n, "twice"), n)
        twice = graph.get_tensor(f"{graph.id}/twice")
        return ops.call(autodiff(graph, grads_required=[twice, *graph.inputs]).graph, n)

    assert evaluate(build, np.array(3, np.int32)) == [-3, -6]


def test_nested_and_shared_calls_match_torch():
    def function(x, w):
        ir = popxl.gir()
        layer = ir.create_graph(lambda x, w: ops.tanh(x * w), x, w)
        pair = ir.create_graph(lambda x, w: ops.call(layer, *ops.call(layer, x, w), w), x, w)
        return ops.call(pair, x, w)[0] * ops.call(layer, w, x.detach())[0]

    x, w = (torch.tensor(values, requires_grad=True) for values in ([0.2, -0.7], [1.5, 0.4]))
    (torch.tanh(torch.tanh(x * w) * w) * torch.tanh(w * x.detach())).sum().backward()
    results = gradients(function, [x.detach().numpy(), w.detach().numpy()], [ONES])
    np.testing.assert_allclose(results, [x.grad.numpy(), w.grad.numpy()], rtol=1e-5)


def test_a_loop_body_recomputes_instead_of_gaining_outputs():
    def build(x):
        body = popxl.gir().create_graph(lambda x: x * x * x, x)
        looped = ops.repeat(body, 2, x)
        info = autodiff(body)
        assert len(body.outputs) == 1
        saved = info.inputs_dict(ops.call_with_info(body, x))
        return *looped, *ops.call(info.graph, popxl.constant(ONES), inputs_dict=saved)

    np.testing.assert_array_equal(evaluate(build, X), [X**9, 3 * X**2])


def test_a_supplied_gradient_is_used_as_it_is_wired():
    def build(x):
        ir = popxl.gir()
        inner = ir.create_graph(lambda a, b: a + b, x, x)
        inner._pb_graph.setCanBeRecursivelyAutodiffed(False)
        outer = ir.create_graph(lambda x: ops.call(inner, x * 2, x), x)
        with pytest.raises(popart.popart_exception, match="has been marked as unsafe to autodiff"):
            autodiff(outer)
        a, b = inner.inputs
        supplied = grad_graph_info(
            ir.create_graph(lambda a, dy: a * dy, x, x),
            inner,
            [connection(a, is_gradient=False), connection(inner.outputs[0], is_gradient=True)],
            [connection(b, is_gradient=True)],
        )
        infos = autodiff(outer, called_graphs_grad_info={inner: supplied}, return_all_grad_graphs=True)
        assert infos.keys() == {inner, outer} and infos[inner] is supplied
        saved = infos[outer].inputs_dict(ops.call_with_info(outer, x))
        return ops.call(infos[outer].graph, x, inputs_dict=saved)[0]

    np.testing.assert_array_equal(evaluate(build, X), 2 * X * X)


def test_a_saved_input_is_not_a_snapshot():
    def build(x):
        graph = popxl.gir().create_graph(lambda x: x * x, x)
        forward, info = ops.call_with_info(graph, x), autodiff(graph)
        x += 1
        return ops.call(info.graph, popxl.constant(ONES), inputs_dict=info.inputs_dict(forward))[0]

    np.testing.assert_array_equal(evaluate(build, X), 2 * (X + 1))


def through_a_loop(x):
    return ops.repeat(popxl.gir().create_graph(ops.negate, x), 2, x)


def modifying_off_the_path(x):
    ops.relu_(ops.init((), x.dtype))
    return -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ops.detach, "No gradient reaches x|No gradient reaches t"),
        (through_a_loop, "No gradient reaches x"),
        (modifying_off_the_path, r"^The graph modifying_off_the_path_subgraph\(0\) contains a modifying op"),
    ],
)
def test_graphs_that_cannot_be_differentiated(function, message):
    ir = popxl.Ir()
    graph = ir.create_graph(function, VECTOR)
    graphs = graph_count(ir)
    with pytest.raises(popart.popart_exception, match=message):
        autodiff(graph)
    assert graph_count(ir) == graphs


def test_bad_lists_of_tensors(ir, capfd):
    graph = ir.create_graph(ops.negate, VECTOR)
    for required in ([], [popxl.constant(1)]):
        with pytest.raises(popart.popart_exception):
            autodiff(graph, grads_required=required)
    autodiff(graph, grads_provided=graph.inputs)
    assert "not an output" in capfd.readouterr().err
