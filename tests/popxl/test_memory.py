"""Refusing what cannot fit, on machines that are described by files of our own, and under a real cap."""

import gc
import sys
import weakref
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import popxl
from popxl import _memory, ops
from popxl._compiler.program import Program
from popxl._runtime import footprint
from popxl.extend import require_memory
from tests.harness import load, run, store
from tests.scaling.processes import python

MB = 10**6
on_the_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The sizes are those of the CPU.")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets the megabytes that are available, and any other files of the kernel's."""

    def describe(available, swap=0, **files):
        files["proc/meminfo"] = f"MemAvailable: {available * MB // 1024} kB\nSwapFree: {swap * MB // 1024} kB"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path / "groups")
    # With the whole suite loaded, a collection takes longer than any of these tests.
    monkeypatch.setattr(gc, "collect", lambda: 0)
    return describe


NESTED = {
    "proc/self/cgroup": "0::/pod/job",
    "groups/pod/job/memory.max": "max",
    "groups/pod/memory.max": 500 * MB,
    "groups/pod/memory.current": 450 * MB,
    "groups/pod/memory.stat": f"anon {250 * MB}\nactive_file {120 * MB}\ninactive_file {80 * MB}",
}
# A container sees its own group as the root, under the host's name for it.
CONTAINER = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/1f",
    "groups/memory/memory.limit_in_bytes": 500 * MB,
    "groups/memory/memory.usage_in_bytes": 400 * MB,
    "groups/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MB}",
}
CAPPED = {
    "proc/self/limits": f"Max data size  unlimited  unlimited\nMax address space  {1324 * MB}  unlimited",
    "proc/self/status": "VmSize:\t 1000000 kB\nVmData:\t 20 kB",
}


@pytest.mark.parametrize(
    ("swap", "files", "room", "where"),
    [
        (0, {}, 800, "on this machine"),
        (64, {}, 864, "on this machine"),
        (0, NESTED, 250, "under the control group"),
        (64, NESTED, 314, "under the control group"),
        (64, NESTED | {"groups/pod/memory.swap.max": 0}, 250, "under the control group"),
        (0, CONTAINER, 150, "under the control group"),
        (64, CAPPED, 300, "under `ulimit -v`"),
    ],
)
def test_what_is_available(machine, swap, files, room, where):
    machine(800, swap, **files)
    require_memory((room - 1) * MB, "It")
    with pytest.raises(
        MemoryError, match=f"It needs 2.50 TB of memory, but {room}.00 MB is available {where}"
    ):
        require_memory(25 * 10**11, "It")


def test_nothing_is_refused_if_the_system_does_not_say_or_the_check_is_off(machine, monkeypatch):
    require_memory(10**15, "It")
    machine(1)
    with pytest.raises(MemoryError, match="ABELE_MEMORY_CHECK=0"):
        require_memory(10**15, "It")
    monkeypatch.setenv("ABELE_MEMORY_CHECK", "0")
    require_memory(10**15, "It")


def on_each_replica(ir):
    ir.replication_factor = 1000
    ops.add_(popxl.variable(np.ones(MB, np.float32)), popxl.constant(1.0))


def in_a_buffer(ir):
    store(ops.remote_load(popxl.remote_buffer((1000,), popxl.float32, MB), 0))


def in_the_outputs(ir):
    ir.num_host_transfers = MB
    store(ops.init((1000,), popxl.float32))


@on_the_cpu
@pytest.mark.parametrize("build", [on_each_replica, in_a_buffer, in_the_outputs])
def test_a_program_is_refused_before_it_is_traced(ir, machine, monkeypatch, build):
    machine(100)
    build(ir)
    monkeypatch.setattr(Program, "lower", lambda self: pytest.fail("The program was traced."))
    with pytest.raises(MemoryError, match=r"needs 4\.00 GB of memory, but 100\.00 MB is available"):
        popxl.Session(ir, "ipu_model")


@on_the_cpu
def test_temporaries_count_when_attaching_also_from_the_cache(ir, machine, monkeypatch, tmp_path):
    machine(100)
    options = ir._pb_ir.getSessionOptions()
    options.enableEngineCaching, options.cachePath = True, str(tmp_path / "cache")
    _, x = load((10_000, 4))
    square = ops.tanh(x @ x.T)
    store((square @ square) @ x)
    for session in popxl.Session(ir, "ipu_hw"), popxl.Session(ir, "ipu_hw"):
        with pytest.raises(MemoryError, match=r"[48]00\.\d\d MB of temporaries"):
            session.__enter__()
        assert not session.is_attached


@on_the_cpu
def test_what_takes_no_memory_is_not_refused(ir, machine, tmp_path):
    machine(20)
    np.memmap(tmp_path / "w", np.float32, "w+", shape=10 * MB)[-1] = 7
    mapped = popxl.variable(np.memmap(tmp_path / "w", np.float32, "r"))
    zeros = popxl.variable(np.zeros(10 * MB, np.float32))
    popxl.remote_buffer((MB,), popxl.float32, MB)
    sink = store(mapped[-1] + zeros[0])
    assert run(ir)[0][sink] == 7


def test_copies_of_data_are_refused(ir, machine):
    machine(20)
    with pytest.raises(MemoryError, match=r"needs 4\.00 TB"):
        popxl.variable(np.broadcast_to(1.0, (MB, MB)))
    with pytest.raises(MemoryError, match=r"needs 24\.00 MB"):
        popxl.constant(np.ones(6 * MB, np.float32))


@on_the_cpu
def test_a_refused_upload_or_run_loses_nothing(ir, machine):
    count = popxl.variable(0)
    with popxl.in_sequence():
        count += 1
        source, x = load((6 * MB,))
        store(ops.remote_load(popxl.remote_buffer((), popxl.float32, 6 * MB), 0) + x[0])
    unaligned = np.zeros(24 * MB + 1, np.uint8)[1:].view(np.float32)
    with popxl.Session(ir) as session:
        machine(20)
        with pytest.raises(MemoryError, match=r"inputs needs 24\.00 MB"):
            session.run({source: unaligned})
        machine(100)
        session.run({source: unaligned})
        machine(20)
        with pytest.raises(MemoryError, match=r"remote buffer needs 24\.00 MB"):
            session.weights_from_host()
    assert session.get_tensor_data(count) == 1


def test_a_device_with_its_own_memory_holds_even_what_is_never_modified(ir, monkeypatch):
    store(popxl.variable(np.zeros(10 * MB, np.float32))[0])
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 50 * MB, "bytes_in_use": 5 * MB})
    program = Program(ir)
    monkeypatch.setattr(footprint, "_devices_use_host_memory", lambda: False)
    monkeypatch.setattr(jax, "device_put", lambda _: SimpleNamespace(device=device))
    footprint.require_before_uploading(program, 4 * MB)
    with pytest.raises(MemoryError, match=r"needs 46\.00 MB of memory, but 45\.00 MB is available on"):
        footprint.require_before_uploading(program, 6 * MB)


def test_large_programs_that_were_dropped_do_not_pile_up():
    made = []
    for _ in range(2):
        ir = popxl.Ir()
        with ir.main_graph:
            store(popxl.variable(np.zeros(20 * MB, np.float32))[0])
        popxl.Session(ir)
        made.append(weakref.ref(ir))
    assert made[0]() is None


UNDER_A_CAP = """
import resource, jax, popxl
jax.numpy.ones(2).block_until_ready()
used = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmData" in line)
resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + 3 * 10**9,) * 2)
for entries in 10**6, 400_000, 10:
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((1000,), popxl.float32, entries)
        popxl.ops.remote_store(buffer, 0, popxl.ops.init((1000,), popxl.float32))
    try:
        with popxl.Session(ir) as session:
            print(session.run())
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says what is available.")
def test_under_a_real_cap():
    # The second fits, but not beside the zeros that it is copied from.
    first, second, third = python("-c", UNDER_A_CAP).stdout.splitlines()
    assert "needs 4.00 GB" in first and "needs 1.60 GB" in second and third == "{}"
    assert all("is available under `ulimit -d`" in message for message in (first, second))
