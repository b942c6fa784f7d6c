import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from helpers import npu


def matrix():
    return torch.arange(12.0).view(3, 4) - 5


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.npu(),
        lambda x: x.npu(0),
        lambda x: x.to("npu"),
        lambda x: x.to(torch.device("npu:0"), non_blocking=True),
        lambda x: torch.tensor(x.tolist(), device="npu"),
        lambda x: torch.empty(3, 4, device="npu").copy_(x),
    ],
)
def test_moving_copies(move):
    host = matrix()
    moved = move(host)
    assert (moved.device, moved.is_npu, host.is_npu) == (torch.device("npu:0"), True, False)
    assert moved.npu() is moved
    host.zero_()
    moved.cpu().zero_()
    assert torch.equal(moved.cpu(), matrix())


@pytest.mark.parametrize("shape", [(3, 4), (4, 1), (1, 4), (2, 3, 4)])
def test_transposed_strides_survive_moves(shape):
    view = torch.zeros(shape, dtype=torch.int32).mT
    assert view.npu().stride() == view.npu().clone().stride() == view.npu().cpu().stride() == view.stride()


EXPRESSIONS = {
    "scalars": lambda x: (
        2 - x * 3 + torch.tensor(1),
        x % 2,
        2**x,
        x // 2,
        x.to(torch.int8) % 3,
        x.int() & 5,
    ),
    "products": lambda x: (x @ x.T, torch.einsum("ij,kj->ki", x, x), functional.linear(x, x, x[:, 0])),
    "reductions": lambda x: (x.sum(0), x.mean(), *x.max(1), x.cumsum(1), x.abs().unique()),
    "views": lambda x: (
        x.T.reshape(-1),
        x[1:, ::2],
        x.unfold(1, 2, 1),
        x.view(torch.int32),
        x[0].expand(2, 4),
    ),
    "indexing": lambda x: (x[x > 0], x[[2, 0]], x[torch.tensor([1])], x.gather(1, x.argsort(1))),
    "joins": lambda x: (torch.cat([x, x]), torch.stack([x, -x], 1), torch.where(x > 0, x, 0)),
    "casts": lambda x: (x.half(), x.bfloat16() / 3, x.bool(), x.long()),
    "complex": lambda x: (torch.complex(x, x).conj() * 2, torch.complex(x, x).conj().imag),
    "empty": lambda x: (x[:0] + 1, x[:, :0] @ x[:0]),
    "layers": lambda x: (
        functional.layer_norm(x, (4,)),
        functional.conv1d(x[None], x[None, :, :2]),
        functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    ),
    "factories": lambda x: (
        torch.zeros(2, device=x.device),
        torch.arange(5, device=x.device),
        torch.eye(3, device=x.device),
        torch.linspace(0, 1, 5, device=x.device),
        torch.full_like(x, 7),
        x.new_tensor([1, 2]),
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_ordinary_ops_agree_with_the_host(name):
    results = EXPRESSIONS[name](matrix().npu())
    assert all(result.is_npu for result in results)
    torch.testing.assert_close([result.cpu() for result in results], EXPRESSIONS[name](matrix()))


@pytest.mark.parametrize("like", [torch.zeros_like, torch.ones_like, torch.empty_like, torch.rand_like])
def test_a_like_factory_can_change_the_device(like):
    assert like(matrix().npu(), device="cpu").is_cpu
    assert like(matrix(), device="npu").is_npu


def test_writes_reach_every_view():
    x = torch.zeros(2, 3, device="npu")
    column = x.T[1]
    assert column.add_(2) is column
    x[0] += 1
    x[x == 0] = -1
    assert (x.tolist(), column.tolist()) == ([[1, 3, 1], [-1, 2, -1]], [3, 2])


def test_views_follow_a_resized_output():
    out = torch.zeros(2, device="npu")
    view = out[:2]
    assert torch.cumsum(torch.ones(100, device="npu"), 0, out=out.resize_(0)) is out
    assert (out.tolist(), view.tolist()) == (list(range(1, 101)), [1, 2])


def test_a_view_in_inference_mode():
    x = npu([[1, 2], [3, 4]])
    with torch.inference_mode():
        assert (x[1] + 1).tolist() == [4, 5]


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.Tensor.add_,
        torch.equal,
        functional.linear,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.where(a > 0, b, b),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: functional.conv1d(a[None], b[None]),
        lambda a, b: functional.layer_norm(a, (4,), b[0]),
        lambda a, b: functional.embedding(a.long() % 3, b),
    ],
)
def test_mixing_host_and_device_fails(mix):
    for pair in [(matrix(), matrix().npu()), (matrix().npu(), matrix())]:
        with pytest.raises(RuntimeError, match="same device"):
            mix(*pair)


def test_reading_values():
    x = npu([1.5, 2.0])
    assert (x[0].item(), f"{x[0]:.2f}", repr(x)) == (1.5, "1.50", "tensor([1.5000, 2.0000], device='npu:0')")
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
            convert(x)


def test_saving_and_copying_keep_values_devices_and_sharing():
    x = matrix().npu()
    file = io.BytesIO()
    torch.save([x, x[1]], file)
    for whole, row in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy([x, x[1]])):
        torch.testing.assert_close(whole, x)
        row.zero_()
        assert not whole[1].any()
        assert x[1].any()
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], matrix())
    torch.testing.assert_close(safetensors.torch.load(safetensors.torch.save({"x": x}))["x"], matrix())


def test_sparse_tensors_are_refused():
    x = matrix().npu()
    with pytest.raises(RuntimeError, match="only dense"):
        x.to_sparse()
