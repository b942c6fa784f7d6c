"""`abele devices`."""

import json

import jax

from abele.cli._common import Json, checked_kernel
from abele_kernels import available_kernels


def devices(as_json: Json = False) -> None:
    """Show the devices, and the kernel that multiplies by quantised weights."""
    kernel = checked_kernel()
    found = [{"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in jax.devices()]
    if as_json:
        print(json.dumps({"devices": found, "kernel": kernel, "cpu_kernels": available_kernels()}))
        return
    for device in found:
        print("Device {id}: {platform} ({kind})".format(**device))
    print(f"Kernel in use: {kernel}")
    print(f"Kernels that this CPU can run: {', '.join(available_kernels())} (ABELE_KERNEL chooses one)")
