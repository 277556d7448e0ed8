"""Which simulated device a script gets.

A *model* device warns when a model does not fit, and runs it anyway. A *hardware-like* device is made of whole chips
and refuses such a model. `IPUSIM_DEVICE` overrides every choice with a hardware-like device of that name.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ipusim
from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart.exceptions import errors_as, popart_exception

_CHIP_OF_VERSION = {"ipu1": "mk1", "ipu2": "mk2", "ipu21": "c600"}
_MODEL_TILES = 4


@dataclass(eq=False)
class DeviceInfo:
    device: "ipusim.Device"
    type: DeviceType
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    id: int = 0
    isAttached: bool = False

    @property
    def is_hardware_like(self) -> bool:
        return self.type in (DeviceType.Ipu, DeviceType.OfflineIpu)

    @property
    def numIpus(self) -> int:
        return self.device.num_ipus

    @property
    def tilesPerIPU(self) -> int:
        return self.device.tiles_per_ipu

    tilesPerIpu = tilesPerIPU

    @property
    def numWorkerContexts(self) -> int:
        return self.device.workers

    @property
    def ipuVersion(self) -> str:
        return next((version for version, chip in _CHIP_OF_VERSION.items() if chip == self.device.name), "ipu2")

    @property
    def version(self) -> str:
        return f"ipusim {self.device.name}"

    @property
    def driverIds(self) -> list[int]:
        return list(range(self.numIpus))

    def attach(self) -> bool:
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def named_device() -> str | None:
    """The device that the user wants every script to run on. Read on use, because scripts set it after import."""
    return os.environ.get("IPUSIM_DEVICE") or None


def choose_device(
    kind: DeviceType,
    num_ipus: int = 1,
    tiles_per_ipu: int | None = None,
    ipu_version: str = "ipu2",
    connection: DeviceConnectionType = DeviceConnectionType.Always,
) -> DeviceInfo:
    """The device for a script's request. `tiles_per_ipu=None` means whole chips."""
    if name := named_device():
        kind, tiles_per_ipu = (kind if kind is DeviceType.OfflineIpu else DeviceType.Ipu), None
    elif ipu_version.startswith("ipu:"):
        name, tiles_per_ipu = ipu_version.removeprefix("ipu:"), None
    elif not (name := _CHIP_OF_VERSION.get(ipu_version)):
        raise popart_exception(
            f"Unknown ipuVersion '{ipu_version}'. Choose from {', '.join(_CHIP_OF_VERSION)}, or ipu:<device file>."
        )
    with errors_as():
        device = ipusim.Device.load(name, num_ipus=num_ipus, tiles_per_ipu=tiles_per_ipu)
    attached = kind is not DeviceType.OfflineIpu and connection is DeviceConnectionType.Always
    return DeviceInfo(device, kind, connection, isAttached=attached)


def _device_from_options(
    kind: DeviceType, options: Mapping[str, Any], default_tiles: int | None, other_keys: tuple[str, ...]
) -> DeviceInfo:
    known = ("numIPUs", "tilesPerIPU", "ipuVersion", *other_keys)
    for key in options:
        if key not in known:
            raise popart_exception(f"Invalid device option '{key}'. Choose from {', '.join(known)}.")

    def count(key: str, default: int) -> int:
        text = str(options.get(key, default))
        if not text.isdecimal():
            raise popart_exception(f"The device option '{key}' must be a whole number, not {text!r}.")
        return int(text)

    connection = DeviceConnectionType.Never if kind is DeviceType.OfflineIpu else DeviceConnectionType.Always
    tiles = count("tilesPerIPU", 0) or default_tiles
    return choose_device(kind, count("numIPUs", 1), tiles, str(options.get("ipuVersion", "ipu2")), connection)


class DeviceManager:
    """Simulated devices are never busy, so nothing here waits, and sync patterns and criteria change nothing."""

    def createIpuModelDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _device_from_options(DeviceType.IpuModel, options or {}, _MODEL_TILES, ("compileIPUCode",))

    def createSimDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _device_from_options(DeviceType.Sim, options or {}, _MODEL_TILES, ())

    def createCpuDevice(self) -> DeviceInfo:
        return choose_device(DeviceType.Cpu, tiles_per_ipu=_MODEL_TILES)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _device_from_options(DeviceType.OfflineIpu, opts or {}, None, ("syncPattern", "gatewayMode"))

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return DeviceInfo(deviceInfo.device, DeviceType.OfflineIpu, DeviceConnectionType.Never)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        if numIpus < 1 or numIpus.bit_count() != 1:
            raise popart_exception(
                f"You have attempted to acquire {numIpus} IPUs. The number of IPUs requested must be a power of two"
            )
        return choose_device(DeviceType.Ipu, numIpus, tilesPerIpu or None, connection=connectionType)

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        device = choose_device(DeviceType.Ipu, connection=connectionType)
        device.id = id
        return device

    tryAcquireAvailableDevice = acquireAvailableDevice
    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        if not named_device() or deviceType is not DeviceType.Ipu:
            return []
        device = choose_device(DeviceType.Ipu, numIpus, connection=connectionType)
        device.detach()
        return [device]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Attaching never waits."""
