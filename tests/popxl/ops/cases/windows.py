from functools import partial

import torch
import torch.nn.functional as F

from popxl import ops
from tests.popxl.ops.table import Case


def _average_of_real_elements(x, size, stride, padding):
    def total(y):
        return F.avg_pool2d(F.pad(y, padding), size, stride)

    return total(x) / total(torch.ones_like(x))


def _pool(op, label, shape, reference, **settings):
    return Case(op, partial(getattr(ops, op), **settings), reference, [shape], wrt=(0,), label=label)


CASES = [
    Case("conv", ops.conv, F.conv2d, [(2, 3, 6, 5), (4, 3, 3, 2)], wrt=(0, 1)),
    Case(
        "conv",
        partial(ops.conv, stride=(2, 1), padding=(1, 0, 2, 3), groups=3),
        lambda x, w: F.conv2d(F.pad(x, (0, 3, 1, 2)), w, stride=(2, 1), groups=3),
        [(2, 3, 6, 5), (6, 1, 3, 2)],
        wrt=(0, 1),
        label="depthwise",
    ),
    Case("conv_transpose", ops.conv_transpose, F.conv_transpose1d, [(2, 3, 5), (3, 4, 2)], label="1d"),
    Case("conv_transpose", ops.conv_transpose, F.conv_transpose3d, [(1, 2, 3, 2, 4), (2, 3, 2, 3, 1)]),
    _pool("average_pool", "stride-1", (2, 3, 7), lambda x: F.avg_pool1d(x, 3, 1), kernel_size=(3,)),
    _pool(
        "average_pool",
        "ceil",
        (1, 2, 5, 6, 4),
        lambda x: F.avg_pool3d(x, 3, 2, (1, 0, 1), ceil_mode=True, count_include_pad=False),
        kernel_size=(3, 3, 3),
        stride=(2, 2, 2),
        padding=(1, 0, 1, 1, 0, 1),
        ceil_mode=True,
    ),
    _pool(
        "average_pool",
        "same_lower",
        (2, 2, 5, 6),
        lambda x: _average_of_real_elements(x, (2, 3), 2, (1, 0, 1, 0)),
        kernel_size=(2, 3),
        stride=(2, 2),
        auto_pad="same_lower",
    ),
    _pool(
        "average_pool",
        "dilated",
        (1, 2, 7),
        lambda x: (x[..., :-3] + x[..., 3:]) / 2,
        kernel_size=(2,),
        dilation=(3,),
    ),
    _pool(
        "max_pool",
        "dilated",
        (2, 2, 8, 7),
        lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (2, 3)),
        kernel_size=(3, 2),
        stride=(2,),
        padding=(1, 0, 1),
        dilation=(2, 3),
    ),
    _pool(
        "max_pool",
        "ceil",
        (1, 2, 5, 4, 6),
        lambda x: F.max_pool3d(x, (2, 3, 3), 2, ceil_mode=True),
        kernel_size=(2, 3, 3),
        stride=(2, 2, 2),
        ceil_mode=True,
    ),
    _pool(
        "max_pool",
        "long-same_upper",
        (2, 2, 40),
        lambda x: F.max_pool1d(F.pad(x, (9, 10), value=-torch.inf), 20, 3),
        kernel_size=(20,),
        stride=(3,),
        auto_pad="same_upper",
    ),
]
