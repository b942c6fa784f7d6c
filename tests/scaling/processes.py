"""Starting Python with several host devices, or as several instances."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 900


def environment(devices=1, **more):
    return (
        os.environ
        | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
        | more
    )


def command(*arguments, instances=None):
    launcher = ["-m", "abele", "run", "--instances", instances] if instances else []
    return [sys.executable, *map(str, [*launcher, *arguments])]


def python(*arguments, devices=1, instances=None, succeeds=True, stdin="", **variables):
    """The finished process."""
    process = subprocess.run(
        command(*arguments, instances=instances),
        env=environment(devices, **variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (process.returncode == 0) == succeeds, process.stdout + process.stderr
    return process
