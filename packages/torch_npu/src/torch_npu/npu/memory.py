"""How much memory the device's tensors hold. Nothing is cached, so reserved equals allocated."""

from torch_npu._device.memory import USAGE, Device, check_device

TOTAL_BYTES = 64 * 2**30


def memory_allocated(device: Device = None) -> int:
    """The bytes of live device storages, each counted once."""
    check_device(device)
    return USAGE.current


def max_memory_allocated(device: Device = None) -> int:
    """The peak of `memory_allocated`."""
    check_device(device)
    return USAGE.peak


def reset_peak_memory_stats(device: Device = None) -> None:
    """Lower the peak to what is allocated now."""
    USAGE.peak = memory_allocated(device)


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and total bytes of a 64 GiB chip. The total is not enforced."""
    return max(0, TOTAL_BYTES - memory_allocated(device)), TOTAL_BYTES


def memory_stats(device: Device = None) -> dict[str, int]:
    """The current and peak bytes, under the keys that torch uses for every accelerator."""
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    return {
        f"{kind}_bytes.all.{name}": figure
        for kind in ("active", "allocated", "reserved")
        for name, figure in figures.items()
    }


def empty_cache() -> None:
    """Do nothing, since freed memory goes straight back to the host."""
