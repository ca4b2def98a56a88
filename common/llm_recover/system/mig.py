"""The MIG devices of a GPU. NVML reports faults of the whole, and an engine sees only its part."""

from contextlib import suppress
from typing import Any


def devices_of(nvml: Any, gpu: Any) -> dict[str, Any]:
    """NVML's handle on each, by the name that `visible_gpus` gives it. Empty without MIG."""
    try:
        mode, _pending = nvml.nvmlDeviceGetMigMode(gpu)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return {}
    if mode != nvml.NVML_DEVICE_MIG_ENABLE:
        return {}
    devices = {}
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        # The slot is empty, or its device is another container's.
        with suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
            devices["GPU-" + nvml.nvmlDeviceGetUUID(handle).removeprefix("MIG-")] = handle
    return devices
