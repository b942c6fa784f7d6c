"""How much more memory this process can take, and the refusal of what needs more."""

import ctypes
import gc
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from popxl.errors import poplar_runtime_error

_SWITCH = "ABELE_MEMORY_CHECK"
# Asking the system takes as long as filling a megabyte.
_WORTH_ASKING = 2**24
# For less than this, `return_freed_memory` only makes page faults.
WORTH_RETURNING = 2**25
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


class OutOfMemory(poplar_runtime_error, MemoryError):
    """It has the types of both a run and a NumPy array that fail for want of memory."""


def require_memory(size: int, what: str) -> None:
    """Raise `MemoryError`, with both sizes, unless this process can fill `size` more bytes.

    `what` is the subject of "... needs 3.2 GB of memory". Leave out mapped files, and zeros that are never
    written. Only Linux says what is available, so elsewhere nothing is refused.
    """
    if size >= _WORTH_ASKING and size > _least_room()[0]:
        gc.collect()
        require_room(size, *_least_room(), what)


def could_ever_fit(size: int) -> bool:
    """Whether there would be room for `size` bytes if this process first freed all that it has."""
    if size < _WORTH_ASKING:
        return True
    return size <= _least_room()[0] + _figures(_PROC / "self/status").get("VmData", 0) * 1024


@contextmanager
def explaining_failure(size: int, what: str) -> Iterator[None]:
    """Give both sizes if an allocation fails, as even one of untouched zeros does under a `ulimit`."""
    try:
        yield
    except (MemoryError, RuntimeError):
        require_memory(size, what)
        raise


def require_room(size: int, room: float, where: str, what: str) -> None:
    """Refuse `size` bytes if there is `room` for fewer."""
    if size > room and os.environ.get(_SWITCH) != "0":
        raise OutOfMemory(
            f"{what} needs {readable(size)} of memory, but {readable(max(room, 0))} is available {where}. "
            f"To try anyway, set {_SWITCH}=0."
        )


def return_freed_memory() -> None:
    """Otherwise glibc keeps what has been freed, and large arrays come on top of it."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


def readable(size: float) -> str:
    """A number of bytes in MB, GB or TB."""
    unit, name = (10**12, "TB") if size >= 10**12 else (10**9, "GB") if size >= 10**9 else (10**6, "MB")
    # A damaged header can claim more than a float holds.
    return f"{size / unit:,.2f} {name}" if size < 10**24 else "over 1,000,000,000,000 TB"


def _least_room() -> tuple[float, str]:
    return min(*_rooms_in_memory(), *_rooms_in_address_space())


def _rooms_in_memory() -> Iterator[tuple[float, str]]:
    machine = _figures(_PROC / "meminfo")
    swap = machine.get("SwapFree", 0) * 1024
    yield machine.get("MemAvailable", math.inf) * 1024 + swap, "on this machine"
    # The second version of control groups has one tree, with no controller's name.
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)$", _text(_PROC / "self/cgroup"), re.MULTILINE):
        for group in (Path(path), *Path(path).parents):
            yield _room_in_group(_CGROUPS / controller / group, swap), "under the control group's limit"


def _room_in_group(group: Path, swap: int) -> float:
    def left(limit: str, used: str) -> float:
        most = _text(group / f"memory.{limit}").strip()
        return int(most) - int(_text(group / f"memory.{used}") or 0) if most.isdigit() else math.inf

    room = min(
        left("max", "current") + min(swap, left("swap.max", "swap.current")),
        left("limit_in_bytes", "usage_in_bytes") + swap,
        left("memsw.limit_in_bytes", "memsw.usage_in_bytes"),
    )
    # What is used includes cached files, which the kernel gives up before it kills.
    stat = _figures(group / "memory.stat")
    caches = ("active_file", "inactive_file", "slab_reclaimable")
    return room + sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in caches)


def _rooms_in_address_space() -> Iterator[tuple[float, str]]:
    limits, used = _figures(_PROC / "self/limits"), _figures(_PROC / "self/status")
    for limit, usage, flag in (("Max address space", "VmSize", "-v"), ("Max data size", "VmData", "-d")):
        yield limits.get(limit, math.inf) - used.get(usage, 0) * 1024, f"under `ulimit {flag}`"


def _figures(path: Path) -> dict[str, int]:
    """The lines of a kernel's table that are a name and then a number."""
    lines = re.findall(r"^([A-Za-z_]+(?: [a-z]+)*):?[ \t]+(\d+)", _text(path), re.MULTILINE)
    return {name: int(number) for name, number in lines}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
