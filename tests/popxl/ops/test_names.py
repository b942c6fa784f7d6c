"""The names of results, by which programs sort tensors and tell them apart."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import collectives, var_updates
from popxl_addons import NamedTensors
from popxl_addons.ops import replicated_all_reduce_TP as tensor_parallel
from popxl_addons.ops import replicated_strided_collectives as strided

FUNCTIONS = [
    collectives.replica_sharded_slice,
    collectives.replicated_slice,
    collectives.replicated_all_gather,
    collectives.replicated_all_reduce,
    collectives.replicated_all_reduce_,
    collectives.replicated_reduce_scatter,
    lambda t: collectives.all_reduce([t], [0])[0],
    tensor_parallel.replicated_all_reduce_identical_inputs,
    strided.replicated_all_gather_strided,
    strided.replicated_all_reduce_strided,
    ops.flatten,
    ops.flatten_,
    ops.transpose,
    ops.transpose_,
    ops.detach,
    ops.print_tensor,
    ops.relu_,
    lambda t: ops.split(t, 2)[1],
    lambda t: ops.add_(t, t),
    lambda t: ops.scaled_add_(t, t),
    lambda t: var_updates.accumulate_(t, t),
    lambda t: var_updates.adam_var_update(t, t, t, t),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_sort_as_their_inputs_do(function):
    with popxl.Ir(2).main_graph:
        variables = {name: popxl.variable(np.ones((2, 4)), name=name) for name in "abcdefghijklmn"}
        results = NamedTensors.from_dict({name: function(v) for name, v in variables.items()})
    assert [t.name[:2] for t in results.tensors] == [f"{name}_" for name in variables]


def test_the_parts_of_a_split_sort_in_order(ir):
    parts = ops.split(popxl.variable(np.ones(12)), 12)
    assert sorted(parts, key=lambda t: t.name) == parts


def test_a_long_chain_keeps_its_stem_and_stays_short(ir):
    with popxl.name_scope("layer"):
        t = popxl.variable(1.0, name="bias")
        for _ in range(200):
            t = ops.relu_(t)
    assert t.name.startswith("layer/bias_")
    assert len(t.name) < 300
