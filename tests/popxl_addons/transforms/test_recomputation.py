import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Linear
from tests.harness import evaluate, graph_count, load, store
from tests.popxl_addons.building import DY, Affine, B, W, X, forward_and_backward, module_of


def squared_affine(self, x):
    self.fc = Affine()
    y = self.fc(x)
    return y * y


def test_a_recomputing_gradient_takes_only_forward_inputs_and_its_accumulators():
    def build(x, dy):
        factories, graph = module_of(squared_affine).create_graph(x)
        inner, w, b = graph.graph.inputs
        state_factories, plain = addons.autodiff_with_accumulation(graph, [w, b], None, [inner])
        before = graph.print_schedule(), plain.print_schedule()
        gradient = addons.recompute_graph(plain)
        assert graph_count() == 4 and (graph.print_schedule(), plain.print_schedule()) == before

        info = gradient.grad_graph_info
        assert info.forward_graph is graph.graph and info.inputs == (graph.graph.outputs[0], w, inner, b)
        assert info.outputs == plain.grad_graph_info.outputs
        assert gradient.graph.inputs[4:] == gradient.args.tensors
        assert gradient.graph._by_ref_inputs == set(gradient.args.tensors)
        state = state_factories.init()
        _, dx = forward_and_backward(graph.bind(factories.init()), gradient, x, dy, state)
        return dx, state.accum.fc.w

    dz = 2 * (X @ W + B) * DY
    assert_array_equal(evaluate(build, X, DY), [dz @ W.T, X.T @ dz])


def test_a_recomputing_gradient_serves_a_caller():
    def build(x, dy):
        factories, child = module_of(squared_affine).create_graph(x)
        supplied = {child: addons.recompute_graph(addons.autodiff(child))}
        parent = module_of(
            lambda self, x: child.bind(self.add_variable_inputs("c", factories)).call(x)[0] * 2
        )
        parent_factories, graph = parent.create_graph(x)
        gradient = addons.autodiff(graph, None, graph.graph.inputs[:1], supplied)
        return forward_and_backward(graph.bind(parent_factories.init()), gradient, x, dy)[1]

    assert_array_equal(evaluate(build, X, DY), 4 * (X @ W + B) * DY @ W.T)


def test_recomputed_dropout_draws_the_same_mask():
    def build(x, seed):
        graph = popxl.gir().create_graph(lambda x, seed: ops.dropout(x, seed, 0.5) * x, x, seed)
        gradient = addons.recompute_graph(addons.autodiff(graph, grads_required=graph.inputs[:1]))
        return forward_and_backward(addons.BoundGraph(graph, {graph.inputs[1]: seed}), gradient, x, x)

    y, dx = evaluate(build, np.ones(256, np.float32), np.uint32([1, 2]))
    assert set(y) == {0, 2}
    assert_allclose(dx, 2 * y)


def test_recomputation_keeps_memory_from_growing_with_depth():
    rows, hidden, depth = 512, 256, 8

    def block(self, x):
        self.up, self.down = Linear(hidden), Linear(4)
        return self.down(ops.tanh(self.up(x)))

    def activations_held(transform):
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            _, x = load((rows, 4))
            factories, graph = module_of(block).create_graph(x)
            state, plain = addons.autodiff_with_accumulation(
                graph, graph.args.tensors, None, graph.graph.inputs[:1]
            )
            gradient, calls = transform(plain), []
            for _ in range(depth):
                calls.append(graph.bind(factories.init(empty=True)).call_with_info(x))
                x = calls[-1].outputs[0]
            for call in reversed(calls):
                (x,) = gradient.bind(state.init()).call(x, args=gradient.grad_graph_info.inputs_dict(call))
            store(x)
        memory = popxl.Session(ir, "ipu_model")._executable.memory_analysis()
        return memory.temp_size_in_bytes / (rows * hidden * 4)

    assert activations_held(lambda gradient: gradient) >= depth
    assert activations_held(addons.recompute_graph) < depth / 2
