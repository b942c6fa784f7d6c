from functools import partial

import torch
import torch.nn.functional as F

from popxl import ops
from tests.popxl.ops.table import Case, integers, positive

LABELS = [[0, 3, 1], [3, 2, 2]]
PADDED_LABELS = [[0, -100, 1], [3, 2, -100]]
PROBABILITIES = positive(2, 3, 4) / positive(2, 3, 4).sum(-1, keepdims=True)


def _nll(log_probs, labels, **settings):
    return F.nll_loss(log_probs.movedim(-1, 1), labels, **settings)


def _with_softmax_grad(probs, labels, loss_grad, **settings):
    logits = probs.log().requires_grad_()
    loss = _nll(logits.log_softmax(-1), labels, **settings)
    return _nll(probs.log(), labels, **settings), *torch.autograd.grad(loss, logits, loss_grad)


CASES = [
    *(
        Case(
            "nll_loss",
            partial(ops.nll_loss, ignore_index=-100, reduction=reduction),
            lambda p, labels, reduction=reduction: _nll(p.log(), labels, reduction=reduction),
            [PROBABILITIES, integers(PADDED_LABELS)],
            wrt=(0,),
            label=reduction,
        )
        for reduction in ("mean", "sum", "none")
    ),
    Case(
        "nll_loss", partial(ops.nll_loss, log_prob=True), _nll, [(2, 3, 4), integers(LABELS, "uint32")], (0,)
    ),
    *(
        Case(
            "nll_loss_with_softmax_grad",
            partial(ops.nll_loss_with_softmax_grad, ignore_index=3, reduction=reduction),
            partial(_with_softmax_grad, ignore_index=3, reduction=reduction),
            [PROBABILITIES, integers(LABELS, "uint32"), loss_grad],
            label=reduction,
        )
        for reduction, loss_grad in (("mean", ()), ("none", (2, 3)))
    ),
]
