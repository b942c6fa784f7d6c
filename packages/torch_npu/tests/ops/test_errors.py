"""Each case breaks one constraint of a call that is otherwise valid."""

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64, quint4x2

import torch_npu
from helpers import npu


def ones(*shape, dtype=float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def halves(*shape):
    return ones(*shape, dtype=float16)


def codes(*shape):
    return ones(*shape, dtype=int8)


def words(*shape):
    return ones(*shape, dtype=int32)


_SMOOTHED = {"input": halves(4, 6), "smooth_scales": halves(2, 6), "group_index": npu([1, 4], int32)}
VALID = {
    "npu_group_quant": {"x": ones(4, 6), "scale": ones(2, 6), "group_index": npu([1, 4])},
    "npu_quantize": {"input": ones(4, 6), "scales": ones(6), "zero_points": None, "dtype": torch.qint8},
    "npu_dynamic_quant": _SMOOTHED,
    "npu_dynamic_quant_asymmetric": _SMOOTHED,
    "npu_anti_quant": {"x": codes(4, 6), "scale": ones(6)},
    "npu_convert_weight_to_int4pack": {"weight": words(8, 8)},
    "npu_weight_quant_batchmatmul": {
        "x": halves(4, 64),
        "weight": codes(64, 6),
        "antiquant_scale": halves(6),
    },
    "npu_quant_matmul": {"x1": codes(4, 5), "x2": codes(5, 6), "scale": ones(6)},
    "npu_trans_quant_param": {"scale": ones(6), "offset": ones(6)},
    "npu_format_cast": {"tensor": ones(4), "format": 2},
}

# The first changed argument is the one to blame, and the text is part of the message.
_GROUP_ENDS = [
    ({"group_index": npu([-1, 4], int32)}, "not be negative"),
    ({"group_index": npu([5, 4], int32)}, "never decrease, but got 5 and then 4"),
    ({"group_index": npu([1, 3], int32)}, "number of rows, 4, but got 3"),
    ({"group_index": npu([1, 5], int32)}, "number of rows, 4, but got 5"),
    ({"group_index": npu([1.0, 4.0])}, "torch.int32"),
]
_DYNAMIC = [
    *_GROUP_ENDS,
    ({"input": ones(4, 6)}, "torch.float16 or torch.bfloat16"),
    ({"input": halves(6)}, "rank 2 or more"),
    ({"input": halves(4, 0)}, "not empty"),
    ({"input": halves(4, 6), "dst_type": quint4x2}, "multiple of 8"),
    ({"smooth_scales": ones(2, 6)}, "torch.float16"),
    ({"smooth_scales": halves(3, 6)}, "(2, 6)"),
    ({"smooth_scales": halves(2, 6), "group_index": None}, "(6,)"),
    ({"group_index": npu([4], int32), "smooth_scales": None}, "None without `smooth_scales`"),
    ({"group_index": npu([1, 4], int64)}, "torch.int32"),
    ({"group_index": words(1, 2)}, "rank 1"),
    ({"group_index": words(0)}, "1 to 1024"),
    ({"group_index": words(1025)}, "1 to 1024"),
    ({"dst_type": torch.uint8}, "torch.quint4x2"),
    ({"dst_type": torch.float8_e4m3fn}, "float8"),
    ({"dst_type": 99}, "code 99"),
    ({"quant_mode": "pertensor"}, "'pertoken'"),
    ({"group_index": npu([1, 4], int32), "quant_mode": "perchannel"}, "be None"),
    ({"dst_type_max": 6.0}, "not emulated"),
]
BROKEN = {
    "npu_group_quant": [
        *_GROUP_ENDS,
        ({"x": codes(4, 6)}, "torch.float32"),
        ({"x": ones(4, 6, dtype=torch.float8_e5m2)}, "float8"),
        ({"x": ones(1, 4, 6)}, "rank 2"),
        ({"x": ones(4, 6), "dst_dtype": quint4x2}, "multiple of 8"),
        ({"scale": None}, "be a tensor"),
        ({"scale": ones(2, 6, dtype=torch.float64)}, "torch.float32"),
        ({"scale": ones(6)}, "rank 2"),
        ({"scale": ones(0, 6)}, "at least one row"),
        ({"scale": ones(2, 1)}, "(2, 6)"),
        ({"group_index": npu([4])}, "(2,)"),
        ({"offset": halves(1)}, "torch.float32"),
        ({"offset": ones(6)}, "one element"),
        ({"dst_dtype": int32}, "torch.quint4x2"),
        ({"dst_dtype": int64}, "but got torch.int64"),
        ({"dst_dtype": 99}, "code 99"),
    ],
    "npu_quantize": [
        ({"input": words(4, 6)}, "torch.float32"),
        ({"input": ones()}, "rank 1 or more"),
        ({"input": ones(4, 6), "dtype": quint4x2, "div_mode": False}, "multiple of 8"),
        ({"scales": halves(6)}, "torch.bfloat16"),
        ({"scales": ones(4)}, "(6,)"),
        ({"scales": ones(1, 6)}, "(6,)"),
        ({"scales": ones(6, dtype=bfloat16), "div_mode": False}, "like `input`"),
        ({"scales": ones(4), "axis": 0, "div_mode": False}, "(6,)"),
        ({"scales": ones(4, 6), "div_mode": False}, "(1, 6)"),
        ({"zero_points": ones(6)}, "torch.int8"),
        ({"zero_points": words(1)}, "(6,)"),
        ({"zero_points": words(6), "div_mode": False}, "like `input`"),
        ({"dtype": quint4x2}, "div_mode is True"),
        ({"dtype": torch.quint8, "div_mode": False}, "div_mode is False"),
        ({"axis": 2}, "from -2 to 1"),
        ({"axis": -3, "div_mode": False}, "-2 or more"),
    ],
    "npu_dynamic_quant": _DYNAMIC,
    "npu_dynamic_quant_asymmetric": [
        *_DYNAMIC,
        ({"input": npu([[-3e38, 3e38]], bfloat16), "smooth_scales": None, "group_index": None}, "range"),
    ],
    "npu_anti_quant": [
        ({"x": ones(4, 6)}, "torch.int8"),
        ({"x": codes(*[1] * 8, 6)}, "rank 0 to 8"),
        ({"x": words()}, "rank 1 to 8"),
        ({"scale": halves(6)}, "torch.bfloat16"),
        ({"scale": ones(6), "x": words(4, 6)}, "(48,)"),
        ({"offset": ones(1)}, "(6,)"),
        ({"offset": ones(6, dtype=bfloat16)}, "torch.float32"),
        ({"dst_dtype": float32}, "torch.float16"),
        ({"src_dtype": quint4x2}, "torch.int8"),
        ({"src_dtype": int8, "x": words(4, 6)}, "torch.quint4x2"),
    ],
    "npu_convert_weight_to_int4pack": [
        ({"weight": codes(8, 8)}, "torch.int32"),
        ({"weight": words(8)}, "rank 2 to 3"),
        ({"weight": words(1, 1, 8, 8)}, "rank 2 to 3"),
        ({"weight": words(0, 8)}, "no empty axis"),
        ({"weight": words(8, 8).t()}, "contiguous"),
        ({"weight": words(2, 12)}, "multiple of 8, to be packed as int4, but got shape (2, 12)"),
    ],
    "npu_weight_quant_batchmatmul": [
        ({"x": ones(4, 64)}, "torch.float16"),
        ({"x": halves(64)}, "rank 2 or more"),
        ({"x": halves(0, 64)}, "no empty axis"),
        ({"weight": halves(64, 6)}, "torch.int8"),
        ({"weight": codes(63, 6)}, "64 rows"),
        ({"weight": codes(3, 64, 6), "x": halves(2, 4, 64)}, "batch axes"),
        ({"antiquant_scale": ones(6, dtype=int64)}, "torch.float16"),
        ({"antiquant_scale": halves(2, 6)}, "(1, 6)"),
        ({"antiquant_scale": halves(6), "antiquant_group_size": 32}, "(2, 6)"),
        ({"antiquant_offset": halves(1)}, "(6,)"),
        ({"antiquant_offset": ones(6)}, "torch.float16"),
        *(({"antiquant_group_size": size}, "multiple of 32") for size in (-32, 16, 48, 64)),
        ({"bias": ones(6)}, "torch.float16"),
        (
            {
                "bias": ones(6, dtype=bfloat16),
                "x": ones(4, 64, dtype=bfloat16),
                "antiquant_scale": ones(6, dtype=bfloat16),
            },
            "torch.float32",
        ),
        ({"bias": halves(1)}, "(6,)"),
        ({"quant_scale": halves(6)}, "torch.int64"),
        ({"quant_scale": ones(4)}, "(6,)"),
        ({"quant_offset": ones(6)}, "without `quant_scale`"),
        ({"quant_offset": halves(6), "quant_scale": ones(6)}, "torch.float32"),
        ({"quant_offset": ones(4), "quant_scale": ones(6)}, "(6,)"),
        ({"inner_precise": 2}, "0 or 1"),
        ({"weight_dtype": int8}, "not emulated"),
    ],
    "npu_quant_matmul": [
        ({"x1": halves(4, 5)}, "torch.int8"),
        ({"x1": codes(5)}, "rank 2 to 6"),
        ({"x1": codes(*[1] * 6, 5)}, "rank 2 to 6"),
        ({"x2": codes(5, 0)}, "no empty axis"),
        ({"x2": words(5, 6)}, "like `x1`"),
        ({"x2": codes(4, 6)}, "5 rows"),
        ({"x2": codes(3, 5, 6), "x1": codes(2, 4, 5)}, "broadcast"),
        ({"scale": ones(4)}, "(6,)"),
        ({"scale": ones(6, dtype=bfloat16)}, "torch.int64"),
        ({"scale": ones(6, dtype=int64), "output_dtype": bfloat16}, "torch.bfloat16"),
        ({"scale": ones(6, dtype=int64), "output_dtype": int32}, "torch.bfloat16"),
        (
            {"scale": ones(6, dtype=int64), "output_dtype": float16, "pertoken_scale": ones(4)},
            "torch.float32",
        ),
        ({"offset": ones(4)}, "(6,)"),
        ({"offset": halves(6)}, "torch.float32"),
        *(({"offset": ones(6), "output_dtype": dtype}, "be None") for dtype in (float16, bfloat16, int32)),
        *(({"pertoken_scale": ones(4), "output_dtype": dtype}, "be None") for dtype in (int8, int32)),
        ({"pertoken_scale": ones(6), "output_dtype": float16}, "(4,)"),
        ({"pertoken_scale": halves(4), "output_dtype": float16}, "torch.float32"),
        *(({"bias": ones(6), "output_dtype": dtype}, "torch.int32") for dtype in (int8, float16, int32)),
        ({"bias": halves(6), "output_dtype": bfloat16}, "torch.bfloat16"),
        ({"bias": words(1, 1, 6)}, "(6,)"),
        ({"output_dtype": float32}, "torch.bfloat16"),
        *(({f"{name}_dtype": int8}, "not emulated") for name in ("x1", "x2", "pertoken_scale", "scale")),
        ({"group_sizes": [1, 1, 32]}, "not emulated"),
        ({"y_scale": ones(6)}, "not emulated"),
    ],
    "npu_trans_quant_param": [
        ({"scale": halves(6)}, "torch.float32"),
        ({"scale": ones(0)}, "no empty axis"),
        ({"scale": ones(2, 6)}, "(1, 6)"),
        ({"offset": ones(1, 1, 6)}, "rank 1 to 2"),
        ({"offset": ones(4)}, "(6,)"),
        ({"round_mode": 1}, "not emulated"),
        ({"round_mode": 2}, "be 0"),
    ],
    "npu_format_cast": [({"format": -1}, "layout")],
}


@pytest.mark.parametrize(
    ("op", "changes", "expected"),
    [pytest.param(op, *case, id=f"{op}-{'-'.join(case[0])}") for op in BROKEN for case in BROKEN[op]],
)
def test_the_error_names_the_op_the_argument_and_what_was_expected(op, changes, expected):
    with pytest.raises(RuntimeError, match=f"^{op}: `{next(iter(changes))}` must ") as raised:
        getattr(torch_npu, op)(**VALID[op] | changes)
    assert expected in str(raised.value)


@pytest.mark.parametrize("op", VALID)
def test_host_tensors_are_refused(op):
    on_host = {name: value.cpu() for name, value in VALID[op].items() if isinstance(value, torch.Tensor)}
    for moved in [on_host, *({name: tensor} for name, tensor in on_host.items())]:
        with pytest.raises(RuntimeError, match=f"^{op}: `{next(iter(moved))}` must be on the npu"):
            getattr(torch_npu, op)(**VALID[op] | moved)


@pytest.mark.parametrize("op", VALID)
def test_the_valid_call_runs_under_both_names_and_has_no_gradient(op):
    arguments = {
        name: value.clone().requires_grad_(value.is_floating_point())
        if isinstance(value, torch.Tensor)
        else value
        for name, value in VALID[op].items()
    }
    expected = getattr(torch_npu, op)(**arguments)
    if op == "npu_quantize":
        arguments["self"] = arguments.pop("input")
    with torch.device("npu"):
        result = getattr(torch.ops.npu, op)(**arguments)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert not any(output.requires_grad for output in result)


@pytest.mark.parametrize(
    ("namespace", "name"),
    [
        (torch_npu, "npu_mla_prolog"),
        (torch.ops.npu, "npu_mla_prolog"),
        (torch.npu, "NPUGraph"),
        (torch.npu.amp, "GradScaler"),
    ],
)
def test_what_is_not_emulated_says_so_by_name(namespace, name):
    with pytest.raises(AttributeError, match=name):
        getattr(namespace, name)
