import torch
from torch.nn import functional

from popxl import ops
from tests.popxl.ops.table import Case, integers, overwritten, twice

REPEATED = integers([[2, 0], [2, 1]])
STRAYING = integers([-1, 2, 3, 0, 2**31 - 1])


def take(t, indices, axis):
    return t.movedim(axis, 0)[indices].movedim(
        tuple(range(indices.ndim)), tuple(range(axis % t.ndim, axis % t.ndim + indices.ndim))
    )


def take_or_zero(t, indices):
    return torch.stack([t[i] if 0 <= i < len(t) else t[0] * 0 for i in indices.tolist()])


def gathering(name, indices, axis, label=""):
    return Case(
        name,
        lambda t, i: getattr(ops, name)(t, i, axis),
        lambda t, i: take(t, i, axis),
        [(3, 4, 5), indices],
        wrt=(0,),
        label=label,
    )


def onehot(indices, values, axis):
    return ops.onehot(indices, indices._ensure_tensor(3), values, axis)


def replaced(t, key, update):
    t = t.clone()
    t[key] = update
    return t


CASES = [
    gathering("gather", REPEATED, 0),
    gathering("gather", REPEATED.astype("uint32"), -2, "uint32"),
    gathering("gather", integers(4), -1, "scalar"),
    gathering("tied_gather", REPEATED, 1),
    gathering("groupedgather", REPEATED, 0, "one group"),
    *(
        Case(
            "gather",
            lambda t, i: ops.gather(t, i, zero_OOR=True),
            take_or_zero,
            [(3, 2), STRAYING.astype(dtype)],
            wrt=(0,),
            label=f"out of range {dtype}",
        )
        for dtype in ("int32", "uint32")
    ),
    Case(
        "groupedgather",
        lambda t, i: ops.groupedgather(t, i, axis=-1, group_size=2),
        lambda t, i: torch.stack([t[g][:, i[g]] for g in range(2)]),
        [(2, 4, 3), integers([[[2, 0], [2, 1]], [[1, 1], [0, 2]]])],
        wrt=(0,),
    ),
    Case(
        "onehot",
        lambda i, values: [onehot(i, values, axis) for axis in (-1, 0, -2)],
        lambda i, values: [values[functional.one_hot(i, 3).movedim(-1, axis)] for axis in (-1, 0, -2)],
        [REPEATED, (2,)],
        wrt=(1,),
    ),
    Case(
        "onehot",
        lambda i, values: onehot(i, values, 1),
        lambda i, values: values[(i[:, None] == torch.arange(3)).long()],
        [STRAYING, integers([5, 7])],
        label="out of range",
        dtypes=["int32"],
    ),
    Case(
        "dynamic_slice",
        lambda t, i: ops.dynamic_slice(t, i, [2, 0], [3, 1], False),
        lambda t, i: t[2:3, :, 1:4],
        [(3, 2, 5), integers([[1], [2]], "uint32")],
        wrt=(0,),
    ),
    Case(
        "dynamic_slice",
        lambda t, i: ops.dynamic_slice(t, i, [1], [2], True),
        lambda t, i: t[:, 3:5],
        [(2, 5), 3.0],
        wrt=(0,),
        label="float scalar index",
    ),
    Case(
        "dynamic_update",
        lambda t, i, u: ops.dynamic_update(t, i, u, [0, 2], [2, 3], False),
        lambda t, i, u: replaced(t, (slice(1, 3), ..., slice(2, 5)), u),
        [(3, 2, 5), integers([1, 2]), (2, 2, 3)],
        wrt=(0, 2),
    ),
    Case(
        "dynamic_update",
        lambda t, i, u: ops.dynamic_update(t, i, u, [0], [1], True),
        lambda t, i, u: replaced(t, 2, u),
        [(3, 4), integers(2), (4,)],
        wrt=(0, 2),
        label="without the leading 1",
    ),
    Case(
        "dynamic_update_",
        overwritten(lambda t, i, u: ops.dynamic_update_(t, i, u, [1], [2], True)),
        twice(lambda t, i, u: replaced(t, (..., slice(1, 3)), u)),
        [(3, 4), integers([1]), (3, 2)],
    ),
]
