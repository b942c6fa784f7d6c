"""Abele without what only Linux has, as on macOS."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import ctypes, mmap, os, pathlib, sys
import jax, numpy as np, scipy.special, tokenizers

jax.devices()
sys.platform = "darwin"
LINUX = ("sched_", "SCHED_", "posix_fa", "POSIX_FA", "O_TMPFILE", "O_DIRECT", "memfd", "pidfd", "eventfd",
         "pipe2", "fdatasync", "MADV_HUGE", "MADV_DONTFORK", "MAP_POPULATE", "MAP_STACK")
for module in os, mmap:
    for name in dir(module):
        if name.startswith(LINUX):
            delattr(module, name)

find = ctypes.CDLL.__getitem__
def without_glibc(library, name):
    if name in ("malloc_trim", "mallopt", "prctl", "getauxval"):
        raise AttributeError(name)
    return find(library, name)
ctypes.CDLL.__getitem__ = without_glibc

def without_kernel_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])
sys.addaudithook(without_kernel_files)

import abele, popxl
from popxl import ops

ir, size = popxl.Ir(), 2**24 + 1
with ir.main_graph, popxl.in_sequence():
    trained = popxl.variable(np.ones(size, np.float32))
    shared = popxl.SharedStorage.empty((size,), popxl.float32)
    ops.add_(popxl.variable(shared), ops.add_(trained, popxl.constant(1.0)))
with popxl.Session(ir) as session:
    session.run()
print(session.get_tensor_data(trained)[-1], shared.read()[-1])
print(abele.load(sys.argv[1]).generate("Hi", max_tokens=2, ignore_eos=True).tokens)
"""


def test_a_large_program_and_a_model_run(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    model = Path(__file__).parent / "stored/model-1"
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, model], text=True) == "2.0 2.0\n2\n"
