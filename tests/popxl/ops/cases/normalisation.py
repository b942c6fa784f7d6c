from functools import partial

import torch.nn.functional as F

from popxl import ops
from tests.popxl.ops.table import Case, positive

CASES = [
    Case(
        "group_norm",
        partial(ops.group_norm, num_groups=2, eps=0.1),
        lambda x, w, b: F.group_norm(x, 2, w, b, eps=0.1),
        [(3, 6, 2, 5), (6,), (6,)],
        wrt=(0, 1, 2),
    ),
    Case(
        "layer_norm",
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, (7,), w, b),
        [(3, 7), (7,), (7,)],
        (0, 1, 2),
    ),
    Case(
        "layer_norm",
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, (3, 4)) * w[:, None] + b[:, None],
        [(2, 3, 4), (3,), (3,)],
        wrt=(1,),
        label="rank-3",
    ),
    Case(
        "batch_norm_inference",
        partial(ops.batch_norm_inference, epsilon=0.1),
        lambda x, scale, bias, mean, var: F.batch_norm(x, mean, var, scale, bias, eps=0.1),
        [(2, 3, 4, 2), (3,), (3,), (3,), positive(3)],
    ),
]
