"""One process with several of XLA's host devices."""

import re

import pytest

from tests.scaling.processes import python


# These have a lane on each device, several, spare lanes, and groups that fall unevenly on the devices.
@pytest.mark.parametrize(("devices", "counts"), [(1, [3]), (2, [3, 6]), (4, [7, 8]), (8, [8, 12])])
def test_results_do_not_depend_on_the_devices(devices, counts):
    process = python("-m", "tests.scaling.checks", *counts, devices=devices)
    assert f"checked on {devices} devices" in process.stdout
    printed = re.findall(r"odd \(replica (\d+)\): (\d+)", process.stderr)
    assert printed == [(str(replica),) * 2 for replica in range(1, counts[0], 2)] * 2
