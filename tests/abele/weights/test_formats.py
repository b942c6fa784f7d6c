import json

import gguf
import numpy as np
import pytest

import popxl
from abele.weights.formats import (
    GGUF_FORMATS,
    IQ4_XS,
    Q4_0,
    Q4_K,
    BFloat16,
    Codes,
    Float16,
    Float32,
    Int4,
    Int8,
    Packed,
    format_from_json,
    routed_product,
)
from popxl import ops
from popxl.transforms import autodiff
from tests.harness import evaluate

FORMATS = {
    **GGUF_FORMATS,
    "gptq": Packed(4, 128, offsets="zero_point"),
    "mlx": Packed(4, 64, offsets="added", scale_type="bfloat16"),
    "per-channel": Packed(8, 0, scale_type="float32"),
    "row-scaled": Packed(3, 32, table=(-31, -19, -10, -3, 3, 10, 18, 28), scale_type="float32", scale_bits=7),
    "int4": Int4(8),
    "int8": Int8(8),
}
every_format = pytest.mark.parametrize("stored_as", FORMATS.values(), ids=FORMATS)
MATRIX = np.random.default_rng(0).normal(size=(39, 328)).astype(np.float32)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_a_matrix_is_as_large_as_in_a_gguf_file(name):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert GGUF_FORMATS[name].nbytes(32, 768) == 32 * 768 // weights * size


@every_format
def test_rounding_loses_what_the_bits_allow(stored_as):
    parts = stored_as.encode(MATRIX)
    assert [(part.shape, part.dtype) for part in parts] == list(stored_as.parts(*MATRIX.shape).values())
    error = stored_as.restore(parts, MATRIX.shape) - MATRIX
    assert error.std() < 2 * 2.0 ** -min(stored_as.bits, 8)
    assert not stored_as.restore(stored_as.encode(0 * MATRIX), MATRIX.shape).any()


@every_format
def test_cuts_and_joins_are_exact(stored_as):
    parts, (rows, columns) = stored_as.encode(MATRIX), MATRIX.shape
    whole = np.pad(stored_as.restore(parts, MATRIX.shape), ((0, 40), (0, 700)))
    pieces = []
    for start, stop in [(16, 32), (5, 22), (0, 7), (30, 50), (32, 70), (48, 50)]:
        pieces.append((stored_as.take_rows(parts, MATRIX.shape, start, stop), (stop - start, columns)))
        np.testing.assert_array_equal(stored_as.restore(*pieces[-1]), whole[start:stop, :columns])
    for some in (pieces[:2], pieces):
        expected = np.concatenate([stored_as.restore(*piece) for piece in some])
        np.testing.assert_array_equal(stored_as.restore(stored_as.join_rows(some), expected.shape), expected)
    for start, stop in [(0, 256), (256, columns), (512, 768)]:
        taken = stored_as.take_columns(parts, MATRIX.shape, start, stop)
        np.testing.assert_array_equal(
            stored_as.restore(taken, (rows, stop - start)), whole[:rows, start:stop]
        )
    padded = stored_as.restore(stored_as.take_columns(parts, MATRIX.shape, 256, 512), (rows, 256))
    assert not padded[:, 128:].any()


@every_format
def test_json_gives_the_format_back(stored_as):
    assert format_from_json(json.loads(json.dumps(stored_as.to_json()))) == stored_as


def test_version_1_entries_are_read():
    entries = [{"bits": 4, "group_size": 64}, {"bits": 8, "group_size": 32}, {"bits": 32}]
    assert [*map(format_from_json, entries)] == [Int4(64), Int8(32), Float32()]


@pytest.mark.parametrize(
    "entry",
    [None, {}, {"bits": 4, "group_size": 6}, {"layout": "new"}]
    + [
        Q4_0.to_json() | change
        for change in (
            {"bits": 7},
            {"group_size": 24},
            {"group_size": 32.0},
            {"table": [1, 2]},
            {"offsets": "yes"},
            {"scale_type": "float64"},
            {"scale_bits": 9},
            {"block_size": 256},
            {"colour": 1},
        )
    ],
)
def test_other_entries_are_refused(entry):
    with pytest.raises(ValueError, match=r"must|need|not a format"):
        format_from_json(entry)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (Codes(np.full((1, 32), 16), np.ones((1, 1))), "codes must be integers from 0 to 15"),
        (Codes(np.ones((1, 32)), np.full((1, 1), 0.1)), "not float16 values"),
        (Codes(np.ones((1, 32)), np.ones((1, 2))), r"scales must have the shape \(1, 1\)"),
        (Codes(np.ones((1, 32)), np.ones((1, 1)), np.ones((1, 1))), "has no offsets"),
    ],
)
def test_packing_never_rounds(codes, message):
    with pytest.raises(ValueError, match=message):
        Q4_0.pack(codes)


@pytest.mark.parametrize(("stored_as", "value"), [(Q4_0, np.nan), (Q4_0, 1e9), (Float16(), 1e9)])
def test_weights_out_of_reach_are_refused(stored_as, value):
    with pytest.raises(ValueError, match=r"NaN|cannot cover|beyond"):
        stored_as.encode(np.full((1, 32), value, np.float32))


@pytest.mark.parametrize("stored_as", [Q4_K, IQ4_XS, Int4(8), Int8(8), Float32(), BFloat16()], ids=str)
def test_graphs_multiply_gather_and_route(stored_as):
    parts, rng = stored_as.encode(MATRIX), np.random.default_rng(1)
    x, dy = (rng.normal(size=(7, width)).astype(np.float32) for width in MATRIX.shape[::-1])
    experts = np.int32([2, 0, 2, -1, 2, 1, 2])

    def build(x, dy, experts, *parts):
        def route(x, experts, *parts):
            return routed_product(x, stored_as.decode(parts, MATRIX.shape), experts, 3)

        graph = popxl.gir().create_graph(route, x, experts, *parts)
        gradient = autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, x, experts, *parts)
        (dx,) = ops.call(gradient.graph, dy[:, :13], inputs_dict=gradient.inputs_dict(site))
        matrix = stored_as.decode(parts, MATRIX.shape)
        return x @ matrix.T, dy @ matrix, ops.gather(matrix, experts * 12 + 12), site.outputs[0], dx

    weight = stored_as.restore(parts, MATRIX.shape)
    chosen = weight.reshape(3, 13, -1)[experts] * (experts >= 0)[:, None, None]
    routed = np.einsum("ri,roi->ro", x, chosen), np.einsum("ro,roi->ri", dy[:, :13], chosen)
    expected = x @ weight.T, dy @ weight, weight[experts * 12 + 12], *routed
    for found, right in zip(evaluate(build, x, dy, experts, *parts), expected, strict=True):
        # LinearGQ's weights are float16 wherever they are built.
        np.testing.assert_allclose(found, right, atol=0.03 if isinstance(stored_as, Int4) else 1e-4)
