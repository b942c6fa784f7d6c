"""Asking for devices. Every request succeeds, and every device stands for JAX's default one."""

import enum
from collections.abc import Mapping
from typing import Any

from popxl._devices import DeviceInfo, DeviceType

SyncPattern = enum.Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
DeviceConnectionType = enum.Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = enum.Enum("DeviceSelectionCriterion", "First Random")


class DeviceManager:
    """Makes the devices that a Session accepts in place of a name."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return DeviceInfo(DeviceType.IpuModel, int(options.get("numIPUs", 1)))

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, numIpus, isAttached=connectionType is DeviceConnectionType.Always)

    def enumerateDevices(
        self, pattern: SyncPattern = SyncPattern.Full, numIpus: int = 1, **_: Any
    ) -> list[DeviceInfo]:
        return [DeviceInfo(DeviceType.Ipu, numIpus)]

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """Attaching never waits, so the timeout has no effect."""
