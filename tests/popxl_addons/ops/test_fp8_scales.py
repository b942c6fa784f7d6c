import math

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl_addons.ops import fp8_amax_scale, fp8_utils
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale
from tests.harness import evaluate

FORMATS = [popxl.float8_143, popxl.float8_152]


def scales(function, rows):
    """The scale of each row for each format. Each row is given to a replica of its own."""
    results = evaluate(lambda x: [function(x, dtype) for dtype in FORMATS], rows, replicas=len(rows))
    assert all(result.dtype == np.int32 and result.shape == (len(rows),) for result in results)
    return np.transpose(results).tolist()


@pytest.mark.parametrize(
    ("described", "dtype"),
    [
        (fp8_utils.float8_143_def, ml_dtypes.float8_e4m3fnuz),
        (fp8_utils.float8_152_def, ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_the_formats_are_those_of_ml_dtypes(described, dtype):
    info = ml_dtypes.finfo(dtype)
    assert (described.num_exp_bits, described.num_mantissa_bits) == (info.nexp, info.nmant)
    assert (described.max_value, described.max_exp) == (float(info.max), info.maxexp - 1)
    assert 2.0**described.min_exp == float(info.smallest_subnormal)
    assert described.fix_exponent_bias == 1 - info.minexp


@pytest.mark.parametrize(
    ("dtype", "peaks"),
    [
        ("float32", [1, 240, np.nextafter(np.float32(240), np.inf), 120, 0.02, 1e-20, 1e30, 57344]),
        ("float16", [1, 1e-3, 6e-8, 65504]),
    ],
)
def test_amax_scale_is_the_largest_that_fits(dtype, peaks):
    rows = np.array([[peak / 2, -peak] for peak in peaks], dtype)
    expected = [
        [
            max([-31] + [s for s in range(-31, 32) if -float(row[1]) * 2.0**s <= limit])
            for limit in (240, 57344)
        ]
        for row in rows
    ]
    assert scales(fp8_amax_scale, rows) == expected


def test_amax_scale_stays_in_range_for_zeros_and_non_finite_data():
    rows = np.float16([[0, 0], [np.inf, 1], [np.nan, 1]])
    assert scales(fp8_amax_scale, rows) == [[31, 31], [-31, -31], [-31, -31]]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_mse_scale_of_one_exponent(dtype, capfd):
    rows = np.array([[32, -48, 63], [1, 1, 1], [0, 1, 0], [0.02] * 3], dtype)
    found = scales(fp8_mse_scale, rows)
    assert found[:3] == [[-7, -6], [-2, -1], [-2, -1]]
    assert found == [[popxl.fp8_utils.host_fp8_mse_scale(row, f)[1] for f in FORMATS] for row in rows]
    assert capfd.readouterr() == ("", "")


def searched_scale(row, lowest, highest, mantissa_bits):
    exponents, counts = np.unique([math.frexp(x)[1] - 1 for x in row if x], return_counts=True)
    totals = []
    for bias in range(-31, 31):
        total = np.float32(0)
        for e, count in zip(exponents.tolist(), counts, strict=True):
            cost = 4.0**e if e < lowest + bias else 4.0 ** (e - 10 + mantissa_bits)
            if e > highest + bias:
                cost = (2.0**e - 2.0 ** (highest + bias)) ** 2
            total += np.float32(count / len(row)) * np.float32(cost)
        totals.append(total)
    return 31 - totals.index(min(totals)) - totals.count(min(totals)) // 2


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_mse_scale_of_spread_data_matches_a_search(dtype):
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=256) * scale for scale in (0, 1e-6, 0.02, 1, 5e3)]
    rows = np.array([*rows, 2.0 ** rng.uniform(-24, 15, 256)], dtype)
    expected = [[searched_scale(row, -10, 7, 3), searched_scale(row, -17, 15, 2)] for row in rows]
    assert scales(fp8_mse_scale, rows) == expected


@pytest.mark.parametrize("function", [fp8_amax_scale, fp8_mse_scale])
def test_other_dtypes_are_refused(function):
    with popxl.Ir().main_graph:
        with pytest.raises(RuntimeError, match="float16 or float32"):
            function(popxl.constant([1, 2]))
        with pytest.raises(TypeError, match="float8_143"):
            function(popxl.constant([1.0]), popxl.float16)
