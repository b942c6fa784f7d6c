"""`abele devices`."""

import json

import jax

from abele.cli._common import Json, checked_kernel
from abele_kernels import available_kernels, kernel_name


def devices(as_json: Json = False) -> None:
    """Show the devices, and the kernel that multiplies by quantised weights."""
    checked_kernel()
    kernel, packed = kernel_name(), kernel_name(int4_group_sizes=())
    found = [{"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in jax.devices()]
    if as_json:
        kernels = {"kernel": kernel, "packed_kernel": packed, "cpu_kernels": available_kernels()}
        print(json.dumps({"devices": found, **kernels}))
        return
    for device in found:
        print("Device {id}: {platform} ({kind})".format(**device))
    others = (
        "" if packed == kernel else f" for the 4-bit weights of LinearGQ, and {packed} for packed formats"
    )
    print(f"Kernel in use: {kernel}{others}")
    print(f"Kernels that this CPU can run: {', '.join(available_kernels())} (ABELE_KERNEL chooses one)")
