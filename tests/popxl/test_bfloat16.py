import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl._compiler.program import Program
from tests.harness import evaluate, load, run, store
from tests.popxl.ops.table import all_cases

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
CASES = [case for case in all_cases() if "float16" in case.dtypes]
QUICK = {case.op: case for case in CASES if case.op in ("matmul", "conv", "max_pool", "softmax", "add_")}


@pytest.mark.parametrize(
    "case", [c if QUICK.get(c.op) is c else pytest.param(c, marks=pytest.mark.manual) for c in CASES], ids=str
)
def test_ops_match_torch(case):
    arrays = [a.astype(BFLOAT16) if a.dtype.kind == "f" else a for a in case.arrays("float32")]
    wide = [torch.tensor(a.astype({"V": float, "b": bool}.get(a.dtype.kind, int))) for a in arrays]
    found, wanted = evaluate(case.build, *arrays), case.reference(*wide)
    pairs = zip(found, wanted, strict=True) if isinstance(found, list) else [(found, wanted)]
    for result, expected in pairs:
        expected = np.asarray(expected, float)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(result.astype(float), expected, rtol=1e-2, atol=1e-2 * scale)


def test_a_variable_keeps_a_torch_tensor_and_its_range(ir):
    w = popxl.variable(torch.tensor([1.5, 2.0**100], dtype=torch.bfloat16))
    assert w.dtype is popxl.bfloat16 is popxl.dtype.as_dtype(torch.bfloat16)
    assert (w.dtype.is_floating_point, w.dtype.is_float8) == (True, False)
    ops.add_(w, w)
    data = run(ir)[1].get_tensor_data(w)
    assert (data.dtype, data.tolist()) == (BFLOAT16, [3, 2.0**101])
    for value, dtype in [(data, popxl.float16), (1e39, popxl.bfloat16)]:
        with pytest.raises(ValueError, match="does not fit"):
            popxl.constant(value, dtype)


def test_sums_are_made_in_float32():
    totals = evaluate(lambda x: [ops.sum(x), x @ x], np.ones(1024, BFLOAT16))
    assert [total.item() for total in totals] == [1024, 1024]


def test_stochastic_rounding_keeps_small_updates(ir):
    ir._pb_ir.getSessionOptions().enableStochasticRounding = True
    w = popxl.variable(np.ones(4096), popxl.bfloat16)
    ops.var_updates.accumulate_(w, popxl.constant(np.full(4096, 0.001), popxl.float32))
    assert run(ir)[1].get_tensor_data(w).astype(float).mean() == pytest.approx(1.001, abs=2e-4)


@pytest.mark.parametrize(("dtype", "name"), [(popxl.float16, "f16"), (popxl.bfloat16, "bf16")])
def test_a_gpu_is_given_the_halves_themselves(ir, dtype, name):
    store(load((2, 256), dtype)[1] @ load((512, 256), dtype)[1].T)
    text = Program(ir).trace().lower(lowering_platforms=("cuda",)).as_text()
    (product,) = [line for line in text.splitlines() if "dot_general" in line]
    assert f"(tensor<2x256x{name}>, tensor<256x512x{name}>) -> tensor<2x512xf32>" in product
    assert "HIGHEST" not in product
