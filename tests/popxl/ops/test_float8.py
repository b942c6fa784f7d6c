from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from popxl.errors import popart_exception, poplar_application_runtime_error
from popxl.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8
from tests.harness import evaluate, load, op_types, store
from tests.popxl.float8_reference import FORMATS, decode, encode, every_code, hard_values

SCALES = np.arange(-32, 32, dtype=np.int32)


def for_every_scale(cast, x, target):
    """One replica for each scale."""
    copies = np.repeat(x[None], len(SCALES), 0)
    return evaluate(partial(cast, data_type=target), copies, SCALES, replicas=len(SCALES))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("wide", [popxl.float16, popxl.float32], ids=str)
def test_casts_agree_with_the_host_bit_for_bit(dtype, wide):
    x = hard_values(dtype, wide.name)
    found = for_every_scale(ops.pow2scale_cast_to_fp8, x, dtype)
    assert found.tobytes() == np.array([host_pow2scale_cast_to_fp8(x, dtype, s) for s in SCALES]).tobytes()
    np.testing.assert_array_equal(found[32].view(np.uint8), encode(x, dtype))

    found = for_every_scale(ops.pow2scale_cast_from_fp8, every_code(dtype), wide)
    wanted = np.array([host_pow2scale_cast_from_fp8(every_code(dtype), wide, s) for s in SCALES])
    assert found.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("op", "reference", "shapes"),
    [
        (ops.matmul_pow2scaled, torch.matmul, [(2, 3, 8), (8, 5)]),
        (
            partial(ops.conv_pow2scaled, stride=(2, 1), padding=(1, 0, 1, 0), groups=2),
            partial(F.conv2d, stride=(2, 1), padding=(1, 0), groups=2),
            [(2, 4, 5, 5), (6, 2, 3, 2)],
        ),
        (
            partial(ops.conv_transpose_pow2scaled, stride=(2,), output_padding=(1,)),
            partial(F.conv_transpose1d, stride=2, output_padding=1),
            [(2, 4, 5), (4, 3, 3)],
        ),
    ],
    ids=["matmul", "conv", "conv_transpose"],
)
def test_products_of_mixed_formats_are_scaled_before_they_can_overflow(op, reference, shapes):
    rng = np.random.default_rng(0)
    codes = [
        encode(size * rng.uniform(1 / 8, 1, shape), dtype).view(dtype.as_numpy())
        for shape, dtype, size in zip(shapes, FORMATS, (200, -50000), strict=True)
    ]
    exact = (
        reference(*(torch.tensor(decode(x, dtype)) for x, dtype in zip(codes, FORMATS, strict=True))) / 2**20
    )
    found = evaluate(op, *codes, np.array(-20, np.int32))
    np.testing.assert_array_equal(found, exact.numpy().astype(np.float16), strict=True)


@pytest.mark.parametrize("checked", [True, False])
def test_the_scale_is_checked_on_each_run(checked):
    ir = popxl.Ir()
    with ir.main_graph:
        stream, log2_scale = load((), popxl.int32)
        one = popxl.constant([1.0], popxl.float8_143)
        result = store(ops.matmul_pow2scaled(one, one, log2_scale))
    ir._pb_ir.getSessionOptions().throwIfLog2ScaleTensorNotInRange = checked
    with popxl.Session(ir) as session:
        for scale in (-33, 32):
            if checked:
                with pytest.raises(poplar_application_runtime_error, match="log2_scale"):
                    session.run({stream: scale})
            else:
                session.run({stream: scale})
        assert session.run({stream: 3})[result] == 8


def test_a_scale_may_be_on_another_ipu_and_names_are_kept():
    with popxl.Ir().main_graph as graph:
        log2_scale = ops.ipu_copy(popxl.constant(0), 1, 0)
        narrow = ops.pow2scale_cast_to_fp8(
            ops.init((2,), popxl.float32, "data"), log2_scale, popxl.float8_152
        )
        wide = ops.pow2scale_cast_from_fp8(narrow, log2_scale, popxl.float16)
        with pytest.raises(ValueError, match="IPUs"):
            ops.matmul_pow2scaled(narrow, ops.ipu_copy(narrow, 1), log2_scale)
    assert narrow.name.count("data") == wide.name.count("data") == 1
    assert op_types(graph)[2:4] == ["Pow2ScaleThenCast", "CastThenPow2Scale"]


def differentiate(x, s):
    graph = x.ir.create_graph(ops.pow2scale_cast_to_fp8, x, s, popxl.float8_143)
    popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x, x8, s: ops.pow2scale_cast_to_fp8(x, x, popxl.float16), TypeError, "data_type"),
        (lambda x, x8, s: ops.pow2scale_cast_from_fp8(x8, s, popxl.int32), TypeError, "data_type"),
        (lambda x, x8, s: ops.pow2scale_cast_from_fp8(x, s, popxl.float16), popart_exception, "Only float8"),
        (lambda x, x8, s: ops.pow2scale_cast_to_fp8(x, x, x8.dtype), ValueError, "must be a scalar tensor"),
        (lambda x, x8, s: ops.matmul_pow2scaled(x8, x, x), TypeError, "`rhs` must be float8"),
        (lambda x, x8, s: ops.conv_pow2scaled(x, x8, s), TypeError, "`t` must be float8"),
        (lambda x, x8, s: ops.conv_transpose_pow2scaled(x8, x8, x), ValueError, "must be a scalar tensor"),
        (lambda x, x8, s: ops.conv_pow2scaled(x8, x8, ops.sum(x)), TypeError, "must be of type popxl.int32"),
        (lambda x, x8, s: differentiate(x, s), popart_exception, "has no gradient"),
    ],
)
def test_errors(build, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        build(
            ops.init((1, 1, 2, 2), popxl.float32), ops.init((1, 1, 2, 2), popxl.float8_143), popxl.constant(0)
        )
