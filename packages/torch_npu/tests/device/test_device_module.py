import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_npu


def test_it_describes_one_device():
    assert torch.npu is torch_npu.npu
    assert (torch.npu.device_count(), torch.npu.current_device(), torch.npu.is_initialized()) == (1, 0, True)
    assert torch.npu.get_device_name(0).startswith("Ascend910B")


def test_it_is_available_unless_turned_off(monkeypatch):
    monkeypatch.delenv("ABELE_NPU_AVAILABLE", raising=False)
    assert torch.npu.is_available() is True
    monkeypatch.setenv("ABELE_NPU_AVAILABLE", "0")
    assert torch.npu.is_available() is False


@pytest.mark.parametrize(
    "use",
    [
        torch.npu.set_device,
        torch.npu.device,
        torch.npu.synchronize,
        torch.npu.Stream,
        torch.npu.current_stream,
        torch.npu.mem_get_info,
        torch.accelerator.synchronize,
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


def test_streams_nest_and_belong_to_a_thread():
    default, outer, inner = torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream(priority=-1)
    assert len({default.npu_stream, outer.npu_stream, inner.npu_stream}) == 3
    with torch.npu.stream(outer), ThreadPoolExecutor() as pool:
        with torch.npu.stream(inner), torch.npu.stream(None):
            assert torch.npu.current_stream() == inner
            torch.ones(1).npu().record_stream(inner)
        assert torch.accelerator.current_stream() == outer
        assert pool.submit(torch.npu.current_stream).result() == default
    assert torch.npu.current_stream() == default
    assert default.device == torch.device("npu:0")


def test_events_time_only_when_both_were_recorded_with_timing():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    assert torch.npu.current_stream().record_event(start) is start
    for other in (end, torch.npu.current_stream().record_event()):
        with pytest.raises(RuntimeError, match="both events"):
            start.elapsed_time(other)
    end.record()
    assert start.elapsed_time(end) > 0


def test_memory_counts_each_live_storage_once():
    gc.collect()
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    x = torch.ones(1000, device="npu")
    views = [x[1:], x.view(torch.int8), x.detach(), x.add_(1), x.expand(2, 1000), x.view(10, 100).diagonal()]
    assert torch.npu.memory_allocated() - before == 4000
    x.resize_(2000)
    del x
    assert torch.npu.memory_stats()["allocated_bytes.all.current"] - before == 8000
    del views
    assert (torch.npu.memory_reserved(), torch.npu.max_memory_allocated()) == (before, before + 8000)
    assert torch.npu.mem_get_info() == (2**36 - before, 2**36)
    torch.accelerator.empty_cache()


def test_pinning_gives_a_host_copy():
    x = torch.arange(4)
    pinned = x.pin_memory()
    assert (pinned.is_cpu, pinned.is_pinned(), x.is_pinned()) == (True, True, False)
    assert pinned.data_ptr() != x.data_ptr()
    assert torch.equal(torch.cat(list(torch.utils.data.DataLoader(x, pin_memory=True))), x)


def test_autocast_lowers_products_and_nothing_else():
    layer, x = torch.nn.Linear(4, 4).npu(), torch.ones(1, 2, 4, device="npu")
    with torch.npu.amp.autocast():
        results = [
            layer(x),
            x @ x.mT,
            torch.conv1d(x, x),
            torch.nn.functional.scaled_dot_product_attention(x, x, x),
        ]
        others = [x + x, x.softmax(1), x.cpu() @ x.cpu().mT, torch_npu.npu_swiglu(x)]
    with torch.autocast("cpu"):
        others.append(x @ x.mT)
    results[0].sum().backward()
    assert {t.dtype for t in results} == {torch.float16}
    assert {t.dtype for t in [*others, layer.weight.grad]} == {torch.float32}


def test_options_and_versions(monkeypatch):
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") is None
    for value, reported in ((1, b"enable"), (None, b"disable")):
        monkeypatch.setattr(torch.npu.config, "allow_internal_format", value, raising=False)
        assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == reported
    versions = ["8.3.RC1", "9.0", torch_npu.utils.get_cann_version(), "9.0.1", "10.0.0"]
    assert [*map(torch.npu.utils._is_gte_cann_version, versions)] == [True, True, True, False, False]
