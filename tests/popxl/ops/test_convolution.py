"""Small integers make every product and sum exact, so results must equal PyTorch's bit for bit."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popxl
from popxl import ops
from popxl.errors import popart_exception
from tests.harness import evaluate, gradients


def small_integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def padded(x, before, after):
    return F.pad(
        x, [int(amount) for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
    )


def random_geometry(seed):
    """Data, a weight and settings, cycling through the numbers of axes and the kinds of grouping."""
    rng = np.random.default_rng(seed)
    n = seed % 3 + 1
    groups, channels, results = [(1, 3, 4), (2, 3, 2), (3, 1, 1), (2, 1, 3), (1, 1, 2)][seed % 5]
    kernel, stride, dilation = (rng.integers(1, top + 1, n) for top in (4 if n < 3 else 2, 3, 3))
    extents = dilation * (kernel - 1) + rng.integers(1, 6, n)
    x = small_integers(rng, 2, groups * channels, *extents)
    weight = small_integers(rng, groups * results, channels, *kernel)
    settings = {"stride": tuple(stride.tolist()), "dilation": tuple(dilation.tolist()), "groups": groups}
    return rng, x, weight, settings


@pytest.mark.parametrize("seed", range(15))
def test_value_and_gradients_for_any_geometry(seed):
    rng, x, weight, settings = random_geometry(seed)
    before, after = rng.integers(0, 4, (2, x.ndim - 2))
    inputs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
    y = getattr(F, f"conv{x.ndim - 2}d")(padded(inputs[0], before, after), inputs[1], **settings)
    dy = small_integers(rng, *y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, inputs, torch.tensor(dy).double())]

    conv = partial(ops.conv, padding=(*before, *after), **settings)
    found = [evaluate(conv, x, weight), *gradients(conv, [x, weight], [dy])]
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.float().numpy(), strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_pad_types_count_dilation_and_replace_padding(seed):
    _, x, weight, settings = random_geometry(seed)
    totals = np.array(
        [
            max((math.ceil(extent / s) - 1) * s + d * (k - 1) + 1 - extent, 0)
            for extent, k, s, d in zip(
                x.shape[2:], weight.shape[2:], settings["stride"], settings["dilation"], strict=True
            )
        ]
    )
    less, more = totals // 2, totals - totals // 2
    paddings = {"valid": (0 * less, 0 * more), "same_upper": (less, more), "same_lower": (more, less)}

    def build(t, w):
        return [ops.conv(t, w, padding=(5, 5) * len(totals), pad_type=kind, **settings) for kind in paddings]

    for found, padding in zip(evaluate(build, x, weight), paddings.values(), strict=True):
        wanted = getattr(F, f"conv{len(totals)}d")(
            padded(torch.tensor(x), *padding), torch.tensor(weight), **settings
        )
        np.testing.assert_array_equal(found, wanted.numpy(), strict=True)


def test_same_padding_with_dilation():
    conv = partial(ops.conv, stride=(), padding=(), dilation=(2,), pad_type="same_upper")
    found = evaluate(conv, np.float32([[[1, 2, 3, 4, 5]]]), np.float32([[[1, 10, 100]]]))
    assert found.tolist() == [[[310, 420, 531, 42, 53]]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("data", "kernel"),
    [((2, 16, 200), (24, 16, 9)), ((2, 12, 48, 52), (20, 12, 5, 3)), ((2, 12, 9, 24, 26), (16, 12, 3, 3, 4))],
    ids=["1d", "2d", "3d"],
)
def test_long_sums_of_real_values_are_accurate(data, kernel, dtype):
    rng = np.random.default_rng(0)
    x, weight = rng.random(data).astype(dtype), rng.random(kernel).astype(dtype)
    exact = getattr(F, f"conv{len(data) - 2}d")(torch.tensor(x).double(), torch.tensor(weight).double())
    found = evaluate(lambda t, w: ops.conv(t, w, (), (), (), partials_types=["half"]), x, weight)
    assert found.dtype == dtype
    # Float16 is rounded only once, which is within half of its spacing.
    np.testing.assert_allclose(found, exact.numpy(), rtol=2e-6 + (2**-11 if dtype == "float16" else 0))


@pytest.mark.parametrize("channels", [1, 2], ids=["depthwise", "grouped"])
def test_each_replica_convolves_its_own_operands(channels):
    rng = np.random.default_rng(0)
    x, weight = small_integers(rng, 3, 2, 2 * channels, 5, 4), small_integers(rng, 3, 4, channels, 2, 3)
    inputs = [torch.tensor(a, requires_grad=True) for a in (x, weight)]
    y = torch.stack([F.conv2d(a, b, groups=2) for a, b in zip(*inputs, strict=True)])
    conv = partial(ops.conv, groups=2)
    found = evaluate(conv, x, weight, replicas=3)
    np.testing.assert_array_equal(found, y.detach().numpy())
    expected = torch.autograd.grad(y, inputs, y)
    for actual, wanted in zip(gradients(conv, [x, weight], [found], replicas=3), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.numpy())


@pytest.mark.parametrize("seed", range(10))
def test_transpose_for_any_geometry(seed):
    rng, x, weight, settings = random_geometry(seed)
    n = x.ndim - 2
    t = small_integers(rng, 2, len(weight), *rng.integers(4, 6, n))
    before, after, extra = rng.integers(0, 2, n), rng.integers(0, 3, n), rng.integers(0, settings["stride"])
    transposed = getattr(F, f"conv_transpose{n}d")
    whole = transposed(torch.tensor(t), torch.tensor(weight), output_padding=tuple(extra), **settings)
    found = evaluate(
        partial(ops.conv_transpose, padding=(*before, *after), output_padding=extra, **settings), t, weight
    )
    np.testing.assert_array_equal(found, padded(whole, -before, -after).numpy(), strict=True)


def test_the_output_shape_of_a_transpose_decides_the_crop():
    whole = [1, 10, 102, 20, 203, 30, 300]
    crops = [
        ((4,), "not_set", whole[1:5]),
        ((4,), "same_lower", whole[1:5]),
        ((4,), "same_upper", whole[2:6]),
        ((1, 1, 5), "not_set", whole[1:6]),
        ((8,), "not_set", [*whole, 0]),
        ((), "same_upper", whole[3:4]),
    ]

    def build(t, w):
        return [
            ops.conv_transpose(t, w, (2,), (3, 3), pad_type=kind, output_shape=shape)
            for shape, kind, _ in crops
        ]

    found = evaluate(build, np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]]))
    assert [y.ravel().tolist() for y in found] == [wanted for *_, wanted in crops]


def operands():
    return ops.init((1, 4, 5, 5), popxl.float32), ops.init((4, 4, 3, 3), popxl.float32)


@pytest.mark.parametrize(
    ("op", "settings", "error", "message"),
    [
        (ops.conv, {"stride": (1,)}, popart_exception, "stride"),
        (ops.conv, {"stride": (1, 0)}, popart_exception, "positive"),
        (ops.conv, {"padding": (1, 1)}, popart_exception, "padding"),
        (ops.conv, {"dilation": (1, 1, 1)}, popart_exception, "dilation"),
        (ops.conv, {"groups": 0}, popart_exception, "groups"),
        (ops.conv, {"groups": 2}, popart_exception, "groups"),
        (ops.conv, {"pad_type": "same"}, ValueError, "pad_type"),
        (ops.conv, {"partials_types": ["double"]}, ValueError, "partials_types"),
        (ops.conv_transpose, {"pad_type": "same"}, ValueError, "pad_type"),
        (ops.conv_transpose, {"pad_type": "valid", "output_shape": (7, 7)}, popart_exception, "valid"),
        (ops.conv_transpose, {"output_shape": (7,)}, popart_exception, "output_shape"),
        (lambda t, w: ops.conv_transpose(t, w[:2]), {}, popart_exception, "4 channels"),
        (lambda t, w: ops.conv(t, w[0]), {}, popart_exception, "same rank"),
        (lambda t, w: ops.conv(t, np.ones(w.shape)), {}, TypeError, "weight"),
    ],
)
def test_bad_settings_are_refused(op, settings, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        op(*operands(), **settings)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (partial(ops.conv_transpose, padding=(4, 4, 4, 3)), (1, 4, -1, 0), "crops"),
        (partial(ops.conv, dilation=(1, 3)), (1, 4, 3, -1), "does not fit"),
    ],
)
def test_empty_results_build_but_do_not_compile(build, shape, message):
    with popxl.Ir().main_graph as graph:
        assert build(*operands()).shape == shape
    with pytest.raises(popart_exception, match=message):
        popxl.Session(graph.ir)


def test_no_gradient_flows_through_a_transpose():
    with popxl.Ir().main_graph as main, pytest.raises(popart_exception, match="No gradient reaches"):
        popxl.transforms.autodiff(main.ir.create_graph(ops.conv_transpose, *operands()))


def test_the_gradient_of_the_data_saves_only_the_weight():
    with popxl.Ir().main_graph as main:
        graph = main.ir.create_graph(ops.conv, *operands())
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    assert info.inputs == (graph.outputs[0], graph.inputs[1])


def test_hints_may_be_arrays_but_must_be_numbers():
    with popxl.Ir().main_graph as main:
        ops.conv(
            *operands(), available_memory_proportions=np.array([0.25, 0.5]), enable_conv_dithering=np.ones(2)
        )
        with pytest.raises(TypeError, match="must be a number"):
            ops.conv(*operands(), available_memory_proportions=["0.5"])
    assert main._pb_graph.getOps()[2].getConvOptions().availableMemoryProportions == [0.25, 0.5]


@pytest.mark.parametrize("types", [("float16", "float16"), ("float16", "float32"), ("float32", "float16")])
def test_each_gradient_has_the_type_of_its_operand(types):
    rng = np.random.default_rng(0)
    # Sums of these are exact in float32, but not in float16.
    x, weight, dy = (rng.integers(30, 40, shape) for shape in [(2, 3, 6, 6), (4, 3, 2, 2), (2, 4, 5, 5)])
    inputs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight)]
    expected = torch.autograd.grad(F.conv2d(*inputs), inputs, torch.tensor(dy / 16))
    found = gradients(ops.conv, [x.astype(types[0]), weight.astype(types[1])], [(dy / 16).astype(types[0])])
    for actual, wanted, dtype in zip(found, expected, types, strict=True):
        np.testing.assert_array_equal(actual, wanted.numpy().astype(dtype), strict=True)


def test_gradients_have_gradients():
    rng = np.random.default_rng(0)
    arrays = [small_integers(rng, *shape) for shape in [(2, 4, 7, 6), (6, 2, 3, 2), (2, 6, 3, 5)]]
    seeds = [small_integers(rng, *a.shape) for a in arrays[:2]]
    x, weight, dy = inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    first = torch.autograd.grad(
        F.conv2d(x, weight, stride=(2, 1), groups=2), (x, weight), dy, create_graph=True
    )
    expected = torch.autograd.grad(first, inputs, list(map(torch.tensor, seeds)))

    def backward(x, weight, dy):
        graph = popxl.gir().create_graph(lambda t, w: ops.conv(t, w, (2, 1), groups=2), x, weight)
        info = popxl.transforms.autodiff(graph)
        return ops.call(info.graph, dy, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x, weight)))

    for actual, wanted in zip(gradients(backward, arrays, seeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.numpy())
