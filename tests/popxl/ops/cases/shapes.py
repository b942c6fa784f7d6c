import numpy as np
import torch

from popxl import ops
from tests.popxl.ops.table import Case

SHAPE = (2, 3, 4)


def copy_and_view(name, arguments, reference, shape=SHAPE, label=""):
    return [
        Case(op, lambda t, op=op: getattr(ops, op)(t, *arguments), reference, [shape], wrt, label)
        for op, wrt in ((name, (0,)), (f"{name}_", ()))
    ]


def like_numpy(*key):
    """Through positions, since PyTorch takes no negative step."""
    return lambda t: t.flatten()[np.arange(t.numel()).reshape(t.shape)[key].copy()]


CASES = [
    *copy_and_view("reshape", [(4, -1)], lambda t: t.reshape(4, 6)),
    *copy_and_view("flatten", [], torch.flatten),
    *copy_and_view("transpose", [(1, -1, 0)], lambda t: t.permute(1, 2, 0)),
    *copy_and_view("slice", [[1, None], [None, 0], [2, -1], [-1, 1]], like_numpy(*np.s_[:, :0:-1, 1::2])),
    Case("reshape", lambda t: ops.reshape(t, []), torch.squeeze, [(1, 1)], wrt=(0,), label="scalar"),
    Case("transpose", ops.transpose, lambda t: t.permute(2, 1, 0), [SHAPE], wrt=(0,), label="reversed"),
    Case(
        "squeeze",
        lambda t: [ops.squeeze(t), ops.squeeze(t, [-1]), ops.squeeze(t, [])],
        lambda t: [t.squeeze(), t.squeeze(-1), t + 0],
        [(1, 3, 1)],
        wrt=(0,),
    ),
    Case(
        "subsample",
        lambda t: [ops.subsample(t, 2), ops.subsample(t, [1, 2]), ops.subsample(t, np.array([5, 1, 3]))],
        lambda t: [t[::2], t[:, ::2], t[::5, :, ::3]],
        [(3, 3, 4)],
        wrt=(0,),
    ),
    *(
        Case(
            name,
            lambda a, b, name=name: getattr(ops, name)(iter([a, b, a]), -1),
            lambda a, b: torch.cat([a, b, a], -1),
            [(2, 3), (2, 1)],
            wrt=(0, 1),
        )
        for name in ("concat", "concat_")
    ),
    Case("split", lambda t: ops.split(t, 2, -1), lambda t: t.chunk(2, -1), [SHAPE], wrt=(0,)),
    Case(
        "split",
        lambda t: ops.split(t, [1, 3, 1])[1],
        lambda t: t[1:4],
        [(5, 2)],
        wrt=(0,),
        label="one part used",
    ),
]
