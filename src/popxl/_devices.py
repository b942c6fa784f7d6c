"""The device that a program names. Whatever it says, the program runs on JAX's devices."""

import enum
import re
from dataclasses import dataclass
from typing import Self

OFFLINE_VARIABLE = "POPXL_OFFLINE_DEVICE"
# The systems that a program can be compiled for without having one.
_OFFLINE_SYSTEM = re.compile(r"ipu:?\d+|(ipu|bow)-(pod|m?2000)\w*|c600", re.IGNORECASE)


class DeviceType(enum.Enum):
    Cpu = "cpu"
    IpuModel = "ipu_model"
    Ipu = "ipu_hw"
    OfflineIpu = "offline"
    Sim = "sim"


@dataclass(eq=False)
class DeviceInfo:
    type: DeviceType
    numIpus: int = 1
    id: int = 0
    isAttached: bool = False

    @property
    def is_hardware(self) -> bool:
        return self.type in (DeviceType.Ipu, DeviceType.OfflineIpu)

    def attach(self) -> bool:
        self.isAttached = True
        return True

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.detach()


def describe_device(kind: str, num_ipus: int = 1) -> DeviceInfo:
    """A detached device of the kind that a Session's `device_desc` names."""
    if kind == "cpu" and num_ipus > 1:
        raise ValueError(
            f"The device 'cpu' stands for one IPU, and {num_ipus} are needed. Name 'ipu_model' or 'ipu_hw' "
            "instead, which run on the same hardware."
        )
    if kind in ("cpu", "ipu_model", "ipu_hw"):
        return DeviceInfo(DeviceType(kind), num_ipus)
    if isinstance(kind, str) and _OFFLINE_SYSTEM.fullmatch(kind):
        return DeviceInfo(DeviceType.OfflineIpu, num_ipus)
    raise ValueError(
        "The device must be 'cpu', 'ipu_model', 'ipu_hw', the name of an IPU system or a popart.DeviceInfo, "
        f"not {kind!r}."
    )
