import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.harness import evaluate, op_types, run


def test_streams_belong_to_the_main_graph(ir):
    with ir.create_empty_graph() as graph:
        stream = popxl.h2d_stream([2], popxl.int32)
        x = ops.host_load(stream, "x")
    assert str(stream) == "HostToDeviceStream Tensor[h2d_stream popxl.dtypes.int32 (2,)]"
    assert (stream.spec, x.name, len(ir.main_graph.tensors)) == (x.spec, "x", 1)
    assert (op_types(graph), len(graph.tensors)) == (["Init", "HostLoad"], 2)


def test_what_cannot_be_stored(ir):
    stream = popxl.d2h_stream((2,), popxl.int32)
    for t in (ops.init((3,), popxl.int32), ops.init((2,), popxl.uint32)):
        with pytest.raises(ValueError):
            ops.host_store(stream, t)
    with pytest.raises(popart.popart_exception, match="Gather"):
        ops.host_store(stream, ops.init((2,), popxl.int32, meta_shape=(4,)))


def test_tensors_that_remote_ops_add(ir):
    buffer = popxl.remote_buffer((2,), popxl.int32)
    buffer.meta_shape = (4,)
    target, offset = ops.init((2,), popxl.int32), popxl.constant(0)
    for build, added in [
        (lambda: ops.remote_load(buffer, offset), 2),
        (lambda: ops.remote_load(buffer, 0), 3),
        (lambda: ops.remote_load_(buffer, offset, target), 1),
        (lambda: ops.remote_store(buffer, 0, target), 1),
    ]:
        before = len(ir.main_graph.tensors)
        build()
        assert len(ir.main_graph.tensors) - before == added
    assert target.meta_shape == (4,)


def test_init_gives_zeros_on_every_execution():
    def build():
        def body(total):
            return total + ops.add_(ops.init((), popxl.int32), popxl.constant(1))

        with pytest.raises(ValueError):
            ops.init((), popxl.int32, init_type="one")
        return ops.repeat(popxl.gir().create_graph(body, popxl.constant(0)), 3, 0)

    assert evaluate(build) == [3]


def test_copies_record_their_placement():
    def build(x):
        with pytest.raises(ValueError, match=r"Could not infer the ipu.*Please specify `source`"):
            ops.ipu_copy(popxl.variable(1), 1)
        moved = x.copy_to_ipu(3)
        on_io = ops.io_tile_copy(moved)
        back = ops.io_tile_copy(on_io)
        assert [(t.ipu, t.tile_set) for t in (moved, on_io, back)] == [
            (3, "compute"),
            (3, "io"),
            (3, "compute"),
        ]
        return back

    assert evaluate(build, np.array([1, 2], np.int8)).tolist() == [1, 2]


def test_code_loads_are_only_recorded(ir):
    graph = ir.create_empty_graph()
    assert ops.remote_code_load(graph, "executable") is None
    assert op_types(ir.main_graph) == ["RemoteCodeLoad"]
    with pytest.raises(ValueError, match=r"^The remote_code_load op cannot load the code"):
        ops.remote_code_load(ir.main_graph, "executable")
    with pytest.raises(NotImplementedError):
        ops.remote_code_load(graph, "buffer")


def test_shapes_may_be_arrays_but_dtypes_must_be_popxl_s(ir):
    t = ops.init(np.array([2]), popxl.int32, meta_shape=np.array([2, 2]))
    assert t.spec == popxl.TensorSpec((2,), popxl.int32, (2, 2))
    for build in (lambda: ops.cast(t, np.float16), lambda: popxl.h2d_stream((), np.float16)):
        with pytest.raises(TypeError, match="popxl dtype"):
            build()


def test_a_store_out_of_range_overwrites_no_entry(ir):
    buffer = popxl.remote_buffer((), popxl.int32, entries=2)
    entries = [popxl.remote_variable(n, buffer, n) for n in range(2)]
    with popxl.in_sequence():
        for offset in (2, popxl.variable(-1), popxl.variable(7)):
            ops.remote_store(buffer, offset, popxl.constant(9))
    session = run(ir)[1]
    assert [session.get_tensor_data(entry) for entry in entries] == [0, 1]
