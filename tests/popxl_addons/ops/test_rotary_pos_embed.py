import numpy as np
import pytest
import torch

import popart
import popxl
from popxl_addons.ops.rotary_pos_embed import (
    rotary_pos_embed,
    rotary_pos_embed_halves,
    trig_table_constants,
    trig_tables,
)
from tests.harness import evaluate, gradients


def reference(x, sin, cos, dy):
    x = torch.tensor(x, requires_grad=True)
    sin, cos = (torch.tensor(table).repeat_interleave(2, -1).unsqueeze(-2) for table in (sin, cos))
    head, tail = x[..., : sin.shape[-1]], x[..., sin.shape[-1] :]
    turned = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    y = torch.cat([head * cos + turned * sin, tail], -1)
    y.backward(torch.tensor(dy))
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(("rotary_dim", "table_batch"), [(None, ()), (0, (1,)), (8, (2,)), (20, ())])
def test_float32_equals_torch_bit_for_bit(rotary_dim, table_batch):
    def function(x, sin, cos):
        return rotary_pos_embed(x, sin, cos, rotary_dim)

    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, 2, 9, 3, 32)).astype("float32")
    angles = rng.uniform(0, 7, (*table_batch, 9, (rotary_dim or 32) // 2)).astype("float32")
    arrays = [x, np.sin(angles), np.cos(angles)]
    y, dx = reference(*arrays, dy)
    np.testing.assert_array_equal(evaluate(function, *arrays), y, strict=True)
    np.testing.assert_array_equal(gradients(function, arrays, [dy], wrt=[0])[0], dx, strict=True)


def test_float16_is_a_complex_rotation():
    x = np.random.default_rng(1).normal(size=(1, 5, 2, 4)).astype("float16")
    y = evaluate(lambda t: rotary_pos_embed(t, *trig_table_constants(5, 4, 100, popxl.float16)), x)
    turns = np.exp(1j * np.arange(5)[:, None, None] * [1, 0.1])
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, (x.astype(float).view(complex) * turns).view(float), atol=4e-3)


@pytest.mark.parametrize(
    ("dtype", "base", "tolerance"),
    [("float32", 10000, 1e-6), ("float16", 10000, 4e-3), ("float16", 10**6, 1e-3)],
)
def test_tables(dtype, base, tolerance):
    sin, cos = trig_tables(6, 8, base, dtype)
    angles = np.arange(6)[:, None] * float(base) ** -np.array([0, 0.25, 0.5, 0.75])
    assert sin.dtype == cos.dtype == dtype
    np.testing.assert_allclose([sin, cos], [np.sin(angles), np.cos(angles)], atol=tolerance)


def test_float16_tables_round_the_angle():
    sin, _ = trig_tables(1002, 4, np_dtype="float16")
    assert sin[1001, 1] == np.sin(np.float16(1001) * np.float16(0.01))


@pytest.mark.parametrize(
    ("shape", "table", "rotary_dim", "error"),
    [
        ((5, 2, 4), (5, 2), None, AssertionError),
        ((1, 5, 2, 4), (2,), None, AssertionError),
        ((1, 5, 2, 4), (5, 1), 3, popart.popart_exception),
        ((1, 5, 2, 5), (5, 2), None, popart.popart_exception),
        ((1, 5, 2, 4), (5, 3), 6, popart.popart_exception),
        ((1, 5, 2, 4), (4, 2), None, popart.popart_exception),
        ((2, 5, 2, 4), (3, 5, 2), None, popart.popart_exception),
    ],
)
def test_wrong_shapes_are_refused(shape, table, rotary_dim, error):
    with popxl.Ir().main_graph, pytest.raises(error):
        rotary_pos_embed(*(popxl.constant(np.zeros(s)) for s in (shape, table, table)), rotary_dim)


def test_halves_are_rotated_as_in_llama_and_gpt_neox():
    def function(x):
        return rotary_pos_embed_halves(x, *trig_table_constants(5, 6), rotary_dim=6)

    data, dy = np.random.default_rng(2).normal(size=(2, 2, 5, 3, 8)).astype("float32")
    x = torch.tensor(data, requires_grad=True)
    sin, cos = (torch.tensor(table).repeat(1, 2)[:, None] for table in trig_tables(5, 6))
    y = torch.cat([x[..., :6] * cos + torch.cat([-x[..., 3:6], x[..., :3]], -1) * sin, x[..., 6:]], -1)
    y.backward(torch.tensor(dy))
    np.testing.assert_array_equal(evaluate(function, data), y.detach())
    np.testing.assert_array_equal(gradients(function, [data], [dy])[0], x.grad)
