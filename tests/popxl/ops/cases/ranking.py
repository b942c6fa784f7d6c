import numpy as np

from popxl import ops
from tests.popxl.ops.table import Case, integers

DISTINCT = np.random.default_rng(0).permutation(30).reshape(2, 5, 3) - 15.0
TIED = [[1.0, 3.0, 3.0, 1.0], [1.0, 3.0, 0.0, 0.0]]


def top(k, axis, largest, values=DISTINCT, **options):
    return Case(
        "topk",
        lambda t: ops.topk(t, k, axis, largest, True),
        lambda t: t.topk(k, axis, largest),
        [values],
        label=f"{k} {axis} {largest} {values.dtype}",
        **options,
    )


def counted(levels, absolute):
    return lambda t: np.bincount(np.digitize(abs(t) if absolute else t, levels).ravel(), minlength=4)


CASES = [
    *(
        Case(
            name,
            lambda t, name=name: [getattr(ops, name)(t), getattr(ops, name)(t, -1, True)],
            lambda t, name=name: [getattr(t, name)(0), getattr(t, name)(-1, True)],
            [TIED],
        )
        for name in ("argmax", "argmin")
    ),
    top(2, 1, True, wrt=(0,)),
    top(3, -1, False, wrt=(0,)),
    top(2, 0, False, integers([5, -(2**31), 2**31 - 1, 0]), dtypes=["int32"]),
    top(2, 0, False, integers([5, 2**32 - 1, 0, 7], "uint32"), dtypes=["uint32"]),
    *(
        Case(
            "histogram",
            lambda t, absolute=absolute: ops.histogram(t, [-1, 0, 2], absolute),
            counted([-1, 0, 2], absolute),
            [[[-3.0, -1.0, -0.5, -0.0], [0.0, 1.5, 2.0, np.inf]]],
            label=f"absolute {absolute}",
        )
        for absolute in (False, True)
    ),
]
