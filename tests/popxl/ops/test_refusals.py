"""What the element-wise, reducing and indexing ops refuse, and when."""

import re

import pytest

import popxl
from popart import popart_exception
from popxl import ops
from popxl.ops.scatters import grouped_scatter_reduce
from tests.harness import evaluate
from tests.popxl.ops.building import ints, ones


def halves(*shape):
    return ones(*shape, dtype="float16")


def shard(meta_shape):
    return ops.init((4,), popxl.float32, meta_shape=meta_shape)


INVALID_PROGRAMS = {
    "do not broadcast": [
        lambda: ops.add(ones(2), ones(3)),
        lambda: ops.maximum(ones(2), ones(1), ones(3)),
        lambda: ops.equal(ones(2), ones(3)),
        lambda: ops.logical_or(ones(2), ones(3)),
        lambda: ops.where(ones(2), ones(3), ones(3)),
        lambda: ops.scaled_add(ones(2), ones(3)),
    ],
    "one dtype": [
        lambda: ops.mul(ones(2), halves(2)),
        lambda: ops.pow(ones(2), ints(2)),
        lambda: ops.where(ones(2), ones(2), ints(2)),
        lambda: ints(2) ** 0.5,
    ],
    "cannot be written": [lambda: ops.add_(ones(3), ones(2, 3))],
    "shards of different shapes": [lambda: shard((8,)) + shard((2, 4))],
    "out of range": [
        lambda: ops.sum(ones(2, 3), 2),
        lambda: ops.median(ones(2, 3), [0, -3]),
        lambda: ops.argmax(ones()),
        lambda: ops.argmin(ones(2), 1),
        lambda: ops.concat([ones(2), ones(2)], 1),
        lambda: ops.slice(ones(2), 0, 1, axis=1),
        lambda: ops.gather(ones(2, 3), ints(1), -3),
        lambda: ops.scatter(ones(2), ints(2), ones(2), 1),
        lambda: ops.scatter_reduce(ones(2), ints(2), "sum", axis=-2, axis_size=2),
    ],
    "top 4 of the 3": [lambda: ops.topk(ones(3), 4, 0, True, True)],
    "float16 or float32": [lambda: ops.histogram(ints(3), [1], False)],
    "do not make the shape": [lambda: ops.reshape(ones(6), (4,)), lambda: ops.reshape_(ones(6), (4, -1))],
    "each of the 3 axes": [lambda: ops.transpose(ones(1, 2, 3), (1, 0))],
    "only on axis 0": [lambda: ops.concat([ones(2, 3), ones(2, 4)]), lambda: ops.concat_([ones(2), ones()])],
    "extent 5": [lambda: ops.split(ones(5), [2, 2]), lambda: ops.split(ones(5), [6, -1])],
    "must be positive": [lambda: ops.subsample(ones(4), 0), lambda: ops.subsample(ones(4), [-1])],
    "runs over the groups": [
        lambda: ops.groupedgather(ones(2, 3), ints(2, 1), 0, 2),
        lambda: grouped_scatter_reduce(ones(2, 3), ints(2, 3), "sum", axis_size=2, group_size=2),
    ],
    "must have extent 2": [lambda: ops.groupedgather(ones(2, 3), ints(3, 1), 1, 2)],
    "Indices of shape": [
        lambda: ops.scatter(ones(4, 3), ints(2, 2), ones(2, 3)),
        lambda: ops.scatter_reduce(ones(2, 3), ints(3), "sum", axis_size=2),
        lambda: ops.scatter_reduce(ones(2), ints(3), "sum", axis_size=2, enable_index_broadcast=False),
    ],
    "num_classes": [
        lambda: ops.onehot(ints(2), ints() + 1, ones(2), 0),
        lambda: ops.onehot(ints(2), ints(2), ones(2), 0),
    ],
}
BAD_VALUES = {
    "Invalid shape value in reshape: (0, 6)": [lambda: ops.reshape(ones(6), (0, 6))],
    "Invalid shape value in reshape: [-2, 3]": [lambda: ops.reshape_(ones(6), [-2, 3])],
    "Reshape shape can contain at most one '-1' value, but is (-1, -1)": [lambda: ones(6).reshape((-1, -1))],
    "Values in permutation must be less than the tensor's rank 2, unlike (2, 3)": [
        lambda: ops.transpose(ones(2, 2), (0, 2, 3)),
    ],
    "Cannot squeeze": [
        lambda: ops.squeeze(ones(1, 2), [0, -2]),
        lambda: ops.squeeze(ones(1, 2), [2]),
        lambda: ops.squeeze(ones(1, 2), [1]),
    ],
    "strictly increasing": [lambda: ops.histogram(ones(3), [1, 1], False)],
    "equal parts": [lambda: ops.split(ones(5), 2), lambda: ops.split(ones(5), 0)],
    "2 strides": [lambda: ops.subsample(ones(4), [1, 1])],
    "same length": [lambda: ops.slice(ones(2, 2), [0, 0], 1), lambda: ops.slice_(ones(2), 0, axis=[])],
    "at least one": [lambda: ops.concat([]), ops.maximum],
    "`reduction` must be": [lambda: ops.scatter_reduce(ones(2), ints(2), "mean", axis_size=2)],
    "initial_values or axis_size": [lambda: ops.scatter_reduce(ones(2), ints(2), "sum")],
}
BAD_TYPES = {
    "All inputs to a concat operation must have the same type:": [lambda: ops.concat([ones(2), ints(2)])],
    "memory proportion must be a number": [
        lambda: ops.gather(ones(2), ints(1), available_memory_proportion="half"),
        lambda: ops.scatter(ones(2), ints(2), ones(2), available_memory_proportion=[0.5]),
        lambda: ops.scatter_reduce(ones(2), ints(2), "sum", ones(2), available_memory_proportion="half"),
        lambda: ops.topk(ones(2), 1, 0, True, True, "half"),
    ],
    "must be a number or a popxl.Tensor": [lambda: ops.scaled_add(ones(2), ones(2), None)],
    "must be a popxl.Tensor": [
        lambda: ops.add(ones(2), 1),
        lambda: ops.pow(2, ones(2)),
        lambda: ops.log2(2.0),
        lambda: ops.clip([1.0]),
        lambda: ops.isfinite(1.0),
        lambda: ops.logical_and(ones(2), True),
        lambda: ops.where(True, ones(2), ones(2)),
        lambda: ops.cumsum([1]),
        lambda: ops.mean(None),
        lambda: ops.slice([1]),
        lambda: ops.gather(ones(2), [0]),
        lambda: ops.dynamic_slice(ones(2), 0, [0], [1], True),
        lambda: ops.scatter(ones(2), ints(2), 0),
        lambda: ops.scatter_reduce(ones(2), ints(2), "sum", [0, 0]),
        lambda: ops.onehot(ints(2), 3, ones(2), 0),
    ],
}
FOUND_WHEN_COMPILING = {
    "Cannot compare": [lambda: ops.equal(ones(2), ints(2)), lambda: ops.greater(ones(2), halves(2))],
    "does not broadcast": [lambda: ops.scaled_add(ones(2), ones())],
    "out of range": [lambda: ops.softmax(ones(2), 1), lambda: ops.cumsum(ones(2), 1)],
    "does not fill the window": [lambda: ops.dynamic_update(ones(4, 2), ints(), ones(3), [0], [1], True)],
    "needs distinct axes": [
        lambda: ops.dynamic_slice(ones(4), ints(2), [0], [1], True),
        lambda: ops.dynamic_slice(ones(4), ints(), [1], [1], True),
    ],
    "Random values are floats": [
        lambda: ops.random_uniform(ones(2, dtype="uint32"), (3,), dtype=popxl.int32),
        lambda: ops.random_normal(ones(2, dtype="uint32"), (3,), dtype=popxl.float8_143),
    ],
    "[off, on]": [lambda: ops.onehot(ints(2), ints(), ones(3), 0)],
}


def rows(table, *extra):
    return [
        pytest.param(build, re.escape(message), *extra, id=f"{message}-{number}")
        for message, builds in table.items()
        for number, build in enumerate(builds)
    ]


@pytest.mark.usefixtures("in_main_graph")
@pytest.mark.parametrize(
    ("build", "message", "error"),
    rows(INVALID_PROGRAMS, popart_exception) + rows(BAD_VALUES, ValueError) + rows(BAD_TYPES, TypeError),
)
def test_refused_when_built(build, message, error):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(("build", "message"), rows(FOUND_WHEN_COMPILING))
def test_builds_and_is_refused_when_compiled(build, message):
    with popxl.Ir().main_graph:
        build()
    with pytest.raises(popart_exception, match=message):
        evaluate(build)


@pytest.mark.usefixtures("in_main_graph")
def test_operands_must_share_a_graph_and_an_ipu():
    with popxl.ipu(1):
        far = -ones(2)
    with pytest.raises(ValueError, match="different IPUs"):
        ops.concat([-ones(2), far])
    with pytest.raises(ValueError, match="not in the graph"):
        popxl.gir().create_graph(lambda t: ops.maximum(t, far), far)
