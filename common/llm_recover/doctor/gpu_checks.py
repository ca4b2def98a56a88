"""Prints findings about the visible GPUs, one to a line.

It is a program of its own, since any call to the driver can hang.
"""

from collections.abc import Iterator

import msgspec

from llm_recover.doctor.findings import Finding, ok, problem, warning
from llm_recover.errors import DeviceError

_INSTALL = 'install the `cuda` extra: pip install ".[cuda]"'
_PROHIBITED_MODE = 2


def _check_cuda() -> Iterator[Finding]:
    try:
        from llm_recover.memory.cuda import CudaBackend, visible_gpus
    except DeviceError as error:
        yield problem("VMM", str(error), _INSTALL)
        return
    try:
        gpus = [CudaBackend(gpu) for gpu in visible_gpus()]
    except DeviceError as error:
        yield problem("VMM", str(error), "use a GPU and a driver with virtual memory management")
        return
    yield ok("VMM", "every GPU can share virtual memory by file descriptor")
    remedy = "run `nvidia-smi --compute-mode=DEFAULT`"
    if any(gpu.compute_mode == _PROHIBITED_MODE for gpu in gpus):
        yield problem("compute mode", "a GPU admits no process", remedy)
    elif any(gpu.admits_one_process for gpu in gpus):
        remedy += ", or set --recover-shadows 0"
        yield problem("compute mode", "a GPU admits one process", remedy, ("shadow", "snapshot"))
    else:
        yield ok("compute mode", "several processes can use each GPU")


def _check_nvml() -> Finding:
    unseen = "so GPU errors would go unseen"
    try:
        import pynvml as nvml
    except ImportError:
        return problem("NVML", "the `nvidia-ml-py` package is missing", _INSTALL)
    try:
        nvml.nvmlInit()
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        events = [nvml.nvmlDeviceGetSupportedEventTypes(handle) for handle in handles]
    except nvml.NVMLError as error:
        remedy = "in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES"
        return warning("NVML", f"it fails ({error}), {unseen}", remedy)
    if all(kinds & nvml.nvmlEventTypeXidCriticalError for kinds in events):
        return ok("NVML", "it reports XIDs")
    return warning("NVML", f"it reports no XIDs, {unseen}", "watch the node's kernel log for XIDs")


if __name__ == "__main__":
    for finding in [*_check_cuda(), _check_nvml()]:
        print(msgspec.json.encode(finding).decode())
