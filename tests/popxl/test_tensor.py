from collections.abc import Iterable

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.harness import evaluate, run, store


def test_properties(ir):
    t = popxl.variable(np.zeros((2, 3), np.float16), name="w")
    assert (t.shape, t.meta_shape, t.rank, t.nelms, len(t), t.ir) == ((2, 3), (), 2, 6, 2, ir)
    assert (t.strides(), t.strides((4, 5, 6))) == ((6, 2), (60, 12, 2))
    assert repr(popxl.constant(1e-5, name="eps")) == "Constant[eps popxl.dtypes.float32 ()]"
    assert type(t + t) is popxl.Tensor
    assert t != t + 0 and t != "w"
    assert not isinstance(t, Iterable)
    assert not t.location_info.isRemote()


@pytest.mark.parametrize(
    "source", ["t < t", "t >= 1", "t // 2", "t ^ t", "abs(t)", "t[0] = 1", "list(t)", "1 in t", "t + None"]
)
def test_unsupported_syntax(ir, source):
    with pytest.raises(TypeError):
        exec(source, {"t": popxl.variable([1, 2])})


@pytest.mark.parametrize("source", ["len(t)", "bool(t)", "t + []", "t.diag()"])
def test_what_a_scalar_cannot_do(ir, source):
    with pytest.raises(ValueError):
        exec(source, {"t": popxl.variable(1)})


def test_operands_take_the_dtype_of_the_tensor():
    def build(n):
        same = n
        same += 1
        other = n
        other *= 2
        assert same is n and other is not n
        return n * 0.5, np.array([[1, 1]]) @ n, np.float32(2) * n, -7 % n, n

    results = evaluate(build, np.array([2, 3], np.int32))
    assert [r.tolist() for r in results] == [[0, 0], [7], [6, 8], [-1, -3], [3, 4]]


def test_writes_are_seen_through_every_alias(ir):
    with popxl.in_sequence():
        v = popxl.variable([1, 2, 3, 4])
        other = popxl.variable([[0, 0]])
        m, c = v.reshape_((2, 2)), v.reshape((2, 2))
        column = ops.slice_(m.T_, 1, 2)
        m += 10
        streams = [store(t) for t in (v, c, column)]
        joined = ops.concat_([column, other])
        joined += [[100, 200], [300, 400]]
    outputs, session = run(ir)
    assert [outputs[s].tolist() for s in streams] == [[11, 12, 13, 14], [[1, 2], [3, 4]], [[12, 14]]]
    assert session.get_tensor_data(v).tolist() == [11, 112, 13, 214]
    assert session.get_tensor_data(other).tolist() == [[300, 400]]


def test_data_is_copied_at_creation(ir):
    data = np.ones(2000, np.float32)
    stream = store(popxl.variable(data) + popxl.constant(data))
    data[:] = 5
    assert set(run(ir)[0][stream]) == {2}


def test_bad_variables_and_constants(ir):
    ir.replication_factor = 4
    for data in (1.0, np.zeros((3, 2))):
        with pytest.raises(popart.popart_exception):
            popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=2))
    with pytest.raises(ValueError):
        popxl.variable(1.0, retrieval_mode="mean")
    with pytest.raises(TypeError):
        popxl.constant(np.zeros(2, popxl.dtypes.np_dtype_float8_143))


def replica_numbers(ir):
    return popxl.variable(
        np.arange(ir.replication_factor), replica_grouping=ir.replica_grouping(group_size=1)
    )


@pytest.mark.parametrize("assignment", [[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 3]])
def test_grouped_variables(ir, assignment):
    ir.replication_factor = 4
    grouping = ir.replica_grouping_from_assignments(assignment)
    rows = np.arange(grouping.num_groups * 2).reshape(-1, 1, 2) * 10
    data = rows if len(rows) > 1 else rows[0]
    first = popxl.variable(data, replica_grouping=grouping)
    every = popxl.variable(data, replica_grouping=grouping, retrieval_mode="all_replicas")
    number = replica_numbers(ir)
    first += number
    every += number
    assert (first.shape, first.shape_on_replica, first.shape_on_host) == ((1, 2), (1, 2), data.shape)

    _, session = run(ir)
    per_replica = rows[assignment] + np.arange(4).reshape(4, 1, 1)
    leaders = [assignment.index(group) for group in range(len(rows))]
    assert session.get_tensor_data(every).tolist() == per_replica.tolist()
    assert session.get_tensor_data(first).tolist() == per_replica[leaders].reshape(data.shape).tolist()


def test_the_default_grouping_follows_the_final_replication(ir):
    v = popxl.variable([1], retrieval_mode="all_replicas")
    v += 1
    ir.replication_factor = 3
    assert v.replica_grouping.group_size == 3
    assert run(ir)[1].get_tensor_data(v).tolist() == [[2]] * 3


def mapped(path, values, mode="r+"):
    np.save(path / "w.npy", np.array(values, np.float32))
    return np.load(path / "w.npy", mmap_mode=mode)


def test_a_memmap_is_the_host_copy(ir, tmp_path):
    data = mapped(tmp_path, [1, 2])
    v = popxl.variable(data)
    v += 1
    flushed = []
    data.flush = lambda: flushed.append(data.tolist())
    assert run(ir)[1].get_tensor_data(v) is data
    assert flushed == [[2, 3]] == [np.load(tmp_path / "w.npy").tolist()]


def test_a_read_only_memmap_is_shared_and_prevents_fetching(ir, tmp_path):
    data = mapped(tmp_path, [1, 2], "r")
    v = popxl.variable(data)
    stream = store(v * 2)
    with popxl.Session(ir) as session:
        assert not session.weights_to_host_on_exit
        assert session.run()[stream].tolist() == [2, 4]
        (on_device,) = session._state.fixed
        assert on_device.device.platform != "cpu" or on_device.unsafe_buffer_pointer() == data.ctypes.data
        for fetch in (session.weights_to_host, lambda: session.get_tensor_data(v)):
            with pytest.raises(RuntimeError, match="read-only"):
                fetch()


def test_a_memmap_takes_updates_under_an_irregular_grouping(ir, tmp_path, capfd):
    ir.replication_factor = 4
    data = mapped(tmp_path, [1, 2])
    v = popxl.variable(data, replica_grouping=ir.replica_grouping_from_assignments([0, 1, 1, 0]))
    v += 1
    assert (run(ir)[1].get_tensor_data(v).tolist(), np.load(data.filename).tolist()) == ([2, 3], [2, 3])
    assert (
        capfd.readouterr().err.count("you have passed np.memmap data and a non-const replica grouping") == 1
    )
