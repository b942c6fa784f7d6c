import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
import popxl_addons as addons
from popart._internal.ir import op as op_types
from popxl import ops
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.testing_utils import ops_of_type
from popxl_addons.transforms.autodiff import remap_grad_info
from tests.harness import evaluate, graph_count
from tests.popxl_addons.building import DY, SPEC, Affine, Scale, W, X, forward_and_backward, module_of


@pytest.fixture
def ir():
    ir = popxl.Ir(2)
    with ir.main_graph:
        yield ir


@pytest.mark.parametrize(
    ("function", "outputs"),
    [(lambda x, w: x @ w + w, 1), (lambda x, w: x * w, 1), (lambda x, w: (x + 1) @ w, 2)],
)
def test_the_forward_graph_gains_only_needed_intermediates(ir, function, outputs):
    graph = ir.create_graph(function, SPEC, SPEC)
    gradient = addons.autodiff(graph)
    assert len(graph.outputs) == outputs and gradient.args.keys() == [] and graph_count() == 3


def test_products_are_listed_as_in_place_but_spare_the_callers_tensors():
    def build(x, dy):
        factories, graph = Scale().create_graph(x)
        gradient = addons.autodiff(graph, grads_required=graph.graph.inputs[::-1])
        in_place = (op_types.MulLhsInplaceOp, op_types.MulRhsInplaceOp)
        assert ops_of_type(gradient.graph._pb_graph.getOps(), in_place) == 2
        assert ops_of_type(graph.graph._pb_graph.getOps(), in_place) == 0
        assert not graph.autodiff_applied
        variables = factories.init()
        return *forward_and_backward(graph.bind(variables), gradient, x, dy), x, dy, variables.w

    assert_array_equal(evaluate(build, X, DY), [X * W, DY * X, DY * W, X, DY, W])


def test_accumulators_hold_a_running_mean_that_the_counter_restarts():
    def build(x, dy):
        factories, graph = Affine().create_graph(x)
        state_factories, gradient = addons.autodiff_with_accumulation(graph, iter(graph.args.tensors))
        assert graph_count() == 3 and gradient.graph.outputs == ()
        assert ops_of_type(gradient.graph._pb_graph.getOps(), op_types.AccumulateOp) == 3
        bound, state = graph.bind(factories.init()), state_factories.init()
        for gain in (1, 2, 6):
            forward_and_backward(bound, gradient, x, dy * gain, state)
        seen = [ops.identity(t) for t in (state.accum.w, state.accum.b, state.mean_accum_counter)]
        ops.var_updates.accumulator_zero_(state.mean_accum_counter)
        forward_and_backward(bound, gradient, x, dy, state)
        return *seen, state.accum.w

    dw, db, count, restarted = evaluate(build, X, DY)
    assert_allclose(dw, 3 * X.T @ DY, rtol=1e-6)
    assert_allclose(db, 3 * DY.sum(0), rtol=1e-6)
    assert count == 3
    assert_array_equal(restarted, X.T @ DY)


def test_the_new_inputs(ir):
    def build(self, x, tied):
        self.fc = Affine()
        return ops.cast(self.fc(x), popxl.float16) * tied

    with popxl.name_scope("outer"):
        _, graph = module_of(build).create_graph(SPEC, popxl.TensorSpec((2,), popxl.float16))
    alone = ir.replica_grouping(group_size=1)
    factories, gradient = addons.autodiff_with_accumulation(
        graph,
        [graph.args.fc.w, graph.graph.inputs[1], graph.args.fc.b],
        replica_groupings=NamedReplicaGrouping.from_dict({"fc.w": alone}),
    )
    names = ["mean_accum_counter", "accum.fc.w", "accum.outer_tied", "accum.fc.b"]
    added = gradient.graph.inputs[len(gradient.grad_graph_info.expected_inputs) :]
    assert added == tuple(gradient.args[name] for name in names)
    assert gradient.graph._by_ref_inputs == set(added)
    assert [(factories[name].shape, factories[name].dtype.name) for name in names] == [
        ((), "float32"),
        ((2, 2), "float32"),
        ((2,), "float16"),
        ((2,), "float32"),
    ]
    assert [factories[name].replica_grouping.num_groups for name in names] == [1, 2, 1, 1]


def test_gradients_that_are_both_required_and_accumulated_come_last():
    def build(x, dy):
        factories, graph = Affine().create_graph(x)
        inner, w, b = graph.graph.inputs
        state_factories, gradient = addons.autodiff_with_accumulation(graph, [w, b], None, [w, b, inner])
        assert gradient.grad_graph_info.outputs == (inner, w, b, w, b)
        state = state_factories.init()
        return *forward_and_backward(graph.bind(factories.init()), gradient, x, dy, state)[1:], state.accum.w

    for actual, expected in zip(
        evaluate(build, X, DY), [DY @ W.T, X.T @ DY, DY.sum(0), X.T @ DY], strict=True
    ):
        assert_array_equal(actual, expected)


def test_gradients_accumulate_on_the_ipus_that_make_them():
    def spread(a, b):
        with popxl.ipu(1):
            first = a * 2
        with popxl.ipu(2):
            return first, b * 3

    def build(dy):
        graph = popxl.gir().create_graph(spread, SPEC, SPEC)
        factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs)
        state = factories.init()
        site = ops.call_with_info(graph, dy, dy)
        gradient.bind(state).call(dy, dy, args=gradient.grad_graph_info.inputs_dict(site))
        return state.accum.a, state.accum.b

    assert_array_equal(evaluate(build, DY), [2 * DY, 3 * DY])


def test_remap_grad_info(ir):
    first, second = (ir.create_graph(lambda x, w: (x + 1) @ w, SPEC, SPEC) for _ in range(2))
    old, expected = (addons.autodiff(graph).grad_graph_info for graph in (first, second))
    new = remap_grad_info(old, second, expected.graph)
    assert (new.graph, new.forward_graph) == (expected.graph, second)
    assert (new.inputs, new.outputs) == (expected.inputs, expected.outputs)
    assert [c.is_gradient for c in new.expected_inputs] == [True, False, False]


def test_an_accumulating_graph_can_be_edited_afterwards():
    def build(x, dy):
        graph = popxl.gir().create_graph(lambda x: x * x + x * 3 + x, x)
        factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs)
        popxl.transforms.decompose_sum(gradient.graph)
        state = factories.init()
        forward_and_backward(addons.BoundGraph(graph), gradient, x, dy, state)
        return state.accum.x

    assert_array_equal(evaluate(build, X, DY), (2 * X + 4) * DY)
