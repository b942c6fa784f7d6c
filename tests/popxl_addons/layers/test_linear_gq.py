from functools import partial

import numpy as np
import pytest
import torch

import popxl
from popxl_addons.layers.linear_gq import LinearGQ
from popxl_addons.testing_utils import TensorInput, run_module


def on_the_grid(rows, columns, group_size):
    """A matrix that 4 bits hold exactly, in groups along its rows."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (rows, columns // group_size, group_size))
    codes[..., :2] = 0, 15
    steps, lows = random.integers(1, 8, (2, rows, columns // group_size, 1))
    return ((codes * steps - 8 * lows) / 256).reshape(rows, columns)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(
    ("dtype", "bias", "group_size", "tolerance"),
    [(np.float32, True, 4, 1e-5), (np.float32, False, 64, 1e-5), (np.float16, True, 16, 4e-3)],
)
def test_it_equals_a_torch_layer_whose_weights_fit_in_four_bits(dim, dtype, bias, group_size, tolerance):
    torch.manual_seed(0)
    reference = torch.nn.Linear(128, 192, bias)
    weight = on_the_grid(192, 128, group_size) if dim == 0 else on_the_grid(128, 192, group_size).T
    reference.weight.data = torch.tensor(weight, dtype=torch.float32)
    x = torch.randn(2, 3, 128).numpy().astype(dtype)

    settings = {"group_size": group_size, "dim": dim}
    mapping = partial(LinearGQ.torch_mapping, nn_layer=reference, dtype=popxl.dtype.as_dtype(x), **settings)
    (y,) = run_module(LinearGQ(192, bias, **settings), TensorInput(x), weights=mapping)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, reference(torch.tensor(x).float()).detach(), atol=tolerance)


@pytest.mark.parametrize(("dim", "rows", "groups"), [(0, 24, 2), (-1, 16, 3), (1, 16, 3)])
def test_its_variables(dim, rows, groups):
    with popxl.Ir().main_graph:
        factories, _ = LinearGQ(24, group_size=8, dim=dim).create_graph(
            popxl.TensorSpec((5, 16), popxl.float16)
        )
    assert [(name, f.shape, f.dtype) for name, f in factories.to_dict().items()] == [
        ("weight_compressed", (rows, groups, 2), popxl.uint16),
        ("weight_decompression_scale", (rows, groups, 1), popxl.float16),
        ("weight_decompression_bias", (rows, groups, 1), popxl.float16),
        ("bias", (24,), popxl.float16),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "not 0"),
        ({"group_size": 4, "dim": 2}, "dim must be"),
        ({"group_size": 8}, "12 .* 8"),
        # Twelve inputs cut over two replicas would split a group.
        ({"group_size": 4, "dim": 0}, "6 .* 4"),
    ],
)
def test_groups_that_do_not_fit_are_refused(settings, message):
    with popxl.Ir().main_graph, pytest.raises(ValueError, match=message):
        LinearGQ(12, **settings).create_graph(popxl.TensorSpec((1, 6), popxl.float32))


def test_a_torch_layer_without_the_bias_is_refused():
    mapping = partial(LinearGQ.torch_mapping, nn_layer=torch.nn.Linear(4, 4, bias=False), group_size=4)
    with pytest.raises(ValueError, match="no bias"):
        run_module(LinearGQ(4, group_size=4), TensorInput(np.ones((1, 4), np.float32)), weights=mapping)
