import torch

from popxl import ops
from tests.popxl.ops.table import Case, integers, positive

SHAPE = (2, 3, 4)
# The arguments, and the axes that they stand for.
OVER = [({}, (0, 1, 2)), ({"axis": -2}, (1,)), ({"axis": [2, 0], "keepdims": True}, (0, 2))]
INTEGERS = integers([[7, -2, 3], [-7, -2, 1]])

ALONG_LAST_AXIS = {
    "sum": lambda t: t.sum(-1),
    "mean": lambda t: t.mean(-1),
    "prod": lambda t: t.prod(-1),
    "max": lambda t: t.amax(-1),
    "min": lambda t: t.amin(-1),
    "median": lambda t: t.median(-1).values,
    "l1": lambda t: t.norm(1, -1),
    "l2": lambda t: t.norm(2, -1),
    "sumsquare": lambda t: t.square().sum(-1),
    "logsum": lambda t: t.sum(-1).log(),
    "logsumexp": lambda t: t.logsumexp(-1),
}


def pooled(reduce, t, axes, keepdims):
    result = reduce(t.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)))
    return result.reshape([1 if a in axes else n for a, n in enumerate(t.shape)]) if keepdims else result


def reduction(name, reduce):
    return Case(
        name,
        lambda t: [getattr(ops, name)(t, **arguments) for arguments, _ in OVER],
        lambda t: [pooled(reduce, t, axes, "keepdims" in arguments) for arguments, axes in OVER],
        [positive(*SHAPE) if name == "logsum" else SHAPE],
        wrt=(0,),
    )


def blockwise_softmax(t, axis):
    return t.flatten(axis).softmax(-1).reshape(t.shape)


CASES = [
    *(reduction(name, reduce) for name, reduce in ALONG_LAST_AXIS.items()),
    Case(
        "sum",
        lambda t: [getattr(ops, name)(t, []) for name in ("sum", "mean", "prod", "max", "median")],
        lambda t: [t + 0] * 5,
        [(2, 3)],
        wrt=(0,),
        label="and others over no axes",
    ),
    Case(
        "mean",
        lambda t: [getattr(ops, name)(t, 1) for name in ("mean", "sum", "prod", "max", "median", "l1")],
        lambda t: [torch.tensor(row) for row in ([2, -2], [8, -8], [-42, 14], [7, 1], [3, -2], [12, 10])],
        [INTEGERS],
        label="and others on int32",
        dtypes=["int32"],
    ),
    Case("mean", ops.mean, torch.mean, [[30000.0] * 4096], label="sum beyond float16"),
    Case("l2", ops.l2, torch.norm, [[3000.0, 4000.0]], wrt=(0,), label="squares beyond float16"),
    Case(
        "prod",
        lambda t: ops.prod(t, 1),
        lambda t: t.prod(1),
        [[[2.0, 0.0, 3.0], [0.0, 0.0, 5.0]]],
        wrt=(0,),
        label="zeros",
    ),
    Case("logsumexp", ops.logsumexp, lambda t: t.logsumexp(0), [[200.0, 201.0]], wrt=(0,), label="large"),
    Case("lamb_square", ops.lamb_square, lambda t: t.square().sum(), [[[300.0, 400.0], [1.0, 2.0]]]),
    Case(
        "cumsum",
        lambda t: [ops.cumsum(t), ops.cumsum(t, -1)],
        lambda t: [t.cumsum(0), t.cumsum(-1)],
        [SHAPE],
        wrt=(0,),
    ),
    Case("cumsum", ops.cumsum, lambda t: t.cumsum(0), [INTEGERS], label="int32", dtypes=["int32"]),
    Case(
        "softmax",
        lambda t: [ops.softmax(t, axis) for axis in (0, 1, -1)],
        lambda t: [blockwise_softmax(t, axis) for axis in (0, 1, -1)],
        [SHAPE],
        wrt=(0,),
    ),
    Case(
        "softmax",
        lambda t: ops.softmax(t, 0),
        lambda t: t.softmax(0),
        [[1000.0, 1001.0, -float("inf")]],
        wrt=(0,),
        label="large",
    ),
]
