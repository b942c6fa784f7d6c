"""The device that a program names. Whatever it says, the program runs on JAX's default device."""

import enum
from dataclasses import dataclass
from typing import Self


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
    if kind not in ("cpu", "ipu_model", "ipu_hw"):
        raise ValueError(
            f"The device must be 'cpu', 'ipu_model', 'ipu_hw' or a popart.DeviceInfo, not {kind!r}."
        )
    return DeviceInfo(DeviceType(kind), num_ipus)
