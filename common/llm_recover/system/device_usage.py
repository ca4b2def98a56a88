"""How much of each GPU's memory is in use. NVML tells without a context, and in any container."""

import importlib
from contextlib import suppress

from llm_recover.errors import DeviceError
from llm_recover.system import mig


def used_by_device() -> dict[str, int]:
    """By the names that `visible_gpus` gives. A device that does not tell is left out."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError as missing:
        raise DeviceError("the `nvidia-ml-py` package is missing") from missing
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise DeviceError(f"NVML is unavailable: {error}") from error
    used = {}
    try:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                devices = mig.devices_of(nvml, gpu) or {nvml.nvmlDeviceGetUUID(gpu): gpu}
                for name, handle in devices.items():
                    used[name] = nvml.nvmlDeviceGetMemoryInfo(handle).used
    finally:
        nvml.nvmlShutdown()
    return used
