import torch

import popxl
from popxl import ops
from tests.popxl.ops.table import Case, integers

CASES = [
    Case("identity", ops.identity, torch.clone, [(2, 3)], wrt=(0,)),
    Case("detach", lambda t: t * ops.detach(t), lambda t: t * t.detach(), [(2, 3)], wrt=(0,)),
    Case("detach_", lambda t: t * ops.detach_(t), lambda t: t * t.detach(), [(2, 3)], wrt=(0,)),
    Case("cast", lambda t: ops.cast(t, popxl.float32), torch.clone, [(2, 3)], wrt=(0,), label="float"),
    Case("cast", lambda t: ops.cast(t, popxl.int32), torch.Tensor.long, [[-1.9, 0.5, 2.7]], label="int"),
    Case("cast", lambda t: ops.cast(t, popxl.bool), torch.Tensor.bool, [[-0.5, 0.0, 2.0]], label="bool"),
    Case(
        "cast", lambda t: ops.cast(t, popxl.half), torch.Tensor.double, [integers([-3, 9])], label="from-int"
    ),
]
