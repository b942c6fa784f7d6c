import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl_addons import InputStreams, OrderedDict, OutputStreams, host_load, host_store, seed_variable
from popxl_addons.transforms.repeat_graph import repeat_graph


def test_host_load_and_store_make_their_own_streams():
    ir = popxl.Ir()
    with ir.main_graph:
        data, source, x = host_load(torch.tensor([[1.0, 2.5]], requires_grad=True), popxl.float16, "x")
        sink = host_store(ops.identity(x * 2, "y"))
    assert (source.tensor_id, x.name, sink.tensor_id) == ("x_stream", "x", "y_stream")
    with popxl.Session(ir) as session:
        np.testing.assert_array_equal(session.run({source: data})[sink], np.float16([[2, 5]]), strict=True)


@pytest.mark.parametrize(
    ("named", "kind"), [(InputStreams, popxl.HostToDeviceStream), (OutputStreams, popxl.DeviceToHostStream)]
)
def test_named_streams(named, kind):
    with popxl.Ir().main_graph:
        streams = named(words=((2, 3), popxl.int32), loss=((), popxl.float16))
    words, loss = streams
    assert isinstance(streams, OrderedDict)
    assert isinstance(words, kind)
    assert (words.tensor_id, words.shape, words.dtype) == ("words", (2, 3), popxl.int32)
    assert streams.loss is streams["loss"] is streams[1] is streams[-1] is streams.idx(1) is loss
    assert streams[:1] == [words]
    assert list(reversed(streams)) == [loss, words]
    assert (len(streams), list(streams.keys())) == (2, ["words", "loss"])
    assert dict(streams.items()) == {**streams} == {"words": words, "loss": loss}
    assert list(named.from_streams([loss, words]).items()) == [("loss", loss), ("words", words)]
    assert list(streams.copy().items()) == list(streams.items())
    with pytest.raises(AttributeError, match="labels"):
        _ = streams.labels
    with pytest.raises(KeyError):
        streams["labels"]
    with pytest.raises(IndexError):
        streams[2]


@pytest.mark.parametrize(
    ("group_size", "assignment"), [(None, [0, 1, 2, 3]), (2, [0, 0, 1, 1]), (4, [0] * 4)]
)
def test_a_seed_variable_is_persistent_state(group_size, assignment):
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        variable, seed = seed_variable(7, group_size and ir.replica_grouping(group_size=group_size))
        seen = host_store(seed)
        seed += 1
    start = popxl.create_seeds(7, replicas=max(assignment) + 1)
    assert (variable.name, seed.shape, seed.dtype) == ("random_seed", (2,), popxl.uint32)
    with popxl.Session(ir, "ipu_model") as session:
        for run in range(2):
            np.testing.assert_array_equal(session.run()[seen], start.reshape(-1, 2)[assignment] + run)
        np.testing.assert_array_equal(session.get_tensor_data(variable), start + 2, strict=True)
        session.write_variable_data(variable, start)
        np.testing.assert_array_equal(session.run()[seen], start.reshape(-1, 2)[assignment])


def test_a_seed_advances_in_a_repeated_main_graph():
    ir = popxl.Ir()
    with ir.main_graph:
        variable, seed = seed_variable(7)
        seed += 1
    repeat_graph(ir.main_graph, 3)
    with popxl.Session(ir) as session:
        session.run()
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(variable), [2684764585 + 6, 4058335883 + 6])
