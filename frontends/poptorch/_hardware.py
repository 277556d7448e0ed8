"""Which simulated device a PopTorch model gets."""

import os

from popart.devices import DeviceInfo, choose_device, named_device
from popart.enums import DeviceType
from poptorch._logging import logger
from poptorch.enums import ConnectionType
from poptorch.errors import as_poptorch_errors, require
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
    if named_device():
        _check_reservation(num_ipus, options)
    return choose_device(DeviceType.Ipu, num_ipus, ipu_version=f"ipu{options.ipu_version}")


def _check_reservation(num_ipus: int, options: Options) -> None:
    """Hardware hands out IPUs in powers of two. The spare ones would idle, so they are not simulated."""
    if (reserved := 2 ** (num_ipus - 1).bit_length()) == num_ipus:
        return
    require(
        options.auto_round_num_ipus,
        f"The model specifies the use of {num_ipus} IPUs, however PopTorch must reserve a minimum of {reserved} in "
        "order to allow the model to run, because PopTorch must reserve a power of 2. Please reconfigure your model "
        "to use a different number of IPUs or set poptorch.Options().autoRoundNumIPUs(True).",
    )
    logger.warning("Reserving %d IPUs when the model specifies the use of only %d.", reserved, num_ipus)


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True only if `IPUSIM_DEVICE` names a device."""
    return named_device() is not None


def ipuHardwareVersion() -> int:
    """1, 2 or 21 for the device that `IPUSIM_DEVICE` names, and 0 without one."""
    if not named_device():
        return 0
    with as_poptorch_errors():
        return int(choose_device(DeviceType.Ipu).ipuVersion.removeprefix("ipu"))
