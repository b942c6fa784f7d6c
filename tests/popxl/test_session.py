from types import SimpleNamespace

import numpy as np
import pytest
import torch

import popart
import popxl
import popxl.testing
from popxl import ops
from popxl.utils import _to_device_info
from tests.harness import evaluate, load, run, store


@pytest.fixture
def counters(ir):
    """Two variables that each run raises by one."""
    a, b = popxl.variable(0, name="a"), popxl.variable([10.0], name="b")
    a += 1
    b += 1
    return SimpleNamespace(ir=ir, a=a, b=b)


def test_host_copies_follow_runs_and_reentry(counters):
    session = popxl.Session(counters.ir)
    live = session.get_tensor_data(counters.a)
    with session:
        with session:
            session.run()
        assert session.is_attached and not counters.a.in_sync_with_ipu and live == 0
        assert session.get_tensor_data(counters.a) == 1 and counters.a.in_sync_with_ipu
        session.run()
    with session:
        session.run()
    assert not session.is_attached and live == 3


def test_an_exception_loses_no_run_but_the_fetch_can_be_turned_off(counters):
    session = popxl.Session(counters.ir)
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    session.weights_to_host_on_exit = False
    with session:
        session.run()
    assert session.get_tensor_data(counters.a) == 1


def test_a_write_leaves_other_variables_as_they_are(counters):
    with popxl.Session(counters.ir) as session:
        session.run()
        session.write_variable_data(counters.a, 5)
        session.run()
    values = session.get_tensors_data(t for t in (counters.a, counters.b))
    assert [value.tolist() for value in values.values()] == [6, [12]]


def test_what_needs_attachment(counters):
    session = popxl.Session(counters.ir)
    for method in (session.run, session.run_with_outputs, session.weights_from_host, session.weights_to_host):
        with pytest.raises(ValueError, match="attached"):
            method()
    for name in ("ir", "is_attached"):
        with pytest.raises(AttributeError):
            setattr(session, name, None)


def test_reads_and_writes_that_are_refused(counters):
    counters.ir.replication_factor = 2
    every = popxl.variable(1, retrieval_mode="all_replicas")
    tiny = popxl.variable(1.0, popxl.float8_143)
    constant = popxl.constant(1, name="c")
    computed = constant + 1
    session = popxl.Session(counters.ir, "ipu_model")
    with pytest.raises(TypeError, match="is not of type Constant or Variable"):
        session.get_tensor_data(computed)
    for tensor, data, error, message in [
        (constant, 1, TypeError, "^Tensor c is not of type"),
        (tiny, 1.0, TypeError, "float8"),
        (counters.b, np.zeros(1), TypeError, "float64"),
        (counters.b, np.zeros(2, np.float32), ValueError, "shape"),
        (every, 1, NotImplementedError, "all_replicas"),
    ]:
        with pytest.raises(error, match=message):
            session.write_variables_data({counters.a: 9, tensor: data})
    assert session.get_tensor_data(counters.a) == 0


def test_unused_variables_and_constants_stay_readable(counters):
    unused, constant = popxl.variable([[1, 2]], popxl.int8), popxl.constant(3, popxl.uint8)
    with popxl.Session(counters.ir) as session:
        session.write_variable_data(unused, torch.tensor([[4], [5]], dtype=torch.int8).T)
        session.run()
    assert (session.get_tensor_data(unused).tolist(), session.get_tensor_data(constant)) == ([[4, 5]], 3)


def test_a_second_session_sees_later_ops(counters):
    run(counters.ir)
    stream = store(popxl.constant(7))
    outputs, session = run(counters.ir)
    assert (outputs[stream], session.get_tensor_data(counters.a)) == (7, 2)


def test_an_empty_ir_and_an_unknown_device_are_refused(ir):
    with pytest.raises(RuntimeError):
        popxl.Session(ir)
    ops.init((), popxl.int32)
    with pytest.raises(ValueError, match="abacus"):
        popxl.Session(ir, "abacus")
    assert popxl.Session(ir, "ipu21")._device.type is popart.DeviceType.OfflineIpu


@pytest.mark.parametrize(("replicas", "ipu"), [(2, 0), (1, 1)])
def test_the_cpu_is_a_single_ipu_unless_an_offline_target_overrides_it(ir, monkeypatch, replicas, ipu):
    ir.replication_factor = replicas
    with popxl.ipu(ipu):
        ops.init((), popxl.int32)
    with pytest.raises(ValueError, match="2 are needed"):
        popxl.Session(ir)
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu2")
    assert popxl.Session(ir)._device.type is popart.DeviceType.OfflineIpu


@pytest.mark.parametrize("kind", ["array", "grouped", "mapped"])
def test_an_edit_on_the_host_waits_for_an_upload_and_is_undone_by_a_fetch(ir, tmp_path, kind):
    ir.replication_factor = 2
    data = np.ones((2, 16) if kind == "grouped" else 16, np.float32)
    if kind == "mapped":
        data.tofile(tmp_path / "w")
        data = np.memmap(tmp_path / "w", np.float32)
    w = popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1 if kind == "grouped" else 2))
    sink = store(ops.sum(w))
    with popxl.Session(ir, "ipu_model") as session:
        live = session.get_tensor_data(w)
        for before, edit in [(1, 2), (2, 3)]:
            live[...] = edit
            assert session.run()[sink].tolist() == [16 * before] * 2
            assert session.get_tensor_data(w) is live and (live == before).all()
            live[...] = edit
            session.weights_from_host()
        assert session.run()[sink].tolist() == [48, 48]


def test_a_device_does_not_see_what_other_sessions_and_low_level_writes_put_on_the_host(ir):
    w, v = (popxl.variable(np.ones(16, np.float32)) for _ in range(2))
    with popxl.in_sequence():
        sink = store(ops.sum(w + v))
        with popxl.Session(ir) as reader:
            assert all(on_device.device.platform != "cpu" for on_device in reader._state.fixed) or {
                on_device.unsafe_buffer_pointer() for on_device in reader._state.fixed
            } == {w._data.ctypes.data, v._data.ctypes.data}
            w += 1
            run(ir)
            reader._pb_session.writeWeights(popart.PyWeightsIO({v.id: np.zeros(16, np.float32)}))
            assert reader.run()[sink] == 32


def test_an_attached_device_is_never_detached(counters):
    device = popart.DeviceManager().createCpuDevice()
    device.attach()
    session = popxl.Session(counters.ir, device)
    session.run()
    with session:
        session.run()
    assert device.isAttached and session.get_tensor_data(counters.a) == 2


def test_the_device_must_be_the_one_compiled_for(counters):
    counters.ir.replication_factor = 2
    with popxl.ipu(2):
        ops.init((), popxl.int32)
    session = popxl.Session(counters.ir, "ipu_model")
    for device in (_to_device_info("ipu_hw", 8), _to_device_info("ipu_model", 4)):
        session._set_device(device)
        with pytest.raises(popart.popart_exception, match="compiled for"), session:
            pass
    session._set_device(_to_device_info("ipu_model", 8))
    with session:
        assert session.run() == {}


def test_detaching_by_hand_fetches_nothing(counters):
    session = popxl.Session(counters.ir).__enter__()
    session.run()
    session._was_attached_stack.pop()
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    with session:
        session.run()
    assert session.get_tensor_data(counters.a) == 1


def test_log_lines(counters, monkeypatch, capfd):
    monkeypatch.setenv("POPART_LOG_LEVEL", "TRACE")
    run(counters.ir)
    log = capfd.readouterr().err
    for fragment in [
        "Starting compilation",
        "Writing weights from host, ",
        "Writing weights to host complete.",
        "Reusing TensorData for d2hWeightBuffer of tensor a",
    ]:
        assert log.count(fragment) == 1


@pytest.mark.parametrize(
    ("transfers", "replicas", "leading"), [(1, 1, ()), (3, 1, (3,)), (1, 2, (2,)), (3, 2, (3, 2))]
)
def test_host_shapes(ir, transfers, replicas, leading):
    ir.replication_factor, ir.num_host_transfers = replicas, transfers
    source, x = load((4,))
    sink = store(x)
    data = np.random.default_rng(0).random((*leading, 4))
    outputs, session = run(ir, {source: data})
    assert session.expected_inputs() == {source}
    assert session._full_input_shape(()) == leading
    assert outputs[sink].shape == session.create_host_outputs()[sink].shape == data.shape
    first = 0 if transfers > 1 else ...
    np.testing.assert_array_equal(outputs[sink][first], data[first].astype(np.float32))


def test_inputs_are_checked(ir):
    ir.replication_factor, ir.num_host_transfers = 2, 3
    source, _ = load((4,), popxl.float16)
    unused = popxl.h2d_stream((4,), popxl.float16)
    good = np.zeros((5, 2, 4), np.float16)
    with popxl.Session(ir, "ipu_model") as session:
        session.run({source: good})
        wrong_shapes = [{source: data} for data in (good[:2], good[:, :1], good[..., :1], good[..., :3])]
        for inputs in [{}, {source: good, unused: good}, *wrong_shapes]:
            for method in (session.run, session._validate_run_inputs):
                with pytest.raises(ValueError):
                    method(inputs)
        with pytest.raises(popart.popart_exception, match="float32"):
            session.run({source: good.astype(np.float32)})


def test_a_number_fills_a_stream_of_one_element(ir):
    source, x = load((1,), popxl.int32)
    sink = store(x)
    with popxl.Session(ir) as session:
        assert session.run({source: 3}, downcast_inputs=False)[sink].tolist() == [3]


def test_cursors_belong_to_streams_and_restart_on_each_run(ir):
    ir.num_host_transfers = 5
    source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
    body = ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source) * 10 + ops.host_load(source)))
    with ir.create_empty_graph():
        store(load(())[1])
    ops.repeat(body, 2)
    with popxl.Session(ir) as session:
        assert session.expected_inputs() == ir.get_all_h2d_streams() == {source}
        assert len(ir._pb_ir.getAllGraphs()) == 3
        for _ in range(2):
            outputs = {sink: np.full(6, -1, np.int32)}
            assert session.run_with_outputs({source: [1, 2, 3, 4, 5]}, outputs) is None
            assert outputs[sink].tolist() == [12, 34, -1, -1, -1, -1]


def test_too_many_transfers(ir):
    ops.host_store(store(popxl.constant(1)), popxl.constant(2))
    with pytest.raises(popart.popart_exception, match="num_host_transfers"):
        run(ir)


def test_every_dtype_is_streamed_bit_for_bit():
    rng = np.random.default_rng(0)
    types = [d.as_numpy() for d in popxl.testing.get_all_dtypes()]
    arrays = [np.frombuffer(rng.bytes(3 * d.itemsize), d) for d in types] + [np.array([True, False])]
    for result, array in zip(evaluate(lambda *xs: xs, *arrays), arrays, strict=True):
        assert (result.dtype, result.tobytes()) == (array.dtype, array.tobytes())


def test_256_replicas():
    data = np.arange(256 * 3, dtype=np.int32).reshape(256, 3)

    def build(x):
        return ops.collectives.replicated_all_reduce(x, group=popxl.gir().replica_grouping(stride=16))

    expected = np.tile(data.reshape(16, 16, 3).sum(axis=0), (16, 1))
    np.testing.assert_array_equal(evaluate(build, data, replicas=256), expected)


@pytest.mark.parametrize("stochastic", [False, True])
def test_stochastic_rounding_keeps_tiny_updates_and_equal_copies(ir, stochastic):
    ir.replication_factor = 2
    ir._pb_ir.getSessionOptions().enableStochasticRounding = stochastic
    w = popxl.variable(np.ones(1000, np.float16), retrieval_mode="all_replicas")

    def update(w: popxl.TensorByRef):
        ops.scaled_add_(w, popxl.constant(np.ones(1000, np.float16)), b=1e-4)

    ops.repeat(ir.create_graph(update, w), 10, w)
    with popxl.Session(ir, "ipu_model") as session:
        for _ in range(10):
            session.run()
    first, second = session.get_tensor_data(w).astype(np.float64)
    np.testing.assert_array_equal(first, second)
    assert first.mean() == pytest.approx(1.01 if stochastic else 1, abs=5e-4)


def test_arithmetic_on_float8_builds_but_does_not_compile(ir):
    ops.relu(popxl.variable(1.0, popxl.float8_143))
    with pytest.raises(popart.popart_exception, match="pow2scale_cast_from_fp8"):
        popxl.Session(ir)
