import torch

from popxl import ops
from popxl.ops.scatters import grouped_scatter_reduce
from tests.popxl.ops.table import Case, integers

DISTINCT = integers([[3, 0, 1], [2, 3, 0]])
REPEATED = integers([[3, 0, 3], [1, 1, 1]])
IN_TORCH = {"sum": "sum", "min": "amin", "max": "amax"}


def reduced(reduction, data, indices, initial=None):
    """Along the last axis, into an extent of 4."""
    start = data.new_zeros(*data.shape[:-1], 4) if initial is None else initial
    indices = indices.expand_as(data)
    if reduction == "none":
        return start.scatter(-1, indices, data)
    return start.scatter_reduce(-1, indices, data, IN_TORCH[reduction], include_self=initial is not None)


def cases_of(reduction):
    indices = DISTINCT if reduction == "none" else REPEATED
    return [
        Case(
            "scatter_reduce",
            lambda d, i, line: [ops.scatter_reduce(d, x, reduction, axis=-1, axis_size=4) for x in (i, line)],
            lambda d, i, line: [reduced(reduction, d, x) for x in (i, line)],
            [(2, 3), indices, indices[0]],
            wrt=(0,),
            label=reduction,
        ),
        Case(
            "scatter_reduce",
            lambda d, i, initial: ops.scatter_reduce(d, i, reduction, initial, axis=1),
            lambda d, i, initial: reduced(reduction, d, i, initial),
            [(2, 3), indices, (2, 4)],
            wrt=(0, 2),
            label=f"{reduction} from initial values",
        ),
        Case(
            "grouped_scatter_reduce",
            lambda d, i, initial: grouped_scatter_reduce(d, i, reduction, initial, axis=2, group_size=2),
            lambda d, i, initial: reduced(reduction, d, i[:, None], initial),
            [(2, 5, 3), indices, (2, 5, 4)],
            wrt=(0, 2),
            label=reduction,
            dtypes=["float32"],
        ),
    ]


def scattering(label, indices, values, reference, axis=1):
    return Case(
        "scatter",
        lambda t, i, v: ops.scatter(t, i, v, axis),
        reference,
        [(2, 4), indices, values],
        wrt=(0, 2),
        label=label,
    )


CASES = [
    scattering("elements", DISTINCT, (2, 3), lambda t, i, v: t.scatter(1, i, v), axis=-1),
    scattering("columns", DISTINCT[:1], (2, 3), lambda t, i, v: t.index_copy(1, i[0], v)),
    scattering("corner", integers([[1, 0, 1]]), (1, 3), lambda t, i, v: t.scatter(0, i, v), axis=0),
    scattering(
        "out of range", integers([-1, 2, 4]), (2, 3), lambda t, i, v: t.index_copy(1, i[1:2], v[:, 1:2])
    ),
    *(case for reduction in ("sum", "min", "max", "none") for case in cases_of(reduction)),
    Case(
        "scatter_reduce",
        lambda d, i: ops.scatter_reduce(d, i, "sum", axis=1, axis_size=4, enable_index_broadcast=False),
        lambda d, i: reduced("sum", d[:2, :3], i),
        [(3, 5), REPEATED],
        label="corner",
    ),
    Case(
        "scatter_reduce",
        lambda d, i: ops.scatter_reduce(d, i, "max", axis_size=3),
        lambda d, i: torch.tensor([-5, 0, 0]),
        [integers([-7, -5, 9, 9]), integers([0, 0, -1, 3])],
        label="int32 out of range",
        dtypes=["int32"],
    ),
]
