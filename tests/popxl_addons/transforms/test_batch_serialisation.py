import numpy as np
import pytest
import torch

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import RemoteHandle, batch_serial_buffer, batch_serialise, batch_serialise_fwd_and_grad
from popxl_addons.transforms.batch_serialisation import (
    batch_serialise_non_overlapped,
    batch_serialise_overlapped,
)
from tests.harness import graph_count, run, store

MODES = ["compute", "io", "io_overlapped"]
VECTOR = popxl.TensorSpec((4,), popxl.float32)
SEED = popxl.TensorSpec((2,), popxl.uint32)
WEIGHT = np.float32([1, -2, 3, 0.5])


class Scale(addons.Module):
    def build(self, x):
        return x * self.add_variable_input("w", lambda: WEIGHT)


def new_ir(transfers=1, replicas=1):
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = transfers
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    return ir


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def streams_like(spec):
    return popxl.h2d_stream(spec.shape, spec.dtype), popxl.d2h_stream(spec.shape, spec.dtype)


def whole_buffer(buffer):
    """A stream that receives every entry, joined."""
    entries = [ops.remote_load(buffer, entry) for entry in range(buffer.entries)]
    return store(ops.concat([t.reshape((1, *t.shape)) for t in entries]))


@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_streams_accumulates_and_splits_the_seed(mode, steps):
    def step(x, total: popxl.TensorByRef, seed, private):
        private += 1
        return ops.add_(total, x) * private

    ir = new_ir(steps)
    with ir.main_graph, popxl.in_sequence():
        graph = addons.GraphWithNamedArgs(ir.create_graph(step, VECTOR, VECTOR, SEED, VECTOR))
        x, _, seed_input, _ = graph.graph.inputs
        (source, sink), seeds = streams_like(VECTOR), popxl.d2h_stream((2,), popxl.uint32)
        stores = {graph.graph.outputs[0]: sink, seed_input: seeds}
        before = graph_count(ir)
        serial = batch_serialise(graph, steps, {x: source}, stores, {}, seed_input, io_mode=mode).graph
        assert graph_count(ir) - before == (1 if (mode, steps) == ("io_overlapped", 2) else 3)

        total, seed = popxl.variable(np.zeros(4, np.float32)), popxl.variable(np.uint32([3, 4]))
        assert serial.call(0, seed, total, popxl.variable(np.ones(4, np.float32))) == ()
        expected_seeds, carry = popxl.d2h_stream((2,), popxl.uint32), seed
        for _ in range(steps):
            use, carry = ops.split_random_seed(carry)
            ops.host_store(expected_seeds, use)

    data = sample(steps, 4)
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({source: data})
    np.testing.assert_allclose(outputs[sink], 2 * data.cumsum(0), atol=1e-6)
    np.testing.assert_allclose(session.get_tensor_data(total), data.sum(0), atol=1e-6)
    np.testing.assert_array_equal(outputs[seeds], outputs[expected_seeds])
    np.testing.assert_array_equal(session.get_tensor_data(seed), [3, 4])


def test_the_new_graph_takes_the_row_the_seed_and_what_is_not_loaded():
    class Layer(addons.Module):
        def build(self, x, seed, extra):
            self.child = Scale()
            return self.child(x) + extra

    ir = new_ir()
    with ir.main_graph:
        _, graph = Layer().create_graph(VECTOR, SEED, VECTOR)
        x, seed, extra, _ = inputs = graph.graph.inputs
        with popxl.name_scope("elsewhere"):
            result = batch_serialise_non_overlapped(graph, 3, {x: streams_like(x)[0]}, {}, {}, seed)
    row, new_seed, *others = result.graph.graph.inputs
    assert [(t.shape, t.dtype) for t in (row, new_seed)] == [((), popxl.int32), ((2,), popxl.uint32)]
    assert [t.name for t in others] == ["extra", "child/w"]
    assert result.graph.args.to_dict() == {"child.w": others[1]}
    assert result.remap_tensors(addons.NamedTensors(a=extra)).a is others[0]
    assert graph.graph.inputs == inputs


def test_row_offsets_choose_the_entries_and_enlarge_the_buffers():
    def mirrored(n):
        n += -1
        return -n

    steps, rows = 3, 2
    ir = new_ir(steps * rows)
    with ir.main_graph, popxl.in_sequence():
        factories, graph = Scale().create_graph(VECTOR)
        weights, (source, sink) = factories.init(), streams_like(VECTOR)
        x, y = graph.graph.inputs[0], graph.graph.outputs[0]
        by_function, by_number, latest, ignored = (batch_serial_buffer(x) for _ in range(4))
        foreign = popxl.constant(1.0)
        stores = {x: (by_function, mirrored), y: (by_number, 1), foreign: (ignored, 5)}
        first = batch_serialise(graph, steps, {x: source}, {y: sink}, stores, rows=rows)
        assert stores[y] == RemoteHandle(by_number, 1, None)
        assert first.stored_buffers == {x: stores[x], y: stores[y]}

        loads = {x: (by_number, 1)}
        second = batch_serialise(graph, steps, loads, {}, {x: (ignored, 0), y: (latest, None)}, rows=rows)
        assert second.stored_buffers[x] is loads[x]
        assert [b.entries for b in (by_function, by_number, latest, ignored)] == [6, 9, 3, 1]

        for serial in (first, second):
            for row in range(rows):
                serial.graph.bind(weights).call(row)
        dumps = [whole_buffer(buffer) for buffer in (by_function, by_number, latest, ignored)]

    data = sample(6, 4)
    outputs, _ = run(ir, {source: data})
    by_function, by_number, latest, ignored = (outputs[dump][0] for dump in dumps)
    np.testing.assert_array_equal(outputs[sink], data * WEIGHT)
    np.testing.assert_array_equal(by_function, data[[3, 4, 5, 0, 1, 2]])
    np.testing.assert_array_equal(by_number[3:], data * WEIGHT)
    np.testing.assert_allclose(latest, data[3:] * WEIGHT**2, rtol=1e-6)
    assert not ignored.any() and not by_number[:3].any()


@pytest.mark.parametrize("made_by_hand", [False, True])
def test_a_shard_group_stores_slices_and_loads_the_whole(made_by_hand):
    spec = popxl.TensorSpec((2, 3), popxl.float32)
    ir = new_ir(2, replicas=4)
    with ir.main_graph, popxl.in_sequence():
        pairs = ir.replica_grouping(stride=2, group_size=2)
        buffer = (
            popxl.remote_buffer((3,), popxl.float32)
            if made_by_hand
            else batch_serial_buffer(spec, 2, 1, pairs)
        )
        assert buffer.tensor_shape == (3,)
        graph = addons.GraphWithNamedArgs(ir.create_graph(lambda x: x + 1, spec))
        (x,), (y,), (source, sink) = graph.graph.inputs, graph.graph.outputs, streams_like(spec)
        batch_serialise_overlapped(graph, 2, {x: source}, {}, {y: (buffer, 0, pairs)}).graph.call(0)
        batch_serialise(graph, 2, {x: (buffer, 0, pairs)}, {y: sink}, {}).graph.call(0)

    data = sample(2, 4, 2, 3)
    # Replicas r and r + 2 give the first and the second row.
    joined = np.stack([data[:, :2, 0], data[:, 2:, 1]], axis=2)
    np.testing.assert_allclose(run(ir, {source: data})[0][sink], np.tile(joined, (1, 2, 1, 1)) + 2, atol=1e-6)


class Squash(addons.Module):
    def build(self, x, gain, seed):
        self.scale = Scale()
        return ops.dropout(ops.tanh(self.scale(x + 1)) * gain, seed, 0.5)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("mode", ["compute", "io_overlapped"])
def test_gradients_over_rows_and_steps_match_torch(mode, recompute):
    steps, rows = 3, 2
    ir = new_ir(steps * rows)
    with ir.main_graph, popxl.in_sequence():
        factories, forward = Squash().create_graph(VECTOR, VECTOR, SEED)
        x, _, seed, _ = forward.graph.inputs
        means, gradient = addons.autodiff_with_accumulation(forward, forward.args.tensors, grads_required=[x])
        gradient = addons.recompute_graph(gradient) if recompute else gradient
        (xs, ys), (dys, dxs) = streams_like(x), streams_like(x)
        loads = {x: xs, gradient.graph.inputs[0]: dys}
        stores = {forward.graph.outputs[0]: ys, gradient.graph.outputs[0]: dxs}
        before = graph_count(ir)
        there, back = batch_serialise_fwd_and_grad(
            forward, gradient, forward.args, steps, loads, stores, {}, seed, rows, mode
        )
        assert graph_count(ir) - before == 6
        names = {"scale.w", "accum.scale.w", "mean_accum_counter"}
        assert set(gradient.args.keys_flat()) == set(back.graph.args.keys_flat()) == names
        assert back.graph.grad_graph_info.forward_graph is forward.graph

        state = factories.init()
        state.update(means.init())
        for row in range(rows):
            there.graph.bind(state).call(
                row, popxl.constant(np.uint32([row, 9])), popxl.constant(WEIGHT + row)
            )
        for row in range(rows):
            back.graph.bind(state).call(row)

    data, incoming = sample(2, 6, 4)
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({xs: data, dys: incoming})
    kept = outputs[ys] != 0
    assert len(np.unique(kept, axis=0)) > 2
    x, w = torch.tensor(data, requires_grad=True), torch.tensor(WEIGHT, requires_grad=True)
    gain = WEIGHT + np.float32([0, 0, 0, 1, 1, 1])[:, None]
    y = torch.tanh((x + 1) * w) * torch.tensor(2 * gain * kept)
    y.backward(torch.tensor(incoming))
    np.testing.assert_allclose(outputs[ys], y.detach(), atol=1e-5)
    np.testing.assert_allclose(outputs[dxs], x.grad, atol=1e-5)
    np.testing.assert_allclose(session.get_tensor_data(state.accum.scale.w), w.grad / 6, atol=1e-5)


def test_an_activation_is_read_from_where_it_is_or_from_a_new_buffer():
    ir = new_ir(replicas=2)
    with ir.main_graph:
        forward = addons.GraphWithNamedArgs(ir.create_graph(lambda a, b, c, d: a * b + c * d, *[VECTOR] * 4))
        gradient = addons.autodiff(forward)
        loaded, stored, sharded, plain = forward.graph.inputs
        loads = {loaded: (batch_serial_buffer(VECTOR), 2), gradient.graph.inputs[0]: streams_like(VECTOR)[0]}
        stores = {stored: (batch_serial_buffer(VECTOR), None), sharded: ir.replica_grouping()}
        there, back = batch_serialise_fwd_and_grad(
            forward, gradient, addons.NamedTensors(), 3, loads, {}, stores, rows=2
        )
    handles = there.stored_buffers
    assert handles[loaded] is loads[loaded] and handles[stored] is stores[stored]
    new = [handles[t] for t in (sharded, plain)]
    assert [(h.buffer.entries, h.buffer.tensor_shape, h.row_offset) for h in new] == [
        (6, (2,), 0),
        (6, (4,), 0),
    ]
    assert len(back.graph.graph.inputs) == 1


@pytest.fixture
def scale():
    with new_ir().main_graph:
        yield Scale().create_graph(VECTOR)[1]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [({"io_mode": "fast"}, "io_mode"), ({"rows": 0}, "rows is 0"), ({"steps": 0}, "steps is 0")],
)
def test_bad_settings_are_refused(scale, settings, fault):
    with pytest.raises(ValueError, match=fault):
        batch_serialise(scale, load_handles={}, store_streams={}, store_buffers={}, **{"steps": 2} | settings)


@pytest.mark.parametrize("settings", [{}, {"io_mode": "io"}, {"io_mode": "io_overlapped"}])
def test_the_io_modes_need_io_tiles(scale, settings):
    scale.graph.ir._pb_ir.getSessionOptions().numIOTiles = 0
    with pytest.raises(ValueError, match="numIOTiles"):
        batch_serialise(scale, 2, {}, {}, {}, **settings)


def test_overlapping_one_step_warns_and_makes_the_loop(scale, caplog):
    batch_serialise(scale, 1, {}, {}, {}, io_mode="io_overlapped")
    assert "at least 2 steps" in caplog.text and graph_count(scale.graph.ir) == 5


def test_bad_handles_are_refused_before_any_graph_is_made(scale):
    x, w = scale.graph.inputs
    source, sink = streams_like(x)
    with pytest.raises(KeyError, match="'w'"):
        batch_serialise(scale, 2, {w: source}, {}, {})
    with pytest.raises(TypeError, match="load_handles"):
        batch_serialise(scale, 2, {x: sink}, {}, {})
    with pytest.raises(ValueError, match="row_offset"):
        batch_serialise(scale, 2, {x: (batch_serial_buffer(x),)}, {}, {})
    with pytest.raises(ValueError, match="seed_input"):
        batch_serialise(scale, 2, {}, {}, {}, seed_input=scale.graph.outputs[0])
    with pytest.raises(ValueError, match="needs an entry in load_handles"):
        batch_serialise_fwd_and_grad(scale, addons.autodiff(scale), scale.args, 2, {x: source}, {}, {})
    assert graph_count(scale.graph.ir) == 3
