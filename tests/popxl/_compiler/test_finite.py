import inspect

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._compiler.program import Program
from tests.harness import load, store


def checked(build, x, replicas=1):
    x = np.asarray(x, getattr(x, "dtype", np.float32))
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        source, t = load(x.shape[1:] if replicas > 1 else x.shape, popxl.dtype.as_dtype(x))
        result = store(build(t))
    with popxl.Session(ir, "ipu_model", check_finite=True) as session:
        return session.run({source: x})[result]


def report(*args, **kwargs):
    with pytest.raises(FloatingPointError) as caught:
        checked(*args, **kwargs)
    return str(caught.value)


def place(function, offset):
    return f"test_finite.py:{inspect.getsourcelines(function)[1] + offset} in {function.__name__}"


def test_the_first_op_is_named_even_if_its_nan_never_reaches_an_output():
    def build(x):
        ops.sqrt(x)
        ops.log(x)
        return x + 1

    first, second = report(build, [1, -1]).splitlines()
    assert first == "Sqrt made a NaN on replica 0."
    assert "float32 (2,)" in second and second.endswith(place(build, 1))


def test_replica_and_iterations_of_nested_loops():
    def step(x):
        ops.log(x)
        return x - 1

    def epoch(x):
        return ops.repeat(popxl.gir().create_graph(step, x), 3, x)

    def build(x):
        return ops.repeat(popxl.gir().create_graph(epoch, x), 4, x)[0]

    # Replica 2 reaches zero first, after 7 = 2 * 3 + 1 steps.
    lines = report(build, [[9], [50], [7]], replicas=3).splitlines()
    assert lines[0] == "Log made an infinity on replica 2."
    assert lines[1].endswith(place(step, 1))
    assert lines[2:] == [
        f"  in iteration 1 (from 0) of the loop at {place(epoch, 1)}",
        f"  in iteration 2 (from 0) of the loop at {place(build, 1)}",
    ]


def test_the_call_that_failed_among_several():
    def build(x):
        root = popxl.gir().create_graph(lambda t: ops.sqrt(t) - 2, x)
        (x,) = ops.call(root, x)
        (x,) = ops.call(root, x)
        return ops.call(root, x)[0]

    assert report(build, [1]).endswith(f"called at {place(build, 3)}")


def test_a_branch_that_a_replica_does_not_take_is_not_judged():
    def build(x):
        root, same = (popxl.gir().create_graph(f, x) for f in (ops.sqrt, ops.identity))
        return ops.conditional(ops.greater(x, popxl.constant(0.0)), root, same, [x], [x])[0]

    assert checked(build, [[4], [-4]], replicas=2).tolist() == [[2], [-4]]


def test_a_mask_of_infinities_passes_until_it_makes_a_nan():
    assert checked(lambda x: ops.softmax(x + 1, 0), [0, -np.inf]).tolist() == [1, 0]
    assert report(lambda x: x - x, [0, -np.inf]).startswith("Sub made a NaN")


def test_overflow_in_rounding_to_float16():
    assert report(lambda x: x * x, np.array([300], np.float16)).startswith("Mul made an infinity")


def test_a_nan_from_outside_is_told_apart():
    assert report(lambda x: x, [[np.nan]] * 2, replicas=2).startswith(
        "HostLoad loaded a NaN on replica 0 (and on 1)."
    )
    assert report(lambda x: x * popxl.variable([np.nan], name="w"), [1]).startswith(
        "Mul was given a NaN in w "
    )


def test_a_gradient_is_traced_to_the_line_of_its_forward_op():
    def root(x):
        return ops.sqrt(x)

    def build(x):
        forward = popxl.gir().create_graph(root, x)
        info = popxl.transforms.autodiff(forward)
        return ops.call(info.graph, x + 1, inputs_dict=info.inputs_dict(ops.call_with_info(forward, x)))[0]

    message = report(build, [0])
    assert "made an infinity" in message and place(root, 1) in message and "_bwd, called at" in message


def test_each_run_is_judged_afresh_and_an_unchecked_program_has_no_checks():
    ir = popxl.Ir()
    with ir.main_graph:
        source, x = load(())
        result = store(ops.sqrt(x))
    with popxl.Session(ir, "ipu_model", check_finite=True) as session:
        with pytest.raises(FloatingPointError):
            session.run({source: np.float32(-1)})
        assert session.run({source: np.float32(9)})[result] == 3
    assert "stablehlo.select" not in Program(ir).lower().as_text()
    with popxl.Session(ir, "ipu_model") as session:
        assert np.isnan(session.run({source: np.float32(-1)})[result])
