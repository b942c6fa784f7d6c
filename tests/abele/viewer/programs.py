"""Programs to make reports of."""

import json
import re

import numpy as np

import popxl
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from tests.harness import load, store

WIDTH = 64


def compressed_weight():
    """A 4-bit `(WIDTH, WIDTH)` matrix."""
    parts = group_quantize_compress_numpy(np.eye(WIDTH, dtype=np.float32), 32)
    variables = [
        popxl.variable(part, name=name) for part, name in zip(parts, ("codes", "scale", "bias"), strict=True)
    ]
    return ops.cast(group_quantize_decompress(*variables), popxl.float32)


def ir_of(build, replicas=1):
    """A program that stores `build(x)` for an `x` of shape `(2, WIDTH)`."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        store(build(load((2, WIDTH))[1]))
    return ir


def block(x, weight):
    return x + ops.gelu(x @ weight)


def thirty_layers(x):
    graph = popxl.gir().create_graph(block, x, popxl.TensorSpec((WIDTH, WIDTH), popxl.float32))
    for layer in range(30):
        with popxl.name_scope(f"layer{layer}"):
            (x,) = ops.call(graph, x, compressed_weight())
    return x @ (compressed_weight() * 2)


def data_of(page):
    """What a page holds."""
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page)[1])
