import operator
from functools import reduce

import numpy as np
import torch

from popxl import ops
from tests.popxl.ops.table import Case, integers, overwritten, positive, twice

SIGNED = [integers([7, -7, 7, -7, 0]), integers([2, 2, -2, -2, 3])]
INT32 = {"label": "int32", "dtypes": ["int32"]}


def scaled(a, b):
    return lambda x, y: a * x + b * y


CASES = [
    Case("add", ops.add, torch.add, [(2, 1, 4), (3, 1)], wrt=(0, 1)),
    Case("add_", overwritten(ops.add_), twice(torch.add), [(2, 3), (3,)]),
    Case("sub", ops.sub, torch.sub, [(), (2, 3)], wrt=(0, 1)),
    Case("mul", ops.mul, torch.mul, [(2, 3), (2, 1)], wrt=(0, 1)),
    Case("div", ops.div, torch.div, [(2, 3), positive(3)], wrt=(0, 1)),
    Case("div", ops.div, lambda a, b: torch.div(a, b, rounding_mode="trunc"), SIGNED, **INT32),
    Case("fmod", ops.fmod, torch.fmod, [np.linspace(-7, 7, 6).reshape(2, 3), positive(3)], wrt=(0,)),
    Case("fmod", ops.fmod, torch.fmod, SIGNED, **INT32),
    Case("negate", ops.negate, operator.neg, [(2, 3)], wrt=(0,)),
    Case("pow", ops.pow, torch.pow, [positive(2, 3), (3,)], wrt=(0, 1)),
    Case("pow", ops.pow, torch.pow, [[0.0, 0.0, 0.0, 2.0], [0.0, 1.0, 2.0, 0.0]], wrt=(0, 1), label="zeros"),
    Case("pow", lambda t: ops.pow(t, 3), lambda t: t**3, [(2, 3)], wrt=(0,), label="number"),
    Case(
        "maximum", ops.maximum, lambda *ts: reduce(torch.maximum, ts), [(2, 3), (3,), (2, 1)], wrt=(0, 1, 2)
    ),
    Case("maximum", ops.maximum, torch.clone, [(3,)], wrt=(0,), label="one"),
    Case("scaled_add", lambda x, y: ops.scaled_add(x, y, 0.9, -2), scaled(0.9, -2), [(2, 3), (2, 3)]),
    Case(
        "scaled_add",
        lambda x, y, f: [ops.scaled_add(x, y, *ab) for ab in [(f, 0.5), (0.5, f), (f, f)]],
        lambda x, y, f: [scaled(*ab)(x, y) for ab in [(f, 0.5), (0.5, f), (f, f)]],
        [(2, 3), (2, 3), ()],
        label="tensor factors",
    ),
    Case(
        "scaled_add_",
        overwritten(lambda x, y, b: ops.scaled_add_(x, y, b=b)),
        twice(lambda x, y, b: x + b * y),
        [(2, 3), (2, 3), (1,)],
    ),
]
