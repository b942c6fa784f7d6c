"""What a program needs of the host's memory and of each device's, checked before any is taken.

Each figure is a lower bound, so that what is refused would not have fitted.
"""

import math
from collections.abc import Iterable

import jax

from abele_kernels.backends import current_backend
from popxl._compiler.program import Program
from popxl._host_data import bytes_filled_by_copy, is_aligned
from popxl._ir.slots import ConstantData, OutputData, RemoteData, Slot
from popxl._ir.tensor import Tensor
from popxl._memory import could_ever_fit, readable, require_memory, require_room
from popxl._runtime import layout


def require_before_compiling(program: Program) -> None:
    """Refuse at once what would not fit even if the process freed all that it has."""
    on_host = program.updated if _devices_use_host_memory() else program.on_host
    parts = {
        "variables and remote buffers": sum(_local_bytes(program, key) for key in on_host),
        "outputs": sum(_local_bytes(program, slot) for slot in program.outputs),
    }
    if not could_ever_fit(sum(parts.values())):
        require_memory(sum(parts.values()), _subject(program, parts))


def require_before_uploading(program: Program, temporaries: int) -> None:
    """Refuse unless there is room now for the state and for a run, with `temporaries` on each device."""
    outputs = sum(_local_bytes(program, slot) for slot in program.outputs)
    if _devices_use_host_memory():
        held = sum(_copied_bytes(program, key) for key in program.fixed)
        state, working = program.updated, temporaries * len(program.spread.local_lanes)
    else:
        _require_on_devices(program, temporaries)
        held, state, working = 0, [key for key in program.updated if key in program.on_host], 0
    staged, peak = _staged_bytes(program), 0
    for key in state:
        held += _local_bytes(program, key)
        peak = max(peak, held + staged.get(key, 0))
    parts = {"variables and remote buffers": held, "outputs": outputs, "temporaries": working}
    if peak > sum(parts.values()):
        parts = {"variables and remote buffers, while they are uploaded": peak}
    require_memory(sum(parts.values()), _subject(program, parts))


def require_before_replacing(program: Program, buffers: Iterable[Tensor | Slot]) -> None:
    """Refuse unless there is room to lay each of the remote `buffers` out again, beside its old contents."""
    largest = max((_device_bytes(program, buffer) for buffer in buffers), default=0)
    require_memory(largest, "Uploading to the largest remote buffer")


def _require_on_devices(program: Program, temporaries: int) -> None:
    state = [key for key in (*program.fixed, *program.updated) if key not in program.on_host]
    parts = {
        "variables and remote buffers": sum(_device_bytes(program, key) for key in state),
        "streams": sum(_device_bytes(program, slot) for slot in (*program.inputs, *program.outputs)),
        "temporaries": temporaries,
    }
    for device in program.spread.local_lanes:
        device = device or jax.device_put(0).device
        stats = device.memory_stats() or {}
        room = (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)
        require_room(sum(parts.values()), room, f"on {device}", _subject(program, parts))


def _devices_use_host_memory() -> bool:
    return current_backend().uses_host_memory


def _has_shared_storage(program: Program, key: Tensor | Slot) -> bool:
    """Such a value may be there already, or take its pages as it goes, so it is checked when it is placed."""
    return isinstance(key, Tensor) and program.residents[key]._storage is not None


def _device_bytes(program: Program, key: Tensor | Slot) -> int:
    if _has_shared_storage(program, key):
        return 0
    if isinstance(key, OutputData):
        lane = program.transfers * math.prod(key.stream.shape) * key.stream.dtype.on_device.itemsize
        return lane * program.spread.fold
    whole = program.array_type(key)
    devices = 1 if key in program.shared else len(program.spread.lanes)
    return math.prod(whole.shape) * whole.dtype.itemsize // devices


def _local_bytes(program: Program, key: Tensor | Slot) -> int:
    return _device_bytes(program, key) * len(program.spread.local_lanes)


def _copied_bytes(program: Program, key: Tensor | ConstantData) -> int:
    """What the CPU takes for a value that no run modifies, which is nothing if it can share the host's."""
    if isinstance(key, ConstantData) or _has_shared_storage(program, key):
        return 0
    variable, total = program.residents[key], 0
    for replicas in [[0]] if key in program.shared else program.spread.local_lanes.values():
        rows = layout.in_place(variable, replicas)
        if rows is None:
            total += _device_bytes(program, key)
        elif not variable._is_lent:
            total += bytes_filled_by_copy(rows)
        elif not is_aligned(rows):
            total += rows.nbytes
    return total


def _staged_bytes(program: Program) -> dict[Tensor | Slot, int]:
    """What is laid out for one device at a time, and freed once the device has copied it."""
    replicas = next(iter(program.spread.local_lanes.values()))
    staged: dict[Tensor | Slot, int] = {
        key: _device_bytes(program, key)
        for key in program.updated
        if isinstance(key, Tensor)
        and not _has_shared_storage(program, key)
        and layout.in_place(program.residents[key], replicas) is None
    }
    for variable in program.variables:
        if variable._resident is None and variable._remote is not None:
            slot = RemoteData(variable._remote.buffer)
            staged[slot] = staged.get(slot, 0) + _device_bytes(program, slot) // slot.buffer.entries
    return staged


def _subject(program: Program, parts: dict[str, int]) -> str:
    # Less than this shows as 0.00 MB.
    sizes = [f"{readable(size)} of {name}" for name, size in parts.items() if size >= 5000]
    replicas = f" for {program.replicas} replicas" if program.replicas > 1 else ""
    return f"The program{replicas} ({'; '.join(sizes)})"
