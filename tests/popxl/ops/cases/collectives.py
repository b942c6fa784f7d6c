from popxl.ops import collectives
from tests.popxl.ops.table import Case


def _across_ipus(op, reference):
    def build(*ts):
        return getattr(collectives, op)(ts, ipus=[0] * len(ts))

    return Case(op, build, reference, [(2, 3)] * 3, wrt=(0, 1, 2))


def _with_gradient_of(value, carrier):
    return value.detach() + (carrier - carrier.detach())


CASES = [
    _across_ipus("all_reduce", lambda *ts: [sum(ts) for _ in ts]),
    _across_ipus("all_reduce_identical_inputs", lambda *ts: [_with_gradient_of(t, sum(ts)) for t in ts]),
    _across_ipus("all_reduce_identical_grad_inputs", lambda *ts: [_with_gradient_of(sum(ts), t) for t in ts]),
]

TESTED_IN = {
    "tests/popxl/ops/test_collectives.py": [
        "replica_sharded_slice",
        "replicated_all_gather",
        "replicated_all_reduce",
        "replicated_all_reduce_",
        "replicated_reduce_scatter",
        "replicated_slice",
    ]
}
