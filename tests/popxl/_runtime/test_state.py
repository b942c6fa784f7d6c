"""What becomes of the variables when a run fails or is interrupted."""

import gc
import signal
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import popart_runtime_error, poplar_runtime_error
from popxl.extend import custom_op
from tests.harness import load, store

LOST = "destroyed the variables"


@contextmanager
def interrupted_after(seconds):
    """The timer counts CPU time, since pytest-timeout may be using the clock's."""
    previous = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    # Python drops an exception that lands in a finaliser or in the collector's callbacks.
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 5)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        gc.enable()
        signal.signal(signal.SIGVTALRM, previous)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """It does not in a process that a shell started in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("kind", ["compiled", "cached", "printing"])
def test_ctrl_c_leaves_the_variables_of_a_whole_number_of_runs(ir, tmp_path, kind):
    options = ir._pb_ir.getSessionOptions()
    options.enableEngineCaching, options.cachePath = kind == "cached", str(tmp_path)
    count, total = popxl.variable(0), popxl.variable(np.zeros((128, 128), np.float32))
    with popxl.in_sequence():
        source, x = load((128, 128))
        count += ops.print_tensor(popxl.constant(1)) if kind == "printing" else 1
        total += x @ x
    if kind == "cached":
        popxl.Session(ir, "ipu_hw")
    inputs = {source: np.eye(128, dtype=np.float32)}
    with popxl.Session(ir, "ipu_hw") as session:
        session.run(inputs)
        for _ in range(25):
            with interrupted_after(0.002):
                while True:
                    session.run(inputs)
            runs = session.get_tensor_data(count)
            np.testing.assert_array_equal(session.get_tensor_data(total), runs * np.eye(128))
    assert runs > 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_failed_check_leaves_the_variables_readable(ir):
    count = popxl.variable(0)
    with popxl.in_sequence():
        count += 1
        ops.host_store(store(count), count)
    with popxl.Session(ir) as session:
        with pytest.raises(popart_runtime_error, match="used 2 times"):
            session.run()
        assert session.get_tensor_data(count) == 1


def test_a_run_that_breaks_off_says_that_the_variables_are_lost(ir):
    def positive(x):
        if x < 0:
            raise ValueError("not today")
        return x

    total = popxl.variable(0.0)
    with popxl.in_sequence():
        source, x = load(())
        total += custom_op(lambda x: jax.pure_callback(positive, jax.typeof(x), x))(x)
        buffer = popxl.remote_buffer((), popxl.float32)
        ops.remote_store(buffer, 0, total)
    with popxl.Session(ir) as session:
        session.run({source: 5.0})
        session.weights_to_host()
        session.run({source: 1.0})
        with pytest.raises(poplar_runtime_error, match=f"(?s)not today.*{LOST}"):
            session.run({source: -1.0})
        for use in session.weights_to_host, lambda: session.run({source: 1.0}):
            with pytest.raises(poplar_runtime_error, match=LOST):
                use()
        session.weights_from_host()
        session.run({source: 2.0})
    assert session.get_tensor_data(total) == 7
