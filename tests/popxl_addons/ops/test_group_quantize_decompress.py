"""The op that decompresses, and the products and gathers that read the packed codes instead."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress
from tests.harness import evaluate, gradients, load, store


def packed(rows, groups, group_size, dtype=np.float32, leading=()):
    """Random codes, scales and biases, and the float64 matrix that they stand for."""
    random = np.random.default_rng(rows)
    codes = random.integers(0, 16, (*leading, rows, groups, group_size))
    scale, bias = random.normal(0, 0.1, (2, *leading, rows, groups, 1)).astype(dtype)
    words = codes.reshape(*leading, rows, groups, -1, 4) @ [0x1000, 0x100, 0x10, 1]
    return (words.astype(np.uint16), scale, bias), (codes * scale.astype(float) + bias).reshape(
        *leading, rows, -1
    )


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-3)])
def test_every_use_of_the_matrix_agrees_with_numpy(dim, dtype, tolerance):
    parts, matrix = packed(20, 3, 12, dtype)
    matrix = matrix.T if dim == 0 else matrix
    left, right = normal(2, 3, len(matrix), dtype=dtype), normal(matrix.shape[1], 5, dtype=dtype)
    indices = np.int32([[7, 0], [19, 7]])

    def build(left, right, indices, *parts):
        w = group_quantize_decompress(*parts, dim)
        called = ops.call(popxl.gir().create_graph(lambda x, w: x @ w, left, w), left, w)[0]
        vectors = [left[0, 0] @ w, w @ right[:, 0]]
        gathers = [ops.gather(w, indices, axis) for axis in (0, 1)]
        return [w, w + w, left @ w, called, w @ right, right.T @ w.T, w.T @ w, *vectors, *gathers]

    expected = [matrix, 2 * matrix, left @ matrix, left @ matrix, matrix @ right, right.T @ matrix.T]
    expected += [
        matrix.T @ matrix,
        left[0, 0] @ matrix,
        matrix @ right[:, 0],
        matrix[indices],
        matrix[:, indices],
    ]
    for found, wanted in zip(evaluate(build, left, right, indices, *parts), expected, strict=True):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_the_input_is_a_product_with_the_transpose(dim):
    parts, matrix = packed(24, 2, 32)
    matrix = matrix.T if dim == 0 else matrix
    x, dy = normal(5, len(matrix)), normal(5, matrix.shape[1])
    (dx,) = gradients(
        lambda x, *parts: x @ group_quantize_decompress(*parts, dim), [x, *parts], [dy], wrt=[0]
    )
    np.testing.assert_allclose(dx, dy @ matrix.T, atol=2e-5)


@pytest.mark.parametrize("dim", [0, -1])
def test_each_replica_multiplies_by_its_own_matrix(dim):
    parts, matrices = packed(16, 2, 8, leading=(3,))
    x = normal(3, 4, 16)
    y = evaluate(lambda x, *parts: x @ group_quantize_decompress(*parts, dim), x, *parts, replicas=3)
    np.testing.assert_allclose(y, x @ (matrices.mT if dim == 0 else matrices), atol=2e-5)


def test_a_write_to_the_matrix_is_seen_by_a_later_product():
    parts, matrix = packed(8, 1, 8)
    x = normal(2, 8)

    def build(x, *parts):
        w = group_quantize_decompress(*parts)
        w += 1
        return x @ w

    np.testing.assert_allclose(evaluate(build, x, *parts), x @ (matrix + 1), atol=2e-5)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_full_matrix_is_never_in_memory_in_a_loop_of_training_steps(dim, replicas):
    width = 2048

    def layer(x, indices, *parts):
        w = ops.cast(group_quantize_decompress(*parts, dim), popxl.float32)
        return x @ w + ops.gather(w, indices)

    ir = popxl.Ir(replicas)
    with ir.main_graph:
        shapes = [(width, width // 64, 16), (width, width // 64, 1), (width, width // 64, 1)]
        parts = [popxl.variable(np.ones(s, t)) for s, t in zip(shapes, ["u2", "f2", "f2"], strict=True)]
        inputs = [load((2, width))[1], load((2,), popxl.int32)[1], *parts]
        forward = ir.create_graph(layer, *inputs)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[:1])

        def step(*inputs):
            call = ops.call_with_info(forward, *inputs)
            return ops.call(backward.graph, call.outputs[0], inputs_dict=backward.inputs_dict(call))

        store(ops.repeat(ir.create_graph(step, *inputs), 3, *inputs)[0])
    memory = popxl.Session(ir, "ipu_model")._executable.memory_analysis()
    assert memory.temp_size_in_bytes < width * width // 4


def test_int8_activations_are_opt_in_and_close():
    parts, matrix = packed(32, 4, 64)
    x = normal(3, 256)
    errors = []
    for option in ({}, {"int8_activations": True}):
        ir = popxl.Ir()
        with ir.main_graph:
            y = store(popxl.variable(x) @ group_quantize_decompress(*map(popxl.variable, parts), 0))
        with popxl.Session(ir, **option) as session:
            errors.append(np.linalg.norm(session.run()[y] - x @ matrix.T) / np.linalg.norm(x @ matrix.T))
    assert errors[0] < 1e-6 < errors[1] < 1e-2


@pytest.mark.parametrize(
    ("codes", "scale", "dtypes", "dim", "error"),
    [
        ((4, 2), (4, 1), ("u2", "f2"), -1, NotImplementedError),
        ((2, 4, 2, 1), (2, 4, 2, 1), ("u2", "f2"), -1, NotImplementedError),
        ((4, 2, 1), (4, 3, 1), ("u2", "f2"), -1, ValueError),
        ((4, 2, 1), (8,), ("u2", "f2"), -1, ValueError),
        ((4, 2, 1), (4, 2), ("u2", "f2"), 2, ValueError),
        ((4, 2, 1), (4, 2), ("i4", "f2"), -1, TypeError),
        ((4, 2, 1), (4, 2), ("u2", "i4"), -1, TypeError),
    ],
)
def test_bad_operands_are_refused_by_the_building_call(codes, scale, dtypes, dim, error):
    with popxl.Ir().main_graph:
        codes, scale = popxl.variable(np.zeros(codes, dtypes[0])), popxl.variable(np.zeros(scale, dtypes[1]))
        with pytest.raises(error):
            group_quantize_decompress(codes, scale, scale, dim)
