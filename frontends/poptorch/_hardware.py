"""Which simulated device a PopTorch model gets."""

import os

from popart.devices import DeviceInfo, choose_device, named_device
from popart.enums import DeviceType
from poptorch.enums import ConnectionType
from poptorch.errors import as_poptorch_errors
from poptorch.options import Options

_SMALL_MODEL_TILES = 4


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")


def device_for(options: Options, num_ipus: int) -> DeviceInfo:
    """Whole, hardware-like chips, unless the script or the environment asks for the IPU Model."""
    whole_model, small_model = _is_set("POPTORCH_IPU_MODEL"), _is_set("POPTORCH_SMALL_IPU_MODEL")
    if options.connection_type == ConnectionType.Never:
        return choose_device(DeviceType.OfflineIpu, num_ipus, ipu_version=f"ipu{options.ipu_version}")
    if options.use_model or whole_model or small_model:
        tiles = _SMALL_MODEL_TILES if small_model and not whole_model else None
        version = os.environ.get("POPTORCH_IPU_MODEL_VERSION") or "ipu2"
        return choose_device(DeviceType.IpuModel, num_ipus, tiles, version)
    return choose_device(DeviceType.Ipu, num_ipus, ipu_version=f"ipu{options.ipu_version}")


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True only if `IPUSIM_DEVICE` names a device."""
    return named_device() is not None


def ipuHardwareVersion() -> int:
    """1, 2 or 21 for the device that `IPUSIM_DEVICE` names, and 0 without one."""
    if not named_device():
        return 0
    with as_poptorch_errors():
        return int(choose_device(DeviceType.Ipu).ipuVersion.removeprefix("ipu"))
