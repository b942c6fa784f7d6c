import gc

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import load, store


@pytest.mark.parametrize("size", [16, 2**15])
def test_each_result_is_the_callers_own(size):
    """Even where it is an input, a variable, a constant or another result, unchanged."""
    spare = np.ones(size + 16, np.float32)
    # XLA reads an input in place if it is aligned.
    data = spare[-spare.ctypes.data % 64 // 4 :][:size]
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, x = load((size,))
        fixed, counter = popxl.variable(data * 2), popxl.variable(data * 0)
        ops.var_updates.accumulate_(counter, x)
        outputs = [store(t) for t in (x, x, fixed, popxl.constant(data * 3), counter, counter)]
    kept = []
    with popxl.Session(ir, "ipu_model") as session:
        for run in (1, 2, 3):
            results = session.run({stream: data})
            for output, expected in zip(outputs, [1, 1, 2, 3, run, run], strict=True):
                np.testing.assert_array_equal(results[output], expected)
                results[output][:] = -len(kept)
                kept.append(results[output])
    del session, results
    gc.collect()
    np.testing.assert_array_equal(data, 1)
    for number, result in enumerate(kept):
        np.testing.assert_array_equal(result, -number)


@pytest.mark.parametrize("size", [2**15, 2**21 + 1], ids=["copied by one thread", "by several"])
def test_a_large_unaligned_input_outlives_the_next_run(size):
    spare = np.empty(size + 17, np.float32)
    data = spare[-spare.ctypes.data % 64 // 4 + 1 :][:size]
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, x = load((size,))
        previous = popxl.variable(np.zeros(size, np.float32))
        echo, delayed = store(x), store(previous)
        ops.var_updates.copy_var_update_(previous, x)
    results = []
    with popxl.Session(ir, "ipu_model") as session:
        for run in (1, 2, 3):
            data[:] = run
            results.append(session.run({stream: data}))
    for run, result in enumerate(results, 1):
        np.testing.assert_array_equal(result[echo], run)
        np.testing.assert_array_equal(result[delayed], run - 1)


def test_a_later_run_that_branches_into_too_many_transfers_is_refused():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, condition = load((), popxl.bool)
        output = store(popxl.constant(1.0))
        again = ir.create_graph(lambda: ops.host_store(output, popxl.constant(2.0)))
        ops.conditional(condition, again, ir.create_empty_graph())
    with popxl.Session(ir, "ipu_model") as session:
        assert session.run({stream: np.array(False)})[output] == 1
        with pytest.raises(Exception, match="was used 2 times"):
            session.run({stream: np.array(True)})


@pytest.mark.parametrize("last", [0.0, -0.0, 1e-30])
def test_a_large_variable_of_nearly_all_zeros_keeps_every_bit(last):
    data = np.zeros(2**17 + 1, np.float32)
    data[-1] = last
    ir = popxl.Ir()
    with ir.main_graph:
        output = store(popxl.variable(data))
    with popxl.Session(ir, "ipu_model") as session:
        assert session.run()[output].tobytes() == data.tobytes()


def test_an_edit_on_the_host_before_the_first_run_does_not_reach_the_device():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        counter = popxl.variable(np.ones(2**16, np.float32))
        output = store(ops.add_(counter, popxl.constant(1.0)))
    with popxl.Session(ir, "ipu_model") as session:
        session.get_tensor_data(counter)[:] = 7
        np.testing.assert_array_equal(session.run()[output], 2)
