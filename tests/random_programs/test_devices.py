"""The number of devices changes no result. JAX fixes that number when it starts, hence another process."""

import os
import subprocess
import sys


def test_replicas_spread_over_devices_agree_with_the_interpreter(pytestconfig):
    arguments = ["--programs", "30", "--seed", "1", "--checks", "state", "--replicas", "6"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.random_programs.campaign", *arguments],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Devices: 3" in result.stdout
