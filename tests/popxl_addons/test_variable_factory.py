import itertools
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import popdist
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedVariableFactories, VariableFactory
from popxl_addons.dot_tree import DotTree
from tests.harness import store


@pytest.fixture
def ir():
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        yield ir


def counting():
    """A callable whose k-th result, from 0, is filled with k."""
    calls = itertools.count()
    return lambda: np.full(4, next(calls), np.float32)


def data_of(ir, *variables):
    session = popxl.Session(ir, "ipu_model")
    return [session.get_tensor_data(v).tolist() for v in variables]


@pytest.mark.parametrize("source", [lambda x: x, lambda: 1 / 0, 5, [], ["text"], lambda: None, lambda: [1.0]])
def test_a_bad_source_is_refused_without_a_graph(source):
    with pytest.raises(ValueError, match="initial data of w"):
        VariableFactory(source, name="w")


@pytest.mark.parametrize(
    ("source", "shape", "dtype"),
    [
        (lambda: np.float16(1), (), popxl.float16),
        (lambda: torch.ones(2, 3, requires_grad=True), (2, 3), popxl.float32),
        (np.ones((5, 2), np.int32), (2,), popxl.int32),
        (iter([np.ones(3, np.uint8)]), (3,), popxl.uint8),
    ],
)
def test_the_first_value_gives_the_spec(ir, source, shape, dtype):
    factory = VariableFactory(source)
    assert (factory.shape, factory.dtype, factory.meta_shape) == (shape, dtype, None)
    assert factory.replica_grouping == ir.replica_grouping() and not factory.replica_sharded
    assert_array_equal(factory.next_data(), np.ones(shape, dtype.as_numpy()), strict=True)


def test_data_is_converted_late_and_never_copied(ir):
    array = np.ones(3, np.float32)
    assert VariableFactory(lambda: array).next_data() is array
    assert VariableFactory(partial(np.zeros, 2), popxl.uint16).create_tensor().dtype is popxl.uint16

    huge = np.broadcast_to(np.float64(0), (1 << 13, 1 << 13))
    tracemalloc.start()
    VariableFactory(lambda: huge, popxl.float16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_the_order_of_initialiser_calls(ir):
    draw = counting()
    # Calls 0 and 2 are thrown away, and calls 1 and 3 are held.
    z, a = VariableFactory(draw), VariableFactory(draw, replica_grouping=ir.replica_grouping(group_size=2))
    factories = NamedVariableFactories(z=z, a=a)
    factories.init(empty=True), factories.init_zero(), factories.init_undef()
    first, second = factories.init(), factories.copy().init("p")
    assert first.keys() == ["a", "z"] and second.z.name == "p.z"
    values = data_of(ir, first.a, first.z, second.a, second.z)
    assert [np.array(v)[..., 0].tolist() for v in values] == [[3, 4], 1, [5, 6], 7]


def test_an_iterable_that_runs_out_or_changes_shape(ir):
    halves = ir.replica_grouping(group_size=2)
    with pytest.raises(ValueError, match="ran out"):
        VariableFactory([np.ones(2)], replica_grouping=halves).next_data()
    with pytest.raises(ValueError, match="changed shape"):
        VariableFactory([np.ones(2), np.ones(1)], replica_grouping=halves).next_data()


def test_inputs(ir):
    data, alone = partial(np.zeros, (2, 4), np.float32), ir.replica_grouping(group_size=1)
    with ir.create_empty_graph() as graph:
        plain, factory = addons.add_variable_input("w", data, by_ref=True)
        prefixed = factory.create_input("fc")
        shard, sharded = addons.add_replica_sharded_variable_input("s", data)
        whole, _ = addons.add_replica_sharded_variable_input("u", data, replica_grouping=alone)
    assert [t.name for t in graph.inputs] == ["w", "fc.w", "s", "u"]
    assert graph._by_ref_inputs == {plain, prefixed}
    assert (shard.shape, shard.meta_shape, whole.shape, whole.meta_shape) == ((2,), (2, 4), (2, 4), ())
    factories = NamedVariableFactories(s=sharded)
    assert factories.init().s.shape == (2, 4)
    assert factories.init_zero().s.spec.to_tuple() == ((2,), popxl.float32, ())
    assert factories.replica_groupings.s == ir.replica_grouping()
    with pytest.raises(AssertionError):
        VariableFactory(data, replica_grouping=alone, shard_over=2)


def test_init_zero_restarts_on_each_run(ir):
    t = NamedVariableFactories(t=VariableFactory(counting())).init_zero().t
    t += 1
    stream = store(t)
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        assert_array_equal(session.run()[stream], np.ones((4, 4)))


def test_remote_variables_are_sharded_when_their_buffer_is(ir):
    factory = VariableFactory(partial(np.arange, 4), popxl.float32)
    buffers = DotTree(
        whole=popxl.remote_buffer((4,), popxl.float32, 2),
        split=popxl.replica_sharded_buffer((4,), popxl.float32, entries=2),
        spare=None,
    )
    with pytest.raises(KeyError):
        NamedVariableFactories(other=factory).init_remote(buffers)
    variables = NamedVariableFactories(whole=factory, split=factory).init_remote(buffers, 1, "p")
    assert variables.split.name == "p.split"
    whole, shard = ops.remote_load(buffers.whole, 1), ops.remote_load(buffers.split, 1)
    assert (shard.shape, shard.meta_shape) == ((1,), (4,))
    streams = [store(whole), store(ops.collectives.replicated_all_gather(shard))]
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run()
    assert [outputs[stream].tolist() for stream in streams] == [[[0, 1, 2, 3]] * 4] * 2


@pytest.mark.parametrize("remote", [False, True])
def test_a_mapped_file_backs_its_variable(ir, tmp_path, remote):
    factories = NamedVariableFactories(
        w=VariableFactory(counting(), popxl.float16, replica_grouping=ir.replica_grouping(group_size=2))
    )
    path = tmp_path / "new" / "p.w.npy"
    if remote:
        buffer = popxl.remote_buffer((4,), popxl.float16)
        w = factories.init_remote(DotTree(w=buffer), prefix="p", memmap_dir=path.parent).w
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 10)
    else:
        w = factories.init("p", memmap_dir=str(path.parent)).w
        ops.add_(w, popxl.constant(10, popxl.float16))
    assert path.read_bytes() == np.float16([1] * 4 + [2] * 4).tobytes()
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
    assert session.get_tensor_data(w) is w._memmap_arr
    w._memmap_arr.base.flush()
    assert path.read_bytes() == np.float16([11] * 4 + [12] * 4).tobytes()
    assert list(path.parent.iterdir()) == [path]


def test_an_existing_file_is_used_as_it_is(ir, tmp_path):
    factory = VariableFactory(counting())
    np.float32([5, 6, 7, 8]).tofile(tmp_path / "old.npy")
    old = factory.next_memmap(tmp_path, "old", read_only_if_exists=True)
    assert old.tolist() == [5, 6, 7, 8] and not old.flags.writeable
    empty = factory.next_memmap(tmp_path, "empty", empty=True, read_only_if_exists=True)
    assert empty.tolist() == [0] * 4 and empty.flags.writeable
    assert factory.next_data()[0] == 1
    assert VariableFactory(lambda: np.float32(3)).create_tensor("scalar", memmap_dir=tmp_path).shape == ()
    assert np.fromfile(tmp_path / "scalar.npy", np.float32).tolist() == [3]


def test_bad_files_and_names_are_refused(ir, tmp_path):
    factory = VariableFactory(counting())
    (tmp_path / "short.npy").write_bytes(b"1234")
    np.save(tmp_path / "headed.npy", np.zeros(4, np.float32))
    for name, cause in [("short", "4 bytes"), ("headed", "no header"), ("../up", "outside"), (None, "name")]:
        with pytest.raises(ValueError, match=cause):
            factory.create_tensor(name, memmap_dir=tmp_path)
    assert (tmp_path / "short.npy").read_bytes() == b"1234"


def test_a_failed_fill_leaves_no_file(ir, tmp_path):
    factory = VariableFactory([np.ones(2, np.float32)], replica_grouping=ir.replica_grouping(group_size=2))
    with pytest.raises(ValueError, match="ran out"):
        factory.next_memmap(tmp_path, "w")
    assert not list(tmp_path.iterdir())


def test_later_instances_wait_for_the_first(ir, tmp_path, monkeypatch):
    monkeypatch.setattr(popdist, "getInstanceIndex", lambda: 1)
    np.float32([9] * 4).tofile(tmp_path / "pending")
    first_instance = threading.Timer(0.05, (tmp_path / "pending").rename, [tmp_path / "w.npy"])
    first_instance.start()
    assert VariableFactory(counting()).next_memmap(tmp_path, "w").tolist() == [9] * 4
    first_instance.join()
