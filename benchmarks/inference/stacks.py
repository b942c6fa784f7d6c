"""One chain of square 4-bit layers in each library. Each function gives a run of it on fixed inputs."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import popxl
from abele.weights.formats import Codes, Int4
from benchmarks.measure import THREADS
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress

GROUP_SIZE = 64

Run = Callable[[], np.ndarray]


class Layer(NamedTuple):
    """The `(out, in)` weight `(codes - 8) * scale`, since the peers are fastest with no zero point."""

    codes: np.ndarray
    scale: np.ndarray


def random_layer(width: int, seed: int) -> Layer:
    """A layer that keeps the size of its input."""
    random = np.random.default_rng(seed)
    codes = random.integers(1, 16, (width, width // GROUP_SIZE, GROUP_SIZE), np.uint8)
    scale = random.uniform(0.8, 1.2, (*codes.shape[:2], 1)) / (4.35 * width**0.5)
    return Layer(codes, scale.astype(np.float16))


def packed(layer: Layer) -> tuple[np.ndarray, ...]:
    """The codes, scales and biases of `group_quantize_decompress`."""
    return Int4(GROUP_SIZE).pack(
        Codes(layer.codes.reshape(len(layer.codes), -1), layer.scale[..., 0], -8 * layer.scale[..., 0])
    )


def in_abele(layers: list[Layer], x: np.ndarray, dim: int = 0, int8_activations: bool = False) -> Run:
    """Through `Session.run`, with the host transfers. With `dim=-1` the layers are the transposes."""
    ir = popxl.Ir()
    with ir.main_graph:
        source, sink = popxl.h2d_stream(x.shape, popxl.float32), popxl.d2h_stream(x.shape, popxl.float32)
        y = ops.host_load(source)
        for layer in layers:
            weight = group_quantize_decompress(*map(popxl.variable, packed(layer)), dim)
            y = y @ ops.cast(weight, popxl.float32)
        ops.host_store(sink, y)
    session = popxl.Session(ir, int8_activations=int8_activations).__enter__()
    return lambda: session.run({source: x})[sink]


def in_torch_float(layers: list[Layer], x: np.ndarray) -> Run:
    import torch

    weights = [((torch.tensor(c).float() - 8) * torch.tensor(s)).flatten(1) for c, s in layers]

    def run() -> np.ndarray:
        y = torch.from_numpy(x)
        for weight in weights:
            y = torch.nn.functional.linear(y, weight)
        return y.numpy()

    return run


def in_torch_int4(layers: list[Layer], x: np.ndarray, dtype_name: str) -> Run:
    import torch

    dtype, packed = getattr(torch, dtype_name), []
    for codes, scale in layers:
        words = torch._convert_weight_to_int4pack_for_cpu(torch.tensor(codes).flatten(1).int(), 1)
        scales = torch.tensor(scale).transpose(0, 1)
        packed.append((words, torch.cat([scales, 0 * scales], dim=2).to(dtype).contiguous()))

    def run() -> np.ndarray:
        y = torch.from_numpy(x).to(dtype)
        for words, scales in packed:
            y = torch._weight_int4pack_mm_for_cpu(y, words, GROUP_SIZE, scales)
        return y.float().numpy()

    return run


def in_onnx_runtime(layers: list[Layer], x: np.ndarray, accuracy_level: int) -> Run:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    width, nodes, weights = x.shape[1], [], []
    settings = {"K": width, "N": width, "bits": 4, "block_size": GROUP_SIZE, "accuracy_level": accuracy_level}
    for i, (codes, scale) in enumerate(layers):
        weights.append(numpy_helper.from_array(codes[..., 0::2] | codes[..., 1::2] << 4, f"codes{i}"))
        weights.append(numpy_helper.from_array(scale[..., 0].astype(np.float32), f"scale{i}"))
        inputs = [f"x{i}", f"codes{i}", f"scale{i}"]
        nodes.append(
            helper.make_node("MatMulNBits", inputs, [f"x{i + 1}"], domain="com.microsoft", **settings)
        )
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, x.shape)] for i in (0, len(layers))]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "stack", *ends, weights), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x0": x})[0]


def plain_read(size: int) -> Callable[[], object]:
    """Reads so many bytes on every thread, and does next to nothing with them."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "read.so", Path(__file__).with_name("read.c")
        subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).read_words
    read.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    shares, pool = np.array_split(np.ones(size // 8, np.uint64), THREADS), ThreadPoolExecutor(THREADS)
    return lambda: list(pool.map(lambda share: read(share.ctypes.data, share.size), shares))
