import numpy as np
import pytest
import torch

import popxl
from popxl import fp8_utils
from popxl.fp8_utils import (
    find_exponential_range,
    host_fp8_mse_scale,
    host_fp8_mse_scale_pb,
    host_pow2scale_cast_from_fp8,
    host_pow2scale_cast_to_fp8,
)
from tests.popxl.float8_reference import FORMATS, decode, encode, every_code, hard_values

SOURCES = ["float16", "float32", "float64"]


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("saturate", [False, True])
def test_encoding_rounds_once_to_nearest_even(dtype, source, saturate):
    x = hard_values(dtype, source)
    for log2_scale in (-32, -3, 0, 5, 31):
        found = host_pow2scale_cast_to_fp8(x, dtype, log2_scale, not saturate)
        assert found.dtype == dtype.as_numpy()
        np.testing.assert_array_equal(found.view(np.uint8), encode(x, dtype, log2_scale, saturate))


@pytest.mark.parametrize(
    ("dtype", "values", "codes"),
    [
        (popxl.float8_143, [1.0, -3.0, 240, -247.9, 248, -0.0, 2**-10], [0x40, 0xCC, 0x7F, 0xFF, 0x80, 0, 1]),
        (popxl.float8_152, [1.0, -3.0, 57344, -57344, 2**-17, -(2**-19)], [0x40, 0xC6, 0x7F, 0xFF, 1, 0]),
    ],
)
def test_known_codes(dtype, values, codes):
    assert host_pow2scale_cast_to_fp8(values, dtype).view(np.uint8).tolist() == codes


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("target", SOURCES)
def test_decoding(dtype, target):
    for log2_scale in (-32, -12, 0, 31):
        found = host_pow2scale_cast_from_fp8(every_code(dtype), popxl.dtype.as_dtype(target), log2_scale)
        with np.errstate(over="ignore"):
            wanted = (decode(every_code(dtype), dtype) * 2.0**log2_scale).astype(target)
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        1.5,
        np.float16(1.5),
        np.zeros((0, 2)),
        np.arange(6.0).reshape(2, 3).T,
        torch.ones(2, requires_grad=True),
    ],
)
def test_a_round_trip_negates_the_scale_and_keeps_the_shape(source):
    encoded = host_pow2scale_cast_to_fp8(source, popxl.float8_143, 2, nan_on_overflow=False)
    found = host_pow2scale_cast_from_fp8(encoded, popxl.float64, -2)
    wanted = source.detach() if torch.is_tensor(source) else source
    np.testing.assert_array_equal(found, np.asarray(wanted).astype(np.float64), strict=True)


@pytest.mark.parametrize("source", ["float16", "float32"])
@pytest.mark.parametrize(
    ("values", "scales"), [([1.0], [-2, -1]), ([48.0], [-7, -6]), ([0.02], [4, 5]), ([0.0], [0, 0])]
)
def test_the_scale_centres_the_data(source, values, scales):
    x = np.array(values, source)
    assert [host_fp8_mse_scale(x, dtype)[1] for dtype in (None, popxl.float8_152)] == scales
    assert [host_fp8_mse_scale_pb(torch.tensor(x), dtype) for dtype in FORMATS] == scales


def test_the_cost_counts_lost_bits_and_lost_values():
    cost, scale = host_fp8_mse_scale(np.float16([0, 2**-12, -1024, 1536]))
    assert cost == pytest.approx(4.0**-12 / 4 + 4.0**10 * 4.0**-7 / 2, rel=1e-12)
    assert -20 <= scale <= -3


def test_exponent_ranges():
    names = ["float8_143_def", "float8_152_def", "ieee_fp16_denorms", "ieee_fp32_no_denorms"]
    ranges = [find_exponential_range(getattr(fp8_utils, name)) for name in names]
    assert ranges == [(-10, 7), (-17, 15), (-24, 15), (-126, 127)]
    assert (fp8_utils.min_scaling_bias, fp8_utils.max_scaling_bias) == (-31, 31)


def test_the_histogram_counts_between_powers_of_two():
    data = np.float32([0, 2**-11, -(2**-10), 1, 1.9, -2, 128, 1000])
    counts, edges = fp8_utils.log_histogram(data, fp8_utils.float8_143_def)
    assert edges.tolist() == [2.0**power for power in range(-10, 8)]
    assert counts.tolist() == np.histogram(abs(data), [0, *edges, np.inf])[0].tolist()


def test_the_metric_gives_the_bias_that_the_scale_negates():
    source, target = fp8_utils.ieee_fp32_no_denorms, fp8_utils.float8_143_def
    candidate = fp8_utils.CandidateConfig(popxl.float8_143, source, target, popxl.float32)
    histogram = fp8_utils.log_histogram(np.float32([48]), source)
    assert fp8_utils.calculate_candidate_metric(*histogram, candidate, "MSE") == (4.0**5 * 4.0**-20, 7)
    with pytest.raises(RuntimeError, match="MSE"):
        fp8_utils.calculate_candidate_metric(*histogram, candidate, "mse")


@pytest.mark.parametrize(
    ("function", "source", "dtype"),
    [
        (host_pow2scale_cast_to_fp8, [1], popxl.float8_143),
        (host_pow2scale_cast_to_fp8, [1.0], popxl.float16),
        (host_pow2scale_cast_to_fp8, [1.0], None),
        (host_pow2scale_cast_from_fp8, np.uint8([1]), popxl.float32),
        (host_pow2scale_cast_from_fp8, every_code(popxl.float8_143), popxl.int32),
        (host_fp8_mse_scale, np.float64([1]), popxl.float8_143),
        (host_fp8_mse_scale_pb, np.float32([1]), popxl.float16),
    ],
)
def test_other_types_are_refused(function, source, dtype):
    with pytest.raises(RuntimeError, match="float"):
        function(source, dtype)
