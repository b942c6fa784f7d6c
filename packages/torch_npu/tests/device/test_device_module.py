import pytest
import torch

import torch_npu


def test_it_describes_one_device():
    assert torch.npu is torch_npu.npu
    assert (torch.npu.device_count(), torch.npu.current_device(), torch.npu.is_initialized()) == (1, 0, True)
    assert torch.npu.get_device_name(0).startswith("Ascend910B")


def test_it_is_available_only_on_request(monkeypatch):
    monkeypatch.delenv("ABELE_NPU_AVAILABLE", raising=False)
    assert torch.npu.is_available() is False
    monkeypatch.setenv("ABELE_NPU_AVAILABLE", "1")
    assert torch.npu.is_available() is True


@pytest.mark.parametrize(
    "use",
    [
        torch.npu.set_device,
        torch.npu.device,
        torch.npu.synchronize,
        torch.npu.get_device_name,
        torch.ones(1).npu,
        torch.ones(1).npu().to,
        lambda device: torch.zeros(1, device=device),
        lambda device: torch.tensor([1], device=device),
    ],
)
def test_only_device_zero_exists(use):
    for device in (0, "npu", "npu:0", torch.device("npu", 0)):
        use(device)
    for device in (1, "npu:1"):
        with pytest.raises(RuntimeError, match="npu:1"):
            use(device)


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.npu.manual_seed, torch.npu.manual_seed_all])
def test_seeding_repeats_the_stream(seed):
    seed(5)
    first, second = torch.rand(4, device="npu"), torch.rand(4, device="npu")
    seed(5)
    assert torch.equal(torch.rand(4, device="npu"), first)
    assert not torch.equal(first, second)


def test_the_stream_is_apart_from_the_hosts():
    host_state = torch.get_rng_state()
    torch.npu.manual_seed(1)
    torch.randn(4, device="npu")
    assert torch.equal(torch.get_rng_state(), host_state)


def test_fork_rng_restores_the_stream():
    with torch.random.fork_rng(device_type="npu"):
        inside = torch.rand(4, device="npu")
    assert torch.equal(torch.rand(4, device="npu"), inside)
