from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl_addons import Module, VariableFactory
from tests.harness import evaluate, graph_count
from tests.popxl_addons.building import SPEC, Affine, B, Scale, W, X, module_of

ONES = partial(np.ones, 2, np.float32)


class Everything(Module):
    """Declares variables in each of the ways that there are."""

    def __init__(self):
        super().__init__()
        self.early = Affine()
        self.stack = Module.from_list([Scale(), Scale()])

    def build(self, x):
        self.late = Scale()
        x = self.late(self.early(x))
        for layer in self.stack:
            x = layer(x)
        factories, graph = Affine().create_graph(x)
        for name in (0, "nested.one"):
            (x,) = graph.bind(self.add_variable_inputs(name, factories)).call(x)
        self.listed = Module.from_variable_factories([VariableFactory(ONES)] * 2)
        x += self.listed[0] + self.listed.get(1)
        x += self.add_variable_input("nested.two", ONES, overwrite=True)
        return x + self.add_variable_factory(VariableFactory(ONES, name="own"))


def test_a_module_builds_alike_every_time():
    module = Everything()
    names = "early.w early.b stack.0.w stack.1.w late.w 0.w 0.b nested.one.w nested.one.b nested.two"

    def build(x):
        results = []
        for count in (3, 5):
            factories, graph = module.create_graph(x)
            assert graph_count() == count
            expected = [*names.split(), "listed.0", "listed.1", "own"]
            assert factories.keys_flat() == graph.args.keys_flat() == expected
            assert set(graph.args.values_flat()) == set(graph.graph.inputs[1:])
            results += graph.bind(factories.init()).call(x)
        return results

    assert_array_equal(evaluate(build, X), [(((X @ W + B) * W**3) @ W + B) @ W + B + 4] * 2)


def test_inputs_come_in_the_order_declared_and_carry_name_scopes(ir):
    class Shifted(Affine):
        def build(self, x):
            return super().build(x) + 1

    class Parent(Module):
        def build(self, x, y):
            self.b, self.a, self.c = Shifted(), Scale(), Scale()
            self.c.set_name_scope("renamed")
            return self.c(self.b(self.a.build(x + y)))

    _, graph = Parent().create_graph(SPEC, SPEC)
    assert [t.name for t in graph.graph.inputs] == ["x", "y", "a/w", "b/w", "b/b", "renamed/w"]
    assert graph.args.keys() == ["b", "a", "c"]


def test_the_trees_returned_are_private(ir):
    module = Everything()
    factories, graph = module.create_graph(SPEC)
    factories.pop("early.w")
    assert "early.w" in graph.args and "early.w" in module.create_graph(SPEC)[0]


def test_by_ref_annotations_survive_decorators():
    class Increment(Module):
        @popxl.in_sequence()
        def build(self, x: popxl.TensorByRef):
            x += 1

    def build(x):
        Increment().create_graph(x)[1].call(x)
        return x

    assert_array_equal(evaluate(build, X), X + 1)


def test_a_child_is_linked_with_what_it_declared_before(ir):
    def build(self, x):
        child, unlinked = Scale(), [Scale()]
        x = unlinked[0](child(x))
        self.child = child
        return x

    assert module_of(build).create_graph(SPEC)[0].keys_flat() == ["child.w"]


def test_a_child_made_in_the_first_build_stays_linked(ir):
    def build(self, x):
        if not hasattr(self, "child"):
            self.child = Scale()
        return self.child(x)

    module = module_of(build)
    assert [module.create_graph(SPEC)[0].keys_flat() for _ in range(2)] == [["child.w"]] * 2


def assigns_twice(self, x):
    self.child = Scale()
    self.child = Scale()


def takes_an_unused_childs_name(self, x):
    self.child = Scale()
    self.add_variable_input("child", ONES)


def inlines_twice(self, x):
    self.child = Scale()
    self.child(self.child(x))


def contains_itself(self, x):
    self.child = Scale()
    self.child.parent = self


@pytest.mark.parametrize(
    "build",
    [
        assigns_twice,
        takes_an_unused_childs_name,
        inlines_twice,
        contains_itself,
        lambda self, x: (self.add_variable_input("a.w", ONES), self.add_variable_input("a.b", ONES)),
        lambda self, x: self.add_variable_inputs(-1, Scale().create_graph(x)[0]),
        lambda self, x: self.add_variable_factory(VariableFactory(ONES)),
    ],
)
def test_bad_names(ir, build):
    with pytest.raises(ValueError):
        module_of(build).create_graph(SPEC)


def test_a_failed_build_leaves_nothing_behind(ir):
    def build(self, x, fail):
        self.child = Scale()
        y = self.child(x)
        if fail:
            raise ZeroDivisionError
        return y

    module = module_of(build)
    with pytest.raises(ZeroDivisionError):
        module.create_graph(SPEC, True)
    assert graph_count() == 1 and popxl.gcg() is ir.main_graph
    assert module.create_graph(SPEC, False)[1].args.child.w.name == "child/w"


def test_only_lists_are_iterable():
    layers = [Scale(), Scale()]
    assert list(Module.from_list(layers)) == layers and Module.from_list(layers)[1] is layers[1]
    with pytest.raises(AttributeError):
        iter(Scale())


def test_a_subclass_may_skip_the_constructor(ir):
    class Bare(Module):
        def __init__(self):
            pass

        def build(self, x):
            return x + 1

    assert len(ir.create_graph(Bare(), SPEC).outputs) == 1


def test_sharded_variable_inputs():
    module = module_of(lambda self: self.add_replica_sharded_variable_input("w", ONES, by_ref=True))
    with popxl.Ir(2).main_graph:
        factories, graph = module.create_graph()
    assert factories.w.replica_sharded and graph.args.w.spec.to_tuple() == ((1,), popxl.float32, (2,))


def test_a_cached_module_builds_once_for_each_spec(ir):
    builds = []

    def build(self, x):
        builds.append(x.shape)
        return x + self.add_variable_input("w", ONES)

    module = module_of(build, cache=True)
    factories, first = module.create_graph(SPEC)
    factory, graph_input = factories.pop("w"), first.args.pop("w")
    factories, second = module.create_graph(popxl.constant(X))
    assert second.graph is first.graph and factories.w is factory and second.args.w is graph_input
    module.create_graph(popxl.constant(B))
    assert builds == [(2, 2), (2,)] and graph_count() == 3


def test_call_module_passes_only_the_tensors():
    class Mix(Module):
        def build(self, a, factor, pair, *, b, **more):
            return a * factor + pair[0] - pair[1] * b + more["c"] * self.add_variable_input("w", ONES)

    def parent(self, x):
        self.site = self.call_module(Mix())
        (y,) = self.site(x, c=x * 5, b=x + 1, pair=[x * 2, x * 3], factor=7)
        return self.call_module(Scale(), 0)(y)

    def build(x):
        module = module_of(parent)
        factories, graph = module.create_graph(x)
        assert factories.keys_flat() == ["Mix.w", "0.w"] and graph_count() == 4
        assert module.site.var_factories.w is factories.Mix.w and module.site.n_outputs_pre_autodiff == 1
        assert module.site.graph.graph is graph.graph.called_graphs[0]
        assert graph.called_graphs_grad_info == {}
        return graph.bind(factories.init()).call(x)[0]

    assert_array_equal(evaluate(build, X), (14 * X - 3 * X * (X + 1)) * W)
