"""GPU memory through the CUDA driver's virtual memory API."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llm_recover.errors import DeviceError, OutOfMemoryError
from llm_recover.memory.backend import Access, Handle

try:
    from cuda.bindings import driver
except ImportError as missing:
    raise DeviceError("GPU memory needs the `cuda-bindings` package") from missing

_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ATTRIBUTE = driver.CUdevice_attribute


def _call(name: str, *arguments: object) -> Any:
    """The driver function's first result, if it has one. The bindings have no types."""
    try:
        status, *results = getattr(driver, name)(*arguments)
    except RuntimeError as error:  # how the bindings report a missing driver
        raise DeviceError(f"{name} failed: {error}") from error
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{name} failed: the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{name} failed: {status.name}")
    return results[0] if results else None


def visible_gpus() -> list[str]:
    """UUIDs by this process's ordinals. Only the UUIDs mean the same in another process."""
    _call("cuInit", 0)
    names = []
    for ordinal in range(_call("cuDeviceGetCount")):
        device = _call("cuDeviceGet", ordinal)
        raw_uuid = bytes(_call("cuDeviceGetUuid", device).bytes)
        names.append(f"GPU-{uuid.UUID(bytes=raw_uuid)}")
    return names


class CudaBackend:
    """Creates no context until `zero`, `copy` or `synchronize`, so GMS never pays for one."""

    def __init__(self, device: str) -> None:
        gpus = visible_gpus()
        if device not in gpus:
            raise DeviceError(
                f"{device} is not among the GPUs that this process sees ({', '.join(gpus)}); "
                "check CUDA_VISIBLE_DEVICES"
            )
        self.device = device
        self._ordinal = gpus.index(device)
        self._device = _call("cuDeviceGet", self._ordinal)
        self._context: object | None = None
        if not (
            self._has(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
            and self._has(
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            )
        ):
            raise DeviceError(f"{device} cannot share virtual memory by file descriptor")
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _FD
        # Without this a network card cannot read the pages, as KV connectors have it do.
        self._properties.allocFlags.gpuDirectRDMACapable = int(
            self._has(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
        )
        self._locate(self._properties.location)
        self.granularity: int = _call(
            "cuMemGetAllocationGranularity",
            self._properties,
            driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )

    @property
    def compute_mode(self) -> int:
        mode = _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
        return int(_call("cuDeviceGetAttribute", mode, self._device))

    @property
    def admits_one_process(self) -> bool:
        """Under MPS the one process is its server, which any number of clients share."""
        if self.compute_mode != int(driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS):
            return False
        return not self._has(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MPS_ENABLED)

    def create(self, size: int) -> Handle:
        return Handle(int(_call("cuMemCreate", size, self._properties, 0)))

    def export_fd(self, handle: Handle) -> int:
        descriptor = int(_call("cuMemExportToShareableHandle", handle, _FD, 0))
        os.set_inheritable(descriptor, False)  # a child that held it would pin the memory
        return descriptor

    def import_fd(self, descriptor: int) -> Handle:
        return Handle(int(_call("cuMemImportFromShareableHandle", descriptor, _FD)))

    def release(self, handle: Handle) -> None:
        _call("cuMemRelease", handle)

    def reserve(self, size: int) -> int:
        return int(_call("cuMemAddressReserve", size, self.granularity, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        _call("cuMemAddressFree", address, size)

    def map(self, address: int, size: int, handle: Handle) -> None:
        _call("cuMemMap", address, size, 0, handle, 0)

    def set_access(self, address: int, size: int, access: Access) -> None:
        description = driver.CUmemAccessDesc()
        description.flags = driver.CUmemAccess_flags(access)
        self._locate(description.location)
        _call("cuMemSetAccess", address, size, [description], 1)

    def unmap(self, address: int, size: int) -> None:
        _call("cuMemUnmap", address, size)

    def zero(self, address: int, size: int) -> None:
        with self._current_context():
            _call("cuMemsetD8", address, 0, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        with self._current_context():
            _call("cuMemcpy", destination, source, size)

    def allocate_pinned(self, size: int) -> int:
        """Host memory that kernels can use at the same address."""
        with self._current_context():
            return int(_call("cuMemHostAlloc", size, driver.CU_MEMHOSTALLOC_DEVICEMAP))

    def free_pinned(self, address: int) -> None:
        self.synchronize()
        with self._current_context():
            _call("cuMemFreeHost", address)

    def synchronize(self) -> None:
        with self._current_context():
            _call("cuCtxSynchronize")

    @contextmanager
    def _current_context(self) -> Iterator[None]:
        """The primary context, which is also torch's, without changing the thread's device."""
        if self._context is None:
            self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def _has(self, attribute: object) -> bool:
        return bool(_call("cuDeviceGetAttribute", attribute, self._device))

    def _locate(self, location: driver.CUmemLocation) -> None:
        """Make `location` name this GPU."""
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._ordinal
