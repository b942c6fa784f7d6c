import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import pipelined_execution
from popxl_addons.layers import Linear
from popxl_addons.transforms.pipelining import Pipelining
from tests.harness import graph_count, load, op_types, run, store

STEPS = 8
DATA = np.arange(1, 2 * STEPS + 1, dtype=np.float32).reshape(STEPS, 2)


@pytest.fixture
def ir():
    made = popxl.Ir()
    made.num_host_transfers = STEPS
    with made.main_graph:
        yield made


def zeros():
    return popxl.variable(np.zeros(2, np.float32))


def test_micro_batches_pass_through_the_stages_in_order(ir):
    with pipelined_execution(STEPS) as p:
        with p.stage(0), popxl.ipu(0):
            source, x = load((2,))
            x = (x + 1).copy_to_ipu(1)
        with p.stage(1), popxl.ipu(1):
            x = (x * 2).copy_to_ipu(2)
        with p.stage(2), popxl.ipu(2):
            sink = store(x - 3)
    assert graph_count(ir) == 1 + 4 + 3 + 2
    assert op_types(ir.main_graph) == ["Call"]
    with pytest.raises(ValueError, match="is not in the graph"):
        x + 1
    np.testing.assert_array_equal(run(ir, {source: DATA})[0][sink], (DATA + 1) * 2 - 3)


def test_ops_can_be_staged_by_their_ipus(ir):
    source, x = load((2,))
    x = (x + 1).copy_to_ipu(1)
    with popxl.ipu(1):
        sink = store(x * x)
    Pipelining(ir.main_graph, STEPS).apply()
    np.testing.assert_array_equal(run(ir, {source: DATA})[0][sink], (DATA + 1) ** 2)


def test_a_value_stays_with_its_micro_batch_without_a_copy_or_a_stash(ir):
    with popxl.in_sequence(), pipelined_execution(STEPS) as p:
        with p.stage(0):
            source, x = load((2,))
            view, copied = x.reshape_((1, 2)), (x * 3).copy_to_ipu(0)
        with p.stage(1):
            view += 100
            forwarded = copied.copy_to_ipu(0)
        with p.stage(2):
            late_copy = forwarded.copy_to_ipu(0) + 1
        with p.stage(3):
            sinks = [store(x * 1), store(copied), store(late_copy)]
    outputs, _ = run(ir, {source: DATA})
    np.testing.assert_array_equal([outputs[s] for s in sinks], [DATA + 100, 3 * DATA, 3 * DATA + 1])


def test_the_schedule_decides_what_a_stage_sees_of_the_writes_of_another(ir):
    first, last = zeros(), zeros()
    transposed = last.T_
    with popxl.in_sequence():
        with pipelined_execution(STEPS) as p:
            with p.stage(0):
                updated = ops.add_(first, popxl.constant(1.0))
                read_in_body, stored, copied = store(transposed * 1), store(last), last.copy_to_ipu(0, 0)
            with p.stage(1):
                copy_read = store(copied * 1)
            with p.stage(2):
                ops.add_(last, popxl.constant(1.0))
                read_ahead = store(updated * 1)
        after = store(first + last)
    outputs, session = run(ir, {})
    assert outputs[read_in_body][:, 0].tolist() == [0, 0, 0, 1, 2, 3, 4, 5]
    assert outputs[stored][:, 0].tolist() == outputs[copy_read][:, 0].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert outputs[read_ahead][:, 0].tolist() == [3, 4, 5, 6, 7, 8, 8, 8]
    assert outputs[after][0, 0] == 2 * STEPS and session.get_tensor_data(first)[0] == STEPS


def test_a_tensor_updated_before_the_block_needs_no_sequence(ir):
    v = ops.add_(zeros(), popxl.constant(5.0))
    with pipelined_execution(STEPS) as p, p.stage(0):
        v += 1
        sink = store(v)
    assert run(ir, {})[0][sink][:, 0].tolist() == list(range(6, 6 + STEPS))


def test_a_stage_s_own_later_writes_do_not_reach_its_stores_and_copies(ir):
    with pipelined_execution(STEPS) as p:
        with p.stage(0):
            source, x = load((2,))
            before, copied = store(x), x.copy_to_ipu(0)
            ops.add_(x, popxl.constant(1.0))
            after = store(x)
        with p.stage(1):
            sink = store(copied * 1)
    outputs, _ = run(ir, {source: DATA})
    np.testing.assert_array_equal([outputs[s] for s in (before, sink, after)], [DATA, DATA, DATA + 1])


def test_a_stash_gives_the_value_of_the_same_micro_batch_on_every_run(ir):
    count = popxl.variable(0, popxl.int32, "count")
    with popxl.in_sequence(), pipelined_execution(STEPS) as p:
        with p.stage(0):
            source, x = load((2,))
            ops.add_(count, popxl.constant(1))
            with p.stage(1):
                y = x * 2
        with p.stage(2):
            scalar = p.stash_and_restore_tensor(count, from_stage=0)
            sinks = store(scalar), store(p.stash_and_restore_tensor(y))
    assert graph_count(ir) == 1 + 4 + 3 + 2 + 2 * 2
    made = sorted(
        (v.name.split("__")[0], v.shape, v.dtype.name) for v in ir.main_graph.variables if v is not count
    )
    assert made == [("counter", (1,), "uint32")] * 4 + [
        ("stash", (2, 2), "float32"),
        ("stash", (3,), "int32"),
    ]
    outputs, _ = run(ir, {source: DATA}, runs=2)
    np.testing.assert_array_equal(outputs[sinks[0]], np.arange(STEPS) + STEPS + 1)
    np.testing.assert_array_equal(outputs[sinks[1]], 2 * DATA)


def test_a_stashed_shard_keeps_its_meta_shape():
    ir = popxl.Ir(2)
    ir.num_host_transfers = 4
    with ir.main_graph, pipelined_execution(4) as p:
        with p.stage(0):
            source, x = load((2, 1))
            shard = ops.collectives.replica_sharded_slice(x)
        with p.stage(1):
            sink = store(ops.collectives.replicated_all_gather(p.stash_and_restore_tensor(shard)))
    data = np.repeat(DATA[:4].reshape(4, 1, 2, 1), 2, axis=1)
    np.testing.assert_array_equal(run(ir, {source: data})[0][sink], data)


def test_a_pipeline_can_be_in_a_subgraph(ir):
    source = popxl.h2d_stream((2,), popxl.float32)

    def accumulate(total: popxl.TensorByRef):
        with pipelined_execution(STEPS // 2) as p:
            with p.stage(0):
                x = ops.host_load(source) + 1
            with p.stage(1):
                total += p.stash_and_restore_tensor(x) * x

    total = zeros()
    ops.repeat(ir.create_graph(accumulate, total), 2, total)
    np.testing.assert_array_equal(run(ir, {source: DATA})[1].get_tensor_data(total), ((DATA + 1) ** 2).sum(0))


def test_training_with_stashed_activations_matches_torch(ir):
    class Layer(addons.Module):
        def build(self, x):
            self.linear = Linear(2)
            return ops.tanh(self.linear(x))

    with pipelined_execution(STEPS) as p:
        factories, forward = Layer().create_graph(popxl.TensorSpec((1, 2), popxl.float32))
        required = forward.graph.inputs[:1]
        accumulators, gradient = addons.autodiff_with_accumulation(
            forward, forward.args.tensors, None, required
        )
        info = gradient.grad_graph_info
        weights, means = [factories.init() for _ in range(2)], [accumulators.init() for _ in range(2)]
        with p.stage(0), popxl.ipu(0):
            source, x = load((1, 2))
            first = forward.bind(weights[0]).call_with_info(x)
            x = first.outputs[0].copy_to_ipu(1)
        with p.stage(1), popxl.ipu(1):
            second = forward.bind(weights[1]).call_with_info(x)
            activations = p.stash_and_restore_activations(second, info)
            assert activations == info.inputs_dict(second)
            dx = gradient.bind(means[1]).call(second.outputs[0], args=activations)[0].copy_to_ipu(0)
        with p.stage(2), popxl.ipu(0):
            activations = p.stash_and_restore_activations(first, info)
            assert any(t is weights[0].linear.weight for t in activations.values())
            gradient.bind(means[0]).call(dx, args=activations)

    _, session = run(ir, {source: DATA[:, None]})
    y, parameters = torch.tensor(DATA), []
    for layer in weights:
        w, b = (
            torch.tensor(session.get_tensor_data(layer.linear[k]), requires_grad=True)
            for k in ("weight", "bias")
        )
        y = torch.tanh(y @ w + b)
        parameters.append(w)
    (y.square().sum() / (2 * STEPS)).backward()
    for mean, w in zip(means, parameters, strict=True):
        np.testing.assert_allclose(session.get_tensor_data(mean.accum.linear.weight), w.grad, rtol=1e-4)


def test_an_op_outside_any_stage_is_refused_at_once_and_the_graph_stays_usable(ir):
    v = zeros()
    with pytest.raises(RuntimeError, match="outside any stage"), pipelined_execution(STEPS):
        v + 1
    assert v * 2 in ir.main_graph


@pytest.mark.parametrize(
    ("steps", "stages", "fault"),
    [
        (3, (0, 1), "at least 4 steps"),
        (8, (0, 2), "without gaps"),
        (8, (1, 0), "result of the later stage 1"),
    ],
)
def test_an_impossible_pipeline_is_refused_on_exit(ir, steps, stages, fault):
    x = zeros()
    with pytest.raises(ValueError, match=fault), pipelined_execution(steps) as p:
        for stage in stages:
            with p.stage(stage):
                x = x + 1
    assert graph_count(ir) == 1


def test_a_stash_needs_an_earlier_stage_to_come_from(ir):
    v = zeros()
    outside = v + 1
    with pipelined_execution(STEPS) as p:
        with p.stage(0):
            x = v + 1
            with pytest.raises(TypeError, match="only in a later stage"):
                p.stash_and_restore_tensor(x)
        with pytest.raises(RuntimeError, match="outside any stage"):
            p.stash_and_restore_tensor(x)
        with p.stage(1):
            with pytest.raises(RuntimeError, match="no producer"):
                p.stash_and_restore_tensor(v)
            with pytest.raises(RuntimeError, match="not made in a stage"):
                p.stash_and_restore_tensor(outside)
