import os
import subprocess
import sys

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._compiler.program import Program
from popxl.extend import elementwise
from tests.harness import gradients, load, store

COMPILED, LOADED = "Starting compilation", "Loading serialized PopART executable"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    return tmp_path / "cache"


def train(weight=1.0, function=ops.negate, device="ipu_hw", **options):
    """The variable after two runs of `w += function(x)`, with `x` 3."""
    ir = popxl.Ir()
    vars(ir._pb_ir.getSessionOptions()).update(options)
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(weight)
        source, x = load(())
        w += function(x)
        sink = store(w)
    with popxl.Session(ir, device) as session:
        session.run({source: 3.0})
        session.weights_to_host()
        assert session.run({source: 3.0})[sink] == session.get_tensor_data(w)
    return session.get_tensor_data(w).item()


def test_a_hit_neither_traces_nor_compiles_and_uses_the_new_weights(cache, capfd, monkeypatch):
    assert train(1.0) == -5
    assert COMPILED in capfd.readouterr().err
    (path,) = cache.iterdir()
    monkeypatch.setenv("POPART_PRELOAD_POPEF", "full-preload")
    monkeypatch.setattr(Program, "lower", lambda self: pytest.fail("The program was traced."))
    assert train(10.0) == 4
    log = capfd.readouterr().err
    for fragment in (LOADED, "PopEF file inferred to have hash", "Performing preload", "Completed preload"):
        (line,) = (line for line in log.splitlines() if fragment in line)
        assert line.endswith(f" {path}")
    assert COMPILED not in log and path.suffix == ".popef"


def test_another_process_hits(cache):
    train()
    code = "from tests.popxl._compiler.test_cache import train; print(train(2.0))"
    path = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert done.stdout == "-4.0\n" and LOADED in done.stderr


def test_each_distinct_program_has_one_file(cache):
    for _ in range(2):
        assert train(function=lambda x: x * 2) == 13
        assert train(function=lambda x: x * 3) == 19
        assert train(function=lambda x: ops.clip(x, max=1.0)) == 3
        assert train(function=lambda x: ops.clip(x, max=2.0)) == 5
        assert train(function=lambda x: x * 2, engineOptions={"opt.x": "1"}) == 13
        assert len(list(cache.iterdir())) == 5


def test_a_custom_op_is_keyed_by_what_it_computes(cache, capfd):
    def scaling(factor):
        return elementwise("Scale", lambda x: x * factor)

    assert [train(function=scaling(factor)) for factor in (2, 3, 2)] == [13, 19, 13]
    assert capfd.readouterr().err.count(LOADED) == 1


def test_gradients_derived_by_jax_are_keyed_without_tracing(cache, monkeypatch):
    monkeypatch.setattr("popxl._devices.DeviceInfo.is_hardware", True)
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)

    def pooled():
        return gradients(lambda x: ops.average_pool(x, (2, 2)), [x], [np.ones((1, 1, 1, 1), np.float32)])[0]

    pooled()
    monkeypatch.setattr(Program, "lower", lambda self: pytest.fail("The program was traced."))
    np.testing.assert_array_equal(pooled(), np.full_like(x, 0.25))


def flipped(position):
    return lambda data: data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    # The bits are in the version, the checksum and the machine code.
    [lambda data: b"", lambda data: data[:-9], lambda data: data[::-1], *map(flipped, (8, 45, -2000))],
)
def test_a_damaged_file_is_replaced(cache, capfd, damage):
    train()
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    capfd.readouterr()
    assert train() == -5
    log = capfd.readouterr().err
    assert "Ignoring cache file because it does not contain" in log and LOADED not in log
    train()
    assert LOADED in capfd.readouterr().err


def test_files_are_known_by_their_contents(cache, capfd):
    train()
    (first,) = cache.iterdir()
    train(function=ops.relu)
    (second,) = set(cache.iterdir()) - {first}
    first.replace(second)
    capfd.readouterr()
    assert train() == -5
    assert COMPILED not in capfd.readouterr().err
    assert train(function=ops.relu) == 7
    assert "Cache file hash did not match the IR hash" in capfd.readouterr().err


def test_a_program_that_prints_is_compiled_each_time(cache, capfd):
    for _ in range(2):
        assert train(function=lambda x: ops.print_tensor(x, "seen")) == 7
        assert capfd.readouterr().err.count("seen") == 2


def test_the_cache_needs_hardware_and_a_path(cache):
    train(device="cpu"), train(cachePath=""), train(enableEngineCaching=False)
    assert not cache.exists()


def test_a_program_compiled_offline_is_a_hit_on_hardware(cache, capfd, monkeypatch):
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu2")
    train(device="cpu")
    monkeypatch.delenv("POPXL_OFFLINE_DEVICE")
    assert train() == -5
    log = capfd.readouterr().err
    assert (log.count(COMPILED), log.count(LOADED)) == (1, 1)


def test_an_unusable_folder_is_only_a_warning(cache, capfd):
    cache.touch()
    assert train() == -5
    assert "could not be saved" in capfd.readouterr().err
