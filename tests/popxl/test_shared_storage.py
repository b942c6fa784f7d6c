import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_exception

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def program(storage, step=None, replicas=1, group_size=None, **options):
    """A session that adds `step` to the storage, and a function that runs it."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        grouping = group_size and ir.replica_grouping(group_size=group_size)
        w = popxl.variable(storage, name="w", replica_grouping=grouping)
        if step is not None:
            w += step
        stream = popxl.d2h_stream(w.shape, w.dtype)
        ops.host_store(stream, w)
    session = popxl.Session(ir, "ipu_hw", **options)
    return session, lambda: session.run()[stream].tolist()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_each_session_reads_what_the_last_one_wrote():
    data = np.array([1, 2], np.float32)
    storage = popxl.SharedStorage(data)
    (ones, add_one), (tens, add_ten), (reader, read) = (program(storage, step) for step in (1, 10, None))
    with reader:
        assert read() == [1, 2]
        with ones, tens:
            assert [add_one(), add_ten(), read(), add_one()] == [[2, 3], [12, 13], [12, 13], [13, 14]]
        assert read() == storage.read().tolist() == [13, 14]
        with tens:
            tens.weights_from_host()
            assert add_ten() == [23, 24]
            (w,) = reader.ir.main_graph.variables
            assert reader.get_tensor_data(w).tolist() == [23, 24]
            reader.write_variable_data(w, np.array([5, 6], np.float32))
            assert add_ten() == [15, 16]
            storage.clear()
            assert [read(), add_ten()] == [[0, 0], [10, 10]]
    assert data.tolist() == [1, 2]


@pytest.mark.parametrize(("group_size", "rows"), [(4, [0, 0, 0, 0]), (2, [0, 0, 1, 1]), (1, [0, 1, 2, 3])])
def test_replicas_start_from_their_groups(group_size, rows):
    data = np.arange(4 // group_size * 3, dtype=np.float32).reshape(-1, 3)
    storage = popxl.SharedStorage(data.squeeze().copy())
    (writer, add), (reader, read) = (program(storage, step, 4, group_size) for step in (1, None))
    frozen, read_frozen = program(popxl.SharedStorage(data.squeeze(), read_only=True), None, 4, group_size)
    with writer, reader, frozen:
        assert read() == read_frozen() == data[rows].tolist()
        assert add() == read() == (data[rows] + 1).tolist()
    assert storage.read().tolist() == (data + 1).squeeze().tolist()


def test_replicas_on_several_devices(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    script = f"""
import runpy, popxl
program = runpy.run_path({__file__!r})["program"]
storage = popxl.SharedStorage.empty((3, 2**18), popxl.float32)
(writer, add), (reader, read) = (program(storage, step, 3, 1) for step in (2, None))
with writer, reader:
    add(), add()
    print([row[-1] for row in read()], storage.read().mean())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[4.0, 4.0, 4.0] 4.0\n"


def test_threads_take_turns():
    storage = popxl.SharedStorage.empty((), popxl.float32)
    (first, add_one), (second, add_two) = program(storage, 1), program(storage, 2)
    with first, second, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda add: add(), [add_one, add_two] * 200))
    assert storage.read() == 600


def row_writer(storage, writes):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        pool = popxl.variable(storage)
        index = ops.host_load(given := popxl.h2d_stream((), popxl.int32))
        if writes:
            ops.dynamic_update_(pool, index, popxl.constant(np.ones((1, 1024), np.float32)), [0], [1], True)
        row = ops.dynamic_slice(pool, index, [0], [1], True)
        ops.host_store(stream := popxl.d2h_stream(row.shape, row.dtype), row)
    session = popxl.Session(ir, "ipu_hw").__enter__()
    return lambda index: session.run({given: np.int32(index)})[stream].sum()


@linux_only
def test_an_empty_storage_takes_memory_as_it_is_written():
    storage = popxl.SharedStorage.empty((2**19, 1024), popxl.float32)
    write, write_too, read = (row_writer(storage, writes) for writes in (True, True, False))
    before = resident_bytes()
    assert [read(7), write(7), write_too(9), read(7), read(8), read(9)] == [0, 1024, 1024, 1024, 0, 1024]
    assert resident_bytes() - before < storage.nbytes // 8


@linux_only
def test_a_mapped_file_is_used_in_place(tmp_path):
    np.memmap(tmp_path / "w", np.float32, "w+", shape=(2**18, 1024))[5] = 2
    storage = popxl.SharedStorage(np.memmap(tmp_path / "w", np.float32, "r", shape=(2**18, 1024)))
    before = resident_bytes()
    assert [row_writer(storage, False)(5) for _ in range(2)] == [2048, 2048]
    assert resident_bytes() - before < storage.nbytes // 4
    with pytest.raises(popart_exception, match="read-only"):
        row_writer(storage, True)
    with pytest.raises(ValueError, match="read-only"):
        storage.clear()


def test_replicas_must_agree_unless_the_storage_is_read_only():
    storage = popxl.SharedStorage.empty((2,), popxl.float32)
    program(storage)
    with pytest.raises(popart_exception, match=r"2 replicas.*in use by 1 replicas"):
        program(storage, replicas=2)


def test_the_cache_is_an_argument(tmp_path):
    storage = popxl.SharedStorage.empty((2,), popxl.float32)
    for expected in ([1, 1], [2, 2]):
        session, add = program(storage, 1, cache=tmp_path)
        with session:
            assert add() == expected
        assert len(list(tmp_path.iterdir())) == 1


def test_an_observer_sees_sessions_and_can_stop_them():
    storage, seen = popxl.SharedStorage.empty((2,), popxl.float32), []
    with popxl.observe_sessions(seen.append):
        session, _ = program(storage, int8_activations=True)
        with popxl.observe_sessions(lambda request: 1 / 0), pytest.raises(ZeroDivisionError):
            program(storage)
    program(storage)
    assert [(request.ir is session.ir, request.int8_activations) for request in seen] == [
        (True, True),
        (False, False),
    ]
