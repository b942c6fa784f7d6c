"""Programs checked against NumPy, under any devices and instances: `python -m tests.scaling.checks R...`."""

import sys
import tempfile

import jax
import numpy as np
import pytest

import popart
import popdist
import popxl
import popxl_addons as addons
from popxl import ops
from popxl.ops import collectives
from tests.harness import load, store

REDUCTIONS = {"add": np.sum, "max": np.max}
RARER_REDUCTIONS = {"mean": np.mean, "mul": np.prod, "square_add": lambda x, axis: (x * x).sum(axis)}


def shared_ir(replicas):
    """An Ir of `replicas` in all, and the rows of a stream's data that this instance has."""
    ir = popxl.Ir("popdist")
    ir.replication_factor = replicas
    local = replicas // popdist.getNumInstances()
    first = popdist.getInstanceIndex() * local
    return ir, slice(first, first + local)


def members(replica, stride, size):
    first = replica - replica // stride % size * stride
    return list(range(first, first + size * stride, stride))


def check_collectives(replicas):
    ir, mine = shared_ir(replicas)
    data = np.random.default_rng(replicas).integers(-3, 4, (replicas, 5)).astype(np.float32)
    data[replicas // 2, 0] = np.nan
    shapes = [(s, n) for s in range(1, replicas) for n in range(2, replicas + 1) if replicas % (s * n) == 0]
    expected = {}
    with ir.main_graph:
        stream, x = load((5,))
        for stride, size in shapes:
            group = ir.replica_grouping(stride, size)
            gathered = np.stack([data[members(r, stride, size)] for r in range(replicas)])
            results = {"gather": (collectives.replicated_all_gather(x, 0, group, "new_axis"), gathered)}
            for name, reduce in (REDUCTIONS | (RARER_REDUCTIONS if size == replicas else {})).items():
                reduced = reduce(gathered, axis=1)
                chunks = np.pad(reduced, [(0, 0), (0, -5 % size)]).reshape(replicas, size, -1)
                own = chunks[np.arange(replicas), np.arange(replicas) // stride % size]
                results[name] = collectives.replicated_all_reduce(x, name, group), reduced
                results[f"scatter {name}"] = collectives.replicated_reduce_scatter(x, name, group), own
            expected |= {store(t): (value, f"{name} over {group}") for name, (t, value) in results.items()}
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run({stream: data[mine].reshape(session._full_input_shape((5,)))})
    for result, (value, label) in expected.items():
        np.testing.assert_allclose(
            outputs[result].reshape(value[mine].shape), value[mine], 1e-6, err_msg=label
        )


def check_state(replicas):
    """Two runs, in which the odd replicas alone store to a remote buffer and print."""
    ir, mine = shared_ir(replicas)
    ir.num_host_transfers = 2
    numbers, whole = np.arange(replicas, dtype=np.float32), np.arange(11, dtype=np.float32)
    with ir.main_graph, popxl.in_sequence():
        alone = ir.replica_grouping(group_size=1)
        number = popxl.variable(numbers, replica_grouping=alone)
        total = popxl.variable(np.int64(2**40), downcast=False, retrieval_mode="all_replicas")
        table = popxl.variable(np.arange(4096, dtype=np.float32))
        sharded, shard = popxl.replica_sharded_variable(whole)
        buffer = popxl.remote_buffer((), popxl.float32, 2)
        remote = popxl.remote_variable(-numbers, buffer, 1, replica_grouping=alone)
        stream = popxl.h2d_stream((), popxl.int64)
        result = popxl.d2h_stream((), popxl.float32)

        def odd(x):
            ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + 10 * ops.print_tensor(x, "odd"))

        def step(total: popxl.TensorByRef, number):
            ops.add_(total, ops.host_load(stream))
            ops.host_store(result, number + ops.remote_load(buffer, 1))

        is_odd = ops.cast(ops.cast(number, popxl.int32) % 2, popxl.bool)
        ops.conditional(is_odd, ir.create_graph(odd, number), ir.create_graph(lambda: None), [number])
        ops.repeat(ir.create_graph(step, total, number), 2, total, number)
        ops.add_(shard, collectives.replicated_reduce_scatter(table[:11], "add", None, True))
    session = popxl.Session(ir, "ipu_model")
    given = np.stack([np.arange(replicas), np.full(replicas, 2**33)])[:, mine]
    gained = 10 * numbers * (numbers % 2)
    with session:
        for run in (1, 2):
            outputs = session.create_host_outputs()
            session.run_with_outputs({stream: given.reshape(session._full_input_shape(()))}, outputs)
            np.testing.assert_array_equal(outputs[result].reshape(2, -1), [run * gained[mine]] * 2)
        (stored,) = (array for array in session._state.fixed if array.size >= 4096)
        assert {part.data.shape for part in stored.addressable_shards} == {(4096,)}
        lanes = max(len(part.data) for part in session._state.updated[0].addressable_shards)
        assert lanes == -(-ir.instance_replication_factor // jax.local_device_count())
    np.testing.assert_array_equal(session.get_tensor_data(total), 2**40 + 2**34 + 2 * np.arange(replicas))
    np.testing.assert_array_equal(session.get_tensor_data(remote), 2 * gained - numbers)
    np.testing.assert_array_equal(session.get_tensor_data(sharded), whole * (1 + 2 * replicas))


def check_host_edits(replicas):
    """A fetch undoes an edit to a grouped variable that no op modifies, though one instance alone made it."""
    ir, mine = shared_ir(replicas)
    numbers = np.arange(replicas, dtype=np.float32)
    with ir.main_graph:
        number = popxl.variable(numbers, replica_grouping=ir.replica_grouping(group_size=1))
        result = store(number + 1)
    with popxl.Session(ir, "ipu_model") as session:
        if popdist.getInstanceIndex() == 0:
            session.get_tensor_data(number)[...] = -1
        np.testing.assert_array_equal(session.run()[result].ravel(), numbers[mine] + 1)
        np.testing.assert_array_equal(session.get_tensor_data(number), numbers)


def check_cache(replicas):
    """The second session loads what the first compiled, unless the program spans instances."""
    with tempfile.TemporaryDirectory() as folder:
        for start in (1, 2):
            ir, mine = shared_ir(replicas)
            options = ir._pb_ir.getSessionOptions()
            options.enableEngineCaching, options.cachePath, options.enableStochasticRounding = (
                True,
                folder,
                True,
            )
            with ir.main_graph, popxl.in_sequence():
                stream, x = load((), popxl.float16)
                total = popxl.variable(start, popxl.float16)
                result = store(ops.add_(total, collectives.replicated_all_reduce(x)) + x)
            data = np.arange(replicas, dtype=np.float16)
            with popxl.Session(ir, "ipu_hw") as session:
                for run in (1, 2):
                    found = session.run({stream: data[mine]})[result]
                    np.testing.assert_array_equal(found, start + run * data.sum() + data[mine])
            was_compiled = isinstance(session._executable, jax.stages.Compiled)
            assert was_compiled == (start == 1 or popdist.getNumInstances() > 1)


def check_updates_in_place(replicas):
    """With a replica on each device, a step with momentum holds no second copy of its state."""
    ir, _ = shared_ir(replicas)
    data = np.ones((64, 64), np.float32)
    with ir.main_graph, popxl.in_sequence():
        weight, momentum = popxl.variable(data), popxl.variable(data)
        ops.scaled_add_(momentum, load(data.shape)[1], a=0.9)
        ops.scaled_add_(weight, momentum, b=-0.1)
    assert popxl.Session(ir, "ipu_model")._state.temporary_bytes < data.nbytes


def check_fault(replicas):
    """The last replica alone uses a stream too often, and every instance hears of it."""
    ir, _ = shared_ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        is_last = np.arange(replicas) == replicas - 1
        last = popxl.variable(is_last, replica_grouping=ir.replica_grouping(group_size=1))
        stream = store(last)
        again = ir.create_graph(lambda: ops.host_store(stream, popxl.constant(True)))
        ops.conditional(last, again, ir.create_graph(lambda: None))
    with (
        popxl.Session(ir, "ipu_model") as session,
        pytest.raises(popart.popart_runtime_error, match="used 2 times"),
    ):
        session.run()


def check_shared_storage_after_an_exception(replicas):
    ir, _ = shared_ir(replicas)
    storage = popxl.SharedStorage(np.arange(replicas, dtype=np.float32))
    with ir.main_graph:
        own, count = (
            popxl.variable(storage, replica_grouping=ir.replica_grouping(group_size=1)),
            popxl.variable(0),
        )
        own += 10
        count += 1
    session = addons.TaskSession([], [], addons.NamedTensors(own=own), ir=ir, device_desc="ipu_model")
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    with tempfile.TemporaryDirectory() as folder:
        session.save_checkpoint(folder)
    with session:
        session.run()
    assert session.get_tensor_data(count) == 2
    np.testing.assert_array_equal(storage.read(), np.arange(replicas) + 20)


if __name__ == "__main__":
    counts = list(map(int, sys.argv[1:]))
    for count in counts:
        check_collectives(count)
    check_state(counts[0])
    check_host_edits(counts[0])
    check_shared_storage_after_an_exception(counts[0])
    check_cache(counts[0])
    check_fault(counts[0])
    check_updates_in_place(jax.device_count())
    print(f"checked on {jax.local_device_count()} devices")
