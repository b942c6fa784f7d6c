"""No run's work is lost or read stale, whatever else happens to the session."""

import io
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popart
import popxl
from popxl import _progress, ops
from popxl._runtime import parking
from popxl.extend import custom_op
from tests.harness import load, store


def mapped(path, values, mode="r+"):
    np.array(values, np.float32).tofile(path)
    return np.memmap(path, np.float32, mode)


@pytest.mark.parametrize("kind", ["plain", "remote", "sharded"])
def test_writing_one_variable_keeps_the_training_of_another(ir, kind):
    ir.replication_factor = 2
    with popxl.in_sequence():
        if kind == "remote":
            buffer = popxl.remote_buffer((2,), popxl.float32, 2)
            w, rate = (popxl.remote_variable([value] * 2, buffer, int(value)) for value in (0.0, 1.0))
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + ops.remote_load(buffer, 1))
        elif kind == "sharded":
            (w, shard), (rate, step) = (popxl.replica_sharded_variable([value] * 2) for value in (0.0, 1.0))
            shard += step
        else:
            w, rate = popxl.variable([0.0, 0.0]), popxl.variable([1.0, 1.0])
            ops.add_(w, rate)
    with popxl.Session(ir, "ipu_model") as session:
        for _ in range(5):
            session.run()
        session.write_variable_data(rate, np.float32([2, 3]))
        assert rate.in_sync_with_ipu and not w.in_sync_with_ipu
        session.run()
    assert session.get_tensor_data(w).tolist() == [7, 8]


def test_a_write_keeps_what_each_replica_has_accumulated(ir):
    ir.replication_factor = 2
    total, rate = popxl.variable(0.0), popxl.variable(1.0)
    with popxl.in_sequence():
        source, x = load(())
        total += x * rate
        sink = store(total)
    with popxl.Session(ir, "ipu_model") as session:
        session.run({source: [1.0, 10.0]})
        session.get_tensor_data(total)
        session.write_variable_data(rate, 2)
        assert session.run({source: [1.0, 10.0]})[sink].tolist() == [3, 30]


def test_a_read_only_memmap_costs_no_other_variable_its_updates(ir, tmp_path):
    step, moved = (popxl.variable(mapped(tmp_path / name, [2], "r")) for name in ("step", "moved"))
    w = popxl.variable([0.0])
    w += step
    moved += 1
    session = popxl.Session(ir)
    for total in (2, 4):
        with session:
            session.run()
        assert session.get_tensor_data(w) == total
    assert session.get_tensor_data(moved) == 4 and np.fromfile(tmp_path / "moved", np.float32) == 2


def test_a_run_that_check_finite_stops_does_not_reach_the_file(ir, tmp_path):
    w = popxl.variable(mapped(tmp_path / "w", [1e38]))
    w += 3e38
    with pytest.raises(FloatingPointError), popxl.Session(ir, check_finite=True) as session:
        session.run()
    assert np.fromfile(tmp_path / "w", np.float32) == np.float32(1e38)


def test_two_variables_cannot_overwrite_each_other_in_a_file(ir, tmp_path):
    data = mapped(tmp_path / "w", [1, 2, 3, 4])
    left, right = popxl.variable(data[:2], name="left"), popxl.variable(data[2:], name="right")
    left += 10
    right += 20
    with popxl.Session(ir) as session:
        session.run()
    assert data.tolist() == [11, 12, 23, 24]
    popxl.variable(np.memmap(tmp_path / "w", np.float32, offset=12), name="again")
    with pytest.raises(popart.popart_exception, match="right and again are mapped to the same bytes"):
        popxl.Session(ir)


def test_sessions_of_one_ir_and_one_device_read_their_own_values(ir):
    count = popxl.variable(0)
    count += 1
    device = popart.DeviceManager().createCpuDevice()
    first, second = popxl.Session(ir, device), popxl.Session(ir, device)
    with first, second:
        for session in (first, second, second):
            session.run()
        assert [int(session.get_tensor_data(count)) for session in (first, second, first)] == [1, 2, 1]
        second.run()
    assert second.get_tensor_data(count) == 3


def test_threads_run_read_and_write_one_session(ir):
    total, other = popxl.variable(np.zeros(64, np.float32)), popxl.variable(0)
    with popxl.in_sequence():
        source, x = load((64,))
        total += x
        sink = store(x + ops.cast(other, popxl.float32) * 0)
    session = popxl.Session(ir)

    def work(number):
        with session:
            session.write_variable_data(other, number)
            assert (session.run({source: np.full(64, number, np.float32)})[sink] == number).all()
            session.weights_to_host()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert (session.get_tensor_data(total) == sum(range(200))).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(ir):
    count = popxl.variable(0)
    count += 1

    def child():
        assert session.get_tensor_data(count) == 1
        for use in (session.run, session.weights_to_host, session.__enter__, lambda: popxl.Session(ir)):
            with pytest.raises(RuntimeError, match=r"fork.*spawn"):
                use()

    with popxl.Session(ir) as session:
        session.run()
        session.weights_to_host()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        session.run()
    assert (process.exitcode, session.get_tensor_data(count)) == (0, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="Host copies are parked only there.")
@pytest.mark.parametrize("has_room", [True, False])
def test_a_trained_variable_lives_once_and_can_still_go_back(ir, monkeypatch, has_room):
    monkeypatch.setattr(parking, "_WORTH_A_FILE", 1)
    data = np.arange(2**18, dtype=np.float32)
    w = popxl.variable(data)
    w += 1
    session = popxl.Session(ir, weights_to_host_on_exit=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits[0] if has_room else 100, limits[1]))
        session.__enter__()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (w._parked_in is not None) == has_room
    session.run()
    session.weights_from_host()
    session.run()
    live = session.get_tensor_data(w)
    np.testing.assert_array_equal(live, data + 1)
    session.weights_from_host()
    session.run()
    session.weights_to_host()
    np.testing.assert_array_equal(live, data + 2)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_on_a_terminal(ir, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    store(custom_op(lambda x: time.sleep(0.1) or x)(popxl.variable(1.0)))
    popxl.Session(ir)
    text = screen.getvalue()
    assert "Compiling 2 ops: 0 s" in text and text.endswith("\x1b[K") if is_terminal else not text
