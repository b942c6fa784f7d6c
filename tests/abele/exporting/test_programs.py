"""`abele.export_program`, against what the Session itself computes."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import abele
import popxl
import popxl_addons as addons
from abele.exporting import programs
from popxl import ops
from popxl.extend import custom_op
from popxl_addons.layers import Conv2D, Embedding, LayerNorm, Linear
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants
from popxl_addons.optimizers import AdamOptimizerStep
from tests.harness import load, store
from tests.popxl.ops.table import all_cases

RNG = np.random.default_rng(0)
ELSEWHERE = """
import sys
for name in ("abele", "abele_kernels", "popxl", "popxl_addons", "popart"):
    sys.modules[name] = None
import jax, numpy as np, onnxruntime
inputs = dict(np.load("inputs.npz"))
exported = jax.export.deserialize(bytearray(open("model.bin", "rb").read()))
runtime = onnxruntime.InferenceSession("model.onnx")
np.save("results.npy", [exported.call(**inputs)["scores"], *runtime.run(["scores"], inputs)])
"""


def in_onnx(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    runtime = onnxruntime.InferenceSession(path, options)
    return dict(zip([y.name for y in runtime.get_outputs()], runtime.run(None, inputs), strict=True))


def in_jax(path, inputs):
    return jax.export.deserialize(bytearray(path.read_bytes())).call(**inputs)


def assert_onnx_agrees(tmp_path, build, *arrays, tolerance=1e-5):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        loaded = [load(a.shape, popxl.dtype.as_dtype(a)) for a in arrays]
        results = build(*(t for _, t in loaded))
        for t in [results] if isinstance(results, popxl.Tensor) else results:
            store(t)
    inputs = {stream: a for (stream, _), a in zip(loaded, arrays, strict=True)}
    with popxl.Session(ir) as session:
        abele.export_program(session, tmp_path / "model.onnx")
        expected = session.run(inputs)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    found = in_onnx(tmp_path / "model.onnx", {stream.tensor_id: a for stream, a in inputs.items()})
    for stream, array in expected.items():
        np.testing.assert_allclose(found[stream.tensor_id], array, tolerance, tolerance, strict=True)


class Transformer(addons.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.qkv = Embedding(popxl.float32, 20, 32), LayerNorm(), Linear(96)

    def build(self, tokens):
        q, k, v = ops.split(self.qkv(self.norm(self.embedding(tokens))), 3, axis=1)
        q = rotary_pos_embed(q.reshape((1, 5, 1, 32)), *trig_table_constants(5, 32)).reshape((5, 32))
        scores = ops.where(popxl.constant(np.tri(5, dtype=bool)), q @ k.T, popxl.constant(-1e4))
        head = map(popxl.constant, group_quantize_compress_numpy(RNG.normal(size=(32, 8)), 32, dim=0))
        return ops.gelu(ops.softmax(scores, -1) @ v) @ ops.cast(
            group_quantize_decompress(*head, dim=0), v.dtype
        )


def test_both_files_run_without_abele(tmp_path):
    """`CLEAN_PYTHON` may name the interpreter of an environment that has only JAX and ONNX Runtime."""
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream((5,), popxl.int32, "enc/tokens")
        factories, graph = Transformer().create_graph(source.spec)
        variables = factories.init()
        sink = popxl.d2h_stream((5, 8), popxl.float32, "scores")
        ops.host_store(sink, *graph.bind(variables).call(ops.host_load(source)))
    tokens = np.int32([3, 19, 0, 3, 7])
    with popxl.Session(ir) as session:
        session.write_variable_data(variables.qkv.bias, RNG.normal(size=96).astype("float32"))
        expected = session.run({source: tokens})[sink]
        for name in ("model.bin", "model.onnx"):
            abele.export_program(session, tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["model.bin", "model.onnx"]
    np.savez(tmp_path / "inputs.npz", **{"enc/tokens": tokens})
    subprocess.run(
        [os.environ.get("CLEAN_PYTHON", sys.executable), "-c", ELSEWHERE], cwd=tmp_path, check=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "results.npy"), [expected] * 2, atol=1e-4)


@pytest.mark.parametrize(("name", "run_file", "is_large"), [("a.onnx", in_onnx, True), ("a", in_jax, False)])
def test_training_on_two_replicas_goes_on_from_the_file(tmp_path, monkeypatch, name, run_file, is_large):
    def step(weight: popxl.TensorByRef, scale):
        x = ops.host_load(source) * scale
        loss, dlogits = addons.cross_entropy_with_grad(x @ weight, popxl.constant([0, 299]))
        ops.scaled_add_(weight, ops.collectives.replicated_all_reduce(x.T @ dlogits), b=-0.1)
        ops.host_store(sink, loss)

    monkeypatch.setattr(programs, "_MOST_EMBEDDED_BYTES", 0 if is_large else 10**9)
    ir = popxl.Ir(2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        source, sink = (
            popxl.h2d_stream((2, 4), popxl.float32, "x"),
            popxl.d2h_stream((), popxl.float32, "loss"),
        )
        weight = popxl.variable(RNG.normal(size=(4, 300)), name="w")
        scale = popxl.variable([1.0, 2.0], replica_grouping=ir.replica_grouping(group_size=1))
        ops.repeat(ir.create_graph(step, weight, scale), 3, weight, scale)
    x = RNG.normal(size=(3, 2, 2, 4)).astype("float32")
    with popxl.Session(ir, "ipu_model") as session:
        session.run({source: x})
        abele.export_program(session, tmp_path / name)
        state = {} if is_large else dict(np.load(tmp_path / "a.npz"))
        for _ in range(2):
            found = run_file(tmp_path / name, {"x": x} | state)
            np.testing.assert_allclose(found["loss"], session.run({source: x})[sink], rtol=1e-4)
            state = {"w": found["w.updated"]}
    assert (tmp_path / "a.onnx.data").exists() == is_large


def test_branches_windows_random_numbers_and_float16_in_onnx(tmp_path):
    def build(x, at, seed):
        ir = popxl.gir()
        branches = ir.create_graph(ops.tanh, x), ir.create_graph(ops.negate, x)
        chosen = [ops.conditional(ops.equal(at, at * n), *branches, [x], [x])[0] for n in (0, 1)]
        window = ops.dynamic_slice(x, at, [1], [3], False)
        noisy = ops.dropout(ops.dynamic_update(x, at + 1, window, [1], [3], False), seed, 0.5)
        wide = popxl.constant(RNG.normal(size=(64, 64)) / 8, popxl.float16)
        return *chosen, noisy, wide @ wide, (x + 2048) - 2048, *ops.topk(x, 2, 1, True, True)

    x = RNG.normal(size=(3, 5)).astype("float16")
    assert_onnx_agrees(tmp_path, build, x, np.array(3, np.int32), np.uint32([7, 2**32 - 1]), tolerance=2e-3)


@pytest.mark.manual
def test_a_step_of_adam_on_a_convolution_in_onnx(tmp_path):
    def build(x):
        factories, graph = Conv2D(4, 3, strides=(2, 1), groups=2).create_graph(x)
        backward, variables = addons.autodiff(graph), factories.init()
        call = graph.bind(variables).call_with_info(x)
        dx, dw, _ = backward.call(call.outputs[0], args=backward.grad_graph_info.inputs_dict(call))
        state, step = AdamOptimizerStep().create_graph(variables.weight, dw, lr=0.1)
        step.bind(state.init()).call(variables.weight, dw)
        return dx, variables.weight

    assert_onnx_agrees(tmp_path, build, RNG.normal(size=(2, 4, 7, 6)).astype("float32"), tolerance=1e-3)


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (lambda x: ops.print_tensor(x), "a.bin", "prints"),
        (lambda x: ops.remote_load(popxl.remote_buffer((2,), x.dtype), 0), "a.onnx", "remote buffer"),
        (lambda x: custom_op(lambda x: jax.pure_callback(np.sin, x, x))(x), "a.bin", "pure_callback"),
        (lambda x: custom_op(lambda x: jnp.fft.fft(x).real)(x), "a.onnx", "complex64|fft"),
    ],
)
def test_what_cannot_be_exported_is_named_with_its_line(ir, tmp_path, build, name, message):
    x = popxl.variable([1.0, 2.0])
    store(*ops.call(ir.create_graph(build, x), x))
    line = build.__code__.co_firstlineno
    with pytest.raises(abele.AbeleError, match=rf"({message})(?s:.*)test_programs.py:{line} "):
        abele.export_program(popxl.Session(ir), tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.manual
@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_every_op_and_its_gradient_in_onnx(tmp_path, case):
    def build(*inputs):
        if not case.wrt:
            return case.build(*inputs)
        graph = popxl.gir().create_graph(lambda *xs: case.build(*xs), *inputs)
        floats = [y for y in graph.outputs if y.dtype.is_floating_point]
        info = popxl.transforms.autodiff(graph, floats, [graph.inputs[index] for index in case.wrt])
        call = ops.call_with_info(graph, *inputs)
        seeds = [popxl.constant(RNG.normal(size=y.shape), y.dtype) for y in floats]
        return *call.outputs, *ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(call))

    tolerance = 4e-3 if case.dtypes[0] == "float16" else 1e-4
    assert_onnx_agrees(tmp_path, build, *case.arrays(case.dtypes[0]), tolerance=tolerance)
