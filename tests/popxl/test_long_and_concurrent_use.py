"""Many runs, many sessions, and several threads at once."""

import gc
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress
from tests.harness import load, run, store


def accumulator(step):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        total = popxl.variable(np.zeros(8, np.float32))
        source, x = load((8,))
        total += ops.repeat(ir.create_graph(lambda x: x * step, x), 2, x)[0]
        store(total)
    return popxl.Session(ir), {source: np.ones(8, np.float32)}


def test_runs_keep_nothing():
    session, inputs = accumulator(1.0)
    with session:
        session.run(inputs)
        arrays = len(jax.live_arrays())
        tracemalloc.start()
        for _ in range(3000):
            session.run(inputs)
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        # Python's lists of free objects hold some, but a leak of one object a run would be 48 kB more.
        assert kept < 40_000 and len(jax.live_arrays()) <= arrays


def test_dropped_sessions_keep_neither_their_ir_nor_their_executable():
    def use(step):
        session, inputs = accumulator(step)
        with session:
            session.run(inputs)
        return weakref.ref(session.ir)

    client = jax.devices()[0].client
    before = client.live_executables()
    irs = [use(step) for step in (2.0, 3.0, 4.0)]
    gc.collect()
    assert not any(ir() for ir in irs)
    assert len(client.live_executables()) <= len(before)


class Scaled(addons.Module):
    def __init__(self, meet):
        super().__init__()
        self.meet = meet

    def build(self, x):
        self.meet()
        scale = self.add_variable_input("scale", lambda: np.float32(2), popxl.float32)
        self.meet()
        return x * scale


def train(number, meet, cache, runs=30):
    """Build and run a program with a native kernel, in 64 bits if `number` is odd, and check it."""
    ir = popxl.Ir()
    options = ir._pb_ir.getSessionOptions()
    options.enableEngineCaching, options.cachePath = True, str(cache)
    start = np.int64(2**40) if number % 2 else np.int32(0)
    codes = np.full((64, 4, 8), 0x1111 * (number + 1), np.uint16)
    scale = np.ones((64, 4, 1), np.float32)
    with ir.main_graph, popxl.in_sequence(), popxl.name_scope(f"thread{number}"):
        meet()
        count = popxl.variable(start, name="count", downcast=False)
        count += 1
        source, x = load((3, 64))
        factories, graph = Scaled(meet).create_graph(x)
        (x,) = graph.bind(factories.init()).call(x)
        sink = store(x @ group_quantize_decompress(*map(popxl.variable, (codes, scale, 0 * scale))))
    meet()
    with popxl.Session(ir, "ipu_hw") as session:
        meet()
        for step in range(runs):
            found = session.run({source: np.full((3, 64), step % 50, np.float32)})[sink]
            assert (found == 128 * (step % 50) * (number + 1)).all()
            assert jax.numpy.result_type(float) == np.float32
    assert (count.name, session.get_tensor_data(count)) == (f"thread{number}/count", start + runs)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def test_threads_build_compile_and_run_at_once_with_one_cache(tmp_path, frequent_switches):
    meet = threading.Barrier(4, timeout=300).wait
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(train, number, meet, tmp_path) for number in (1, 2, 3)]
        train(0, meet, tmp_path)
        for other in others:
            other.result()
    assert [path.suffix for path in tmp_path.iterdir()] == [".popef"] * 2


def test_a_thread_can_help_to_build_the_main_threads_graph(ir):
    def helper():
        with popxl.name_scope("inner"):
            w = popxl.variable(2.0, name="w")
        return w, store(*ops.call(ir.create_graph(lambda x: x + 1, w), w))

    with ThreadPoolExecutor(1) as pool:
        with popxl.name_scope("outer"), popxl.ipu(1):
            w, sink = pool.submit(helper).result()
        assert pool.submit(popxl.variable, 0.0, name="later").result().name == "later"
    assert (w.name, w.ipu, run(ir)[0][sink]) == ("outer/inner/w", 1, 3)
