"""Every kind of failure names the op, its tensors and the user's line."""

import jax
import numpy as np
import pytest
from jax.extend.core import Primitive

import popxl
from popxl import ops
from popxl.errors import popart_exception, popart_runtime_error, poplar_runtime_error
from popxl.extend import custom_op
from tests.harness import evaluate

X = np.ones((2, 3), np.float32)


def failure(build, error=Exception):
    """The message of a one-line `build`, which must name that line once."""
    with pytest.raises(error) as caught:
        evaluate(lambda x: build(ops.rename(x, "pixels")), X)
    message = str(caught.value)
    assert message.count(f"at test_errors.py:{build.__code__.co_firstlineno} in <lambda>") == 1, message
    return message


def elsewhere():
    with popxl.gir().create_empty_graph():
        return popxl.constant(1.0)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x @ x,
        lambda x: x + x.T,
        lambda x: x + elsewhere(),
        lambda x: x.reshape((4, 4)),
        lambda x: x.transpose((0, 0)),
        lambda x: x[0, 0, 0],
        lambda x: x["a"],
        lambda x: ops.concat([x, x.T]),
        lambda x: ops.softmax(x, axis=5),
        lambda x: ops.split(x, 2, axis=1),
        lambda x: ops.add(x, "one"),
        lambda x: ops.conv(x, x),
        lambda x: ops.call(popxl.gir().create_graph(ops.relu, x.T), x),
        lambda x: ops.call(popxl.gir().create_graph(ops.relu, x), x, x),
        lambda x: ops.repeat(popxl.gir().create_graph(ops.relu, x), -1, x),
        lambda x: ops.host_store(popxl.d2h_stream((1,), popxl.int32), x),
        lambda x: ops.collectives.replicated_all_reduce(x, "median"),
        lambda x: ops.var_updates.accumulate_(x, x.T),
    ],
)
def test_building(build):
    assert "pixels: float32 (2, 3)" in failure(build)


def test_tracing():
    message = failure(
        lambda x: ops.repeat(popxl.gir().create_graph(ops.transpose, x), 2, x), popart_exception
    )
    assert "cannot be carried" in message


UNLOWERED = Primitive("unlowered")
UNLOWERED.def_abstract_eval(lambda x: x)


@pytest.mark.parametrize(
    ("function", "fragment"),
    [
        (lambda x: UNLOWERED.bind(x), "unlowered"),
        (lambda x: jax.ffi.ffi_call("unregistered", jax.typeof(x))(x), "unregistered"),
    ],
)
def test_compiling(function, fragment):
    message = failure(lambda x: ops.relu(custom_op(function, name="Mine")(x)), popart_exception)
    assert fragment in message and "in Mine(pixels: float32 (2, 3))" in message


def test_a_callback_that_fails_in_a_run():
    def refuse(x):
        raise ValueError("not today")

    ask = custom_op(
        lambda x: jax.pure_callback(refuse, jax.ShapeDtypeStruct(x.shape, x.dtype), x), name="Ask"
    )
    message = failure(lambda x: ops.relu(ask(x)), poplar_runtime_error)
    assert "not today" in message and "in Ask(pixels" in message


def test_a_check_that_fails_in_a_run():
    def to_float8(x, log2_scale):
        return ops.pow2scale_cast_to_fp8(x, popxl.constant(log2_scale), popxl.float8_143)

    with pytest.raises(poplar_runtime_error, match=r"\[-32, 32\)\.\n.*second: .* in to_float8$"):
        evaluate(lambda x: [to_float8(x, 1), to_float8(ops.rename(x, "second"), 40)], X)


def test_a_stream_that_is_used_too_often():
    ir = popxl.Ir()
    with ir.main_graph:
        stream = popxl.d2h_stream((), popxl.float32)
        ops.repeat(ir.create_graph(lambda: ops.host_store(stream, popxl.constant(1.0))), 2)
    pattern = r"used 2 times.*\n  in HostStore.* at test_errors.py"
    with popxl.Session(ir) as session, pytest.raises(popart_runtime_error, match=pattern):
        session.run()
