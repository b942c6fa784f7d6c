import gc
import weakref
from dataclasses import dataclass

import pytest
from numpy.testing import assert_array_equal

import popxl
import popxl_addons as addons
from popxl_addons import BoundGraph, GraphCache, GraphWithNamedArgs, NamedTensors, graph_cache
from tests.harness import evaluate, graph_count
from tests.popxl_addons.building import SPEC, Affine, B, W, X


def test_binding_by_name_and_by_tensor():
    def build(x):
        _, graph = Affine().create_graph(x)
        partly = graph.bind(NamedTensors(w=popxl.constant(W), spare=x))
        with pytest.raises(ValueError, match="Not enough inputs"):
            partly.call(x)
        fully = partly.bind({graph.args.b: popxl.constant(B)})
        assert len(partly.args) == 1
        return *fully.call([x]), *fully.call(x, args={graph.args.w: x}), *graph.call(x, x, popxl.constant(B))

    assert_array_equal(evaluate(build, X), [X @ W + B, X @ X + B, X @ X + B])


def test_subgraph_io_map(ir):
    factories, graph = Affine().create_graph(SPEC)
    x, y, variables = popxl.constant(X), popxl.constant(X), factories.init()
    expected = dict(zip(graph.graph.inputs + graph.graph.outputs, [x, y, variables.b, y], strict=True))
    assert graph.bind(variables).subgraph_io_map(x, args={graph.args.w: y}, outs=[y]) == expected


def test_copy_and_grad_graph_info(ir):
    _, graph = Affine().create_graph(SPEC)
    assert not hasattr(graph, "grad_graph_info")
    graph.grad_graph_info = info = graph.autodiff().grad_graph_info
    copy = graph.copy()
    copy.args.pop("w")
    assert copy.graph is graph.graph and copy.grad_graph_info is info and "w" in graph.args
    assert GraphWithNamedArgs(graph.graph).args.keys() == []


def test_autodiff_runs_once_unless_forced(ir):
    _, graph = Affine().create_graph(SPEC)
    with pytest.raises(ValueError, match="method"):
        graph.autodiff(method="other")
    with pytest.raises(Exception, match="`from_module` is specified"):
        graph.autodiff(method="build_grad")
    assert not graph.autodiff_applied
    graph.autodiff()
    with pytest.raises(Exception, match="Autodiff has already been applied"):
        graph.autodiff()
    assert len(graph.autodiff(grads_required=[graph.args.w], force=True).graph.outputs) == 1


def test_print_schedule(ir, capsys):
    assert Affine().create_graph(SPEC)[1].print_schedule().splitlines() == [
        "Graph : Affine_subgraph(0)",
        "(%1, w=%2, b=%3) -> (%5) {",
        "  MatMul.100 (%1, %2) -> (%4)",
        "  Add.101 (%4, %3) -> (%5)",
        "}",
    ]
    assert capsys.readouterr().out == ""


@dataclass(frozen=True)
class Settings:
    axis: int


def ignore(argument=0):
    pass


def test_which_arguments_share_a_cached_graph(ir):
    graph = ir.create_graph(lambda x: x, SPEC)
    x, other = popxl.constant(X), popxl.constant(W)
    alike = [
        (x, SPEC),
        (popxl.constant(X, popxl.float16),),
        (popxl.constant(B),),
        (popxl.TensorSpec((2, 2), popxl.float32, (8,)),),
        ([x, x], (other, other)),
        ({"a": [1]}, {"a": [1]}),
        ({"b": [1]},),
        (-1, -1),
        (-2,),
        (Settings(-1), Settings(-1)),
        (Settings(-2),),
        (None,),
        (ir.replica_grouping(), ir.replica_grouping()),
        (GraphWithNamedArgs(graph), GraphWithNamedArgs(graph)),
        (BoundGraph(graph, {graph.inputs[0]: x}), BoundGraph(graph, {graph.inputs[0]: x})),
        (BoundGraph(graph, {graph.inputs[0]: other}),),
    ]
    cache = GraphCache()
    for arguments in alike:
        before = graph_count()
        assert len({cache.create_graph(ignore, argument) for argument in arguments}) == 1
        assert len({graph_cache.argument_hash(argument) for argument in arguments}) == 1
        assert graph_count() == before + 1
    with pytest.raises(TypeError, match="unhashable"):
        cache.create_graph(ignore, X)


def test_the_cache_tells_contexts_and_functions_apart(ir):
    cache = GraphCache()
    graph = cache.create_graph(ignore)
    assert cache.create_graph(ignore, argument=0) is graph
    assert graph_cache.get_function_hash(ignore) == graph_cache.get_function_hash(ignore, 0)
    for context in (popxl.ipu(1), popxl.io_tiles()):
        with context:
            assert cache.create_graph(ignore) is not graph
    assert len({cache.create_graph(lambda: None) for _ in range(5)}) == 5


def test_modules_with_equal_hashes_share_a_graph(ir):
    class Stateless(addons.Module):
        def build(self, x):
            return -x

        def __hash__(self):
            return 7

    cache = GraphCache()
    assert cache.create_graph(Stateless(), SPEC) is cache.create_graph(Stateless(), SPEC)


def test_function_outlines_once_in_each_ir_and_keeps_none_alive():
    @addons.function
    def double(x):
        return x + x

    def build(x):
        results = double(*double(x))
        assert graph_count() == 2 and type(results) is tuple
        return results[0]

    with popxl.Ir().main_graph as main:
        build(popxl.constant(X))
    dropped = weakref.ref(main)
    del main
    gc.collect()
    assert dropped() is None
    assert_array_equal(evaluate(build, X), 4 * X)
