import functools
import gc
import typing
import weakref

import pytest

import popart
import popxl
from popxl import TensorByRef, ops
from tests.harness import graph_count, load, store

SPEC = popxl.TensorSpec((2,), popxl.float32)


def test_identity():
    ir = popxl.Ir()
    assert repr(ir) == f"Ir[id={ir.id}]"
    assert ir != popxl.Ir()
    assert ir.main_graph is ir.main_graph
    with pytest.raises(TypeError):
        _ = ir == "main"


def test_an_ir_lives_as_long_as_its_graph_or_session():
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        store(popxl.variable(1.0) + 1)
    session = popxl.Session(main.ir)
    reference = weakref.ref(main.ir)
    del main
    gc.collect()
    assert reference() is session.ir
    del session
    gc.collect()
    assert reference() is None


def test_replication_is_fixed_by_a_session(ir):
    assert popxl.Ir("popdist").replication_factor == 1
    store(popxl.variable(1.0))
    ir.replication_factor = 2
    assert ir.instance_replication_factor == 2
    popxl.Session(ir, "ipu_model")
    with pytest.raises(RuntimeError):
        ir.replication_factor = 4


def test_only_used_streams_are_listed(ir):
    popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
    source, x = load((2,))
    sink = store(x)
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({source}, {sink})


def test_names_of_graphs_and_tensors(ir):
    def f(x):
        with popxl.name_scope("enc"):
            return popxl.constant(1, name="w"), popxl.constant(1, name="w"), popxl.constant(1, name="")

    class Layer(popxl.Module):
        def build(self):
            pass

    assert ir.create_empty_graph().id == "graph_subgraph(0)"
    graph = ir.create_graph(f, SPEC)
    assert graph.id == graph.name == "test_names_of_graphs_and_tensors.f_subgraph(1)"
    assert ir.create_graph(Layer()).id == "test_names_of_graphs_and_tensors.Layer_subgraph(2)"
    assert [t.name for t in graph.outputs] == ["enc/w", "enc/w__t0", "enc/t"]
    x = graph.inputs_by_name["x"]
    assert (x.id, x.scope, ir.main_graph.id) == (f"{graph.id}/x", graph.name, "")
    assert graph.get_tensor(x.id) is x
    with pytest.raises(popart.popart_exception):
        graph.get_tensor("x")


def test_graph_members(ir):
    main = ir.main_graph
    b, a = popxl.variable(1, name="b"), popxl.variable(1, name="a")
    graph = ir.create_graph(lambda x: x + 1, a)
    ops.call(graph, a), ops.call(graph, b)
    assert (main.variables, main.called_graphs, len(graph.constants)) == ((a, b), (graph,), 1)
    assert a in main and a not in graph
    with pytest.raises(TypeError):
        _ = 1 in main
    with pytest.raises(TypeError):
        _ = main == 1
    with graph, pytest.raises(ValueError):
        _ = a + graph.inputs[0]
    with pytest.raises(RuntimeError), popxl.Ir().main_graph:
        pass


def test_arguments_become_inputs_in_signature_order():
    seen = {}

    def f(a, b, table, *xs, scale=2, **named):
        seen.update(b=b, table=table, scale=scale)
        popxl.graph_output(popxl.graph_input(**SPEC, name="late"))
        return (t for t in (a, a))

    table = {"w": SPEC}
    graph = popxl.Ir().create_graph(f, SPEC, (SPEC, SPEC), table, SPEC, z=SPEC, y=SPEC)
    assert [t.name for t in graph.inputs] == ["a", "b_0", "b_1", "xs_0", "z", "y", "late"]
    assert [t.name for t in graph.outputs] == ["late", "a", "a"]
    assert seen == {"b": list(graph.inputs[1:3]), "table": table, "scale": 2}


@pytest.mark.parametrize(
    "annotation",
    [typing.List[TensorByRef], list[TensorByRef], tuple[TensorByRef, ...], "list[popxl.TensorByRef]"],  # noqa: UP006
)
def test_annotations_make_inputs_by_reference(annotation):
    def f(plain: popxl.Tensor, one: TensorByRef, several: annotation):
        pass

    decorated = functools.wraps(f)(lambda *args: f(*args))
    graph = popxl.Ir().create_graph(decorated, SPEC, SPEC, [SPEC])
    assert graph._by_ref_inputs == set(graph.inputs[1:])


@pytest.mark.parametrize(
    ("fn", "arguments", "error"),
    [
        (functools.partial(ops.add), (), TypeError),
        (lambda x: x, (), ValueError),
        (lambda xs: None, ([SPEC, None],), TypeError),
        (lambda *xs: None, (SPEC, 1), TypeError),
        (lambda x: 1, (SPEC,), ValueError),
        (lambda x: (x, None), (SPEC,), ValueError),
        (popxl.Module(), (), NotImplementedError),
        (lambda: popxl.variable(1), (), ValueError),
        (lambda: popxl.graph_output(1), (), TypeError),
    ],
)
def test_graphs_that_cannot_be_made(fn, arguments, error):
    ir = popxl.Ir()
    with pytest.raises(error):
        ir.create_graph(fn, *arguments)
    assert graph_count(ir) == 1


def test_tensor_spec():
    assert dict(SPEC) == {"shape": (2,), "dtype": popxl.float32, "meta_shape": ()}
    assert {SPEC} == {popxl.TensorSpec(*SPEC.to_tuple())}
    assert repr(SPEC) == "TensorSpec(shape=(2,), dtype=popxl.dtypes.float32, meta_shape=())"


@pytest.mark.parametrize(
    ("variable", "option", "written"),
    [
        (None, set(), {"one", "Two", "Final"}),
        ("", set(), set()),
        ("TWO:final", set(), {"Two", "Final"}),
        (None, {"ONE"}, {"one"}),
        ("all", {"one"}, {"one", "Two", "Final"}),
    ],
)
def test_dot_checkpoints(ir, tmp_path, monkeypatch, variable, option, written):
    monkeypatch.delenv("POPART_DOT_CHECKS", raising=False)
    if variable is not None:
        monkeypatch.setenv("POPART_DOT_CHECKS", variable)
    ir._pb_ir.getSessionOptions().dotChecks = option
    ops.call(ir.create_graph(lambda x: x + x, SPEC), popxl.variable([1.0, 2.0], name='a"b'))
    ir.dot_checkpoint("one", tmp_path / "dots")
    ir.dot_checkpoint("Two")
    popxl.Session(ir)
    files = list((tmp_path / "dots").iterdir())
    assert sorted(path.name.partition("_")[0] for path in files) == sorted([*written] * 2)
    assert all('label="a\\"b' in path.read_text() for path in files if path.stem.endswith("main"))
