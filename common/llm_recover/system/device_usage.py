"""The devices that NVML lists, and their memory in use. It needs no context, in any container.

A device is a whole GPU, or a MIG device of one. Each has the name that `visible_gpus` gives it.
"""

import importlib
from contextlib import suppress
from types import ModuleType

from llm_recover.errors import DeviceError


def used_by_device() -> dict[str, int]:
    """In bytes. A device for which NVML reports an error is left out."""
    return _memory_by_device("used")


def free_by_device() -> dict[str, int]:
    return _memory_by_device("free")


def _memory_by_device(figure: str) -> dict[str, int]:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError as missing:
        raise DeviceError("the `nvidia-ml-py` package is missing") from missing
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise DeviceError(f"NVML is unavailable: {error}") from error
    found = {}
    try:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                devices = mig_devices_of(nvml, gpu) or {nvml.nvmlDeviceGetUUID(gpu): gpu}
                for name, handle in devices.items():
                    found[name] = getattr(nvml.nvmlDeviceGetMemoryInfo(handle), figure)
    finally:
        nvml.nvmlShutdown()
    return found


def mig_devices_of(nvml: ModuleType, gpu: object) -> dict[str, object]:
    """NVML's handle on each MIG device of the GPU, by name. Empty without MIG."""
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
