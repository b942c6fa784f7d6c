"""Patterns of large-model programs that use many parts of the addons at once."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Embedding, LayerNorm
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.patterns import apply_pre_alias_patterns

STEPS, ROWS, WIDTH, VOCABULARY, BLOCKS = 2, 4, 6, 32, 2
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(VOCABULARY, WIDTH)).astype("float32")
QUERY = RNG.normal(size=(WIDTH, WIDTH)).astype("float32")
MASK = np.triu(np.full((ROWS, ROWS), -1e4, "float32"), 1)
TOKENS, LABELS = RNG.integers(0, VOCABULARY, (2, STEPS, ROWS), "int32")


def attend(queries, keys, mask):
    return ops.softmax(queries @ keys.T + mask, axis=-1) @ keys


class Attention(addons.Module):
    """Causal attention that calls one graph for each block of queries."""

    def __init__(self):
        super().__init__()
        self.norm = LayerNorm()

    def build(self, x):
        keys = self.norm(x)
        queries = keys @ self.add_variable_input("query", partial(np.copy, QUERY))
        rows = ROWS // BLOCKS
        blocks = [
            (queries[start : start + rows], popxl.constant(MASK[start : start + rows]))
            for start in range(0, ROWS, rows)
        ]
        graph = popxl.gir().create_graph(attend, blocks[0][0], keys, blocks[0][1])
        return x + ops.concat_([ops.call(graph, q, keys, mask)[0] for q, mask in blocks], axis=0)


class TiedModel(addons.Module):
    """Each replica holds half of the vocabulary, for both the embedding and the head."""

    def build(self, tokens, labels):
        group = popxl.gir().replica_grouping()
        shards = partial(self.add_variable_input, replica_grouping=group.transpose())
        table = shards("table", iter(addons.shard(TABLE, 2, 0)))
        offset = shards("offset", Embedding.get_offsets(VOCABULARY, 2), popxl.int32)
        x = replicated_all_reduce_identical_grad_inputs(ops.gather(table, tokens - offset, zero_OOR=True))
        self.attention = Attention()
        x = replicated_all_reduce_identical_inputs(self.attention(x))
        return cross_entropy_sharded_loss(x @ table.T, labels - offset)


def reference():
    table, query = (torch.tensor(a, requires_grad=True) for a in (TABLE, QUERY))
    x = table[torch.tensor(TOKENS)]
    keys = torch.layer_norm(x, (WIDTH,))
    x = x + (keys @ query @ keys.mT + torch.tensor(MASK)).softmax(-1) @ keys
    losses = torch.nn.functional.cross_entropy(
        (x @ table.T).mT, torch.tensor(LABELS).long(), reduction="none"
    ).mean(1)
    losses.mean().backward()
    return losses.detach().numpy(), table.grad.numpy(), query.grad.numpy()


@pytest.mark.parametrize("recompute", [False, True])
def test_a_tied_sharded_model_with_recomputed_blocks_of_attention_matches_torch(recompute):
    ir = popxl.Ir(2)
    ir.num_host_transfers = STEPS
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    with ir.main_graph, popxl.in_sequence():
        inputs = addons.InputStreams(tokens=((ROWS,), popxl.int32), labels=((ROWS,), popxl.int32))
        outputs = addons.OutputStreams(loss=((), popxl.float32))
        factories, forward = TiedModel().create_graph(*(stream.spec for stream in inputs))
        (block,) = map(addons.GraphWithNamedArgs, forward.graph.called_graphs)
        block_gradient = addons.recompute_graph(
            addons.autodiff(block, grads_required=block.graph.inputs[:-1])
        )
        trained = forward.args.copy()
        trained.pop("offset")
        accumulators, gradient = addons.autodiff_with_accumulation(
            forward,
            trained.tensors,
            called_graphs_grad_info={block.graph: block_gradient.grad_graph_info},
            replica_groupings=factories.replica_groupings,
        )
        popxl.transforms.decompose_sum(gradient.graph)
        gradient = addons.recompute_graph(gradient) if recompute else gradient

        ones = addons.batch_serial_buffer(forward.graph.outputs[0], STEPS)
        for step in range(STEPS):
            ops.remote_store(ones, step, popxl.constant(1.0))
        loads = dict(zip(forward.graph.inputs, inputs, strict=False)) | {
            gradient.graph.inputs[0]: (ones, None)
        }
        serial_forward, serial_gradient = addons.batch_serialise_fwd_and_grad(
            forward, gradient, forward.args, STEPS, loads, {forward.graph.outputs[0]: outputs.loss}, {}
        )
        buffers = addons.named_variable_buffers(factories, shard_over_dict=False)
        factories.init_remote(buffers)
        load, names = addons.load_remote_graph(buffers, use_io_tiles=True)
        weights, means = addons.NamedTensors.pack(names, load.call(0)), accumulators.init()
        serial_forward.graph.bind(weights).call(0)
        weights.update(means)
        serial_gradient.graph.bind(weights).call(0)
    apply_pre_alias_patterns(ir)

    data = [addons.tensor_parallel_input(x, 2, 2) for x in (TOKENS, LABELS)]
    with addons.TaskSession(inputs, outputs, means, ir=ir, device_desc="ipu_hw") as session:
        losses = session.run(dict(zip(session.inputs, data, strict=True)))[outputs.loss]
    found = session.get_named_tensors_data().accum
    results = (losses[:, 0], addons.unshard(found.table, 0), found.attention.query)
    for result, expected in zip(results, reference(), strict=True):
        assert_allclose(result, expected, atol=1e-4)
