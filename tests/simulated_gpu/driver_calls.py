"""Short forms of cuda.bindings calls, for probes. Functions without a result return the status."""

from cuda.bindings import driver as cu

GRANULE = 2 << 20
NO_ACCESS, READ, READ_WRITE = 0, 1, 3
FD_TYPE = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def status(result: tuple) -> int:
    return int(result[0])


def value(result: tuple):
    assert status(result) == 0, result[0]
    return result[1]


def bind_context(device: int = 0) -> int:
    return status(cu.cuCtxSetCurrent(value(cu.cuDevicePrimaryCtxRetain(device))))


def properties(device: int = 0, exportable: bool = True) -> cu.CUmemAllocationProp:
    result = cu.CUmemAllocationProp()
    result.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    result.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    result.location.id = device
    if exportable:
        result.requestedHandleTypes = FD_TYPE
    return result


def create(size: int = GRANULE, device: int = 0, exportable: bool = True) -> int:
    return int(value(cu.cuMemCreate(size, properties(device, exportable), 0)))


def try_create(size: int = GRANULE) -> int:
    return status(cu.cuMemCreate(size, properties(), 0))


def export(handle: int) -> int:
    return int(value(cu.cuMemExportToShareableHandle(handle, FD_TYPE, 0)))


def import_fd(fd: int) -> int:
    return int(value(cu.cuMemImportFromShareableHandle(fd, FD_TYPE)))


def reserve(size: int = GRANULE) -> int:
    return int(value(cu.cuMemAddressReserve(size, 0, 0, 0)))


def map_at(address: int, handle: int, size: int = GRANULE, offset: int = 0) -> int:
    return status(cu.cuMemMap(address, size, offset, handle, 0))


def set_access(address: int, access: int, size: int = GRANULE, device: int = 0) -> int:
    grant = cu.CUmemAccessDesc()
    grant.location.id = device
    grant.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    grant.flags = cu.CUmemAccess_flags(access)
    return status(cu.cuMemSetAccess(address, size, [grant], 1))


def mapped(handle: int, size: int = GRANULE, access: int = READ_WRITE) -> int:
    address = reserve(size)
    assert map_at(address, handle, size) == 0
    assert set_access(address, access, size) == 0
    return address


def unmap(address: int, size: int = GRANULE) -> int:
    return status(cu.cuMemUnmap(address, size))


def write(address: int, data: bytes) -> int:
    return status(cu.cuMemcpyHtoD(address, data, len(data)))


def read(address: int, size: int) -> bytes:
    data = bytearray(size)
    result = cu.cuMemcpyDtoH(data, address, size)
    assert status(result) == 0, result[0]
    return bytes(data)


def step(name: str, pid: int, arguments: object = None) -> int:
    """Lock, Checkpoint, Restore or Unlock."""
    return status(getattr(cu, f"cuCheckpointProcess{name}")(pid, arguments))


def moving(*pairs: tuple[int, int]) -> object:
    """Arguments for a restore, from pairs of ordinals."""
    gpu_pairs = [cu.CUcheckpointGpuPair() for _ in pairs]
    for gpu_pair, ordinals in zip(gpu_pairs, pairs, strict=True):
        gpu_pair.oldUuid, gpu_pair.newUuid = (value(cu.cuDeviceGetUuid(i)) for i in ordinals)
    arguments = cu.CUcheckpointRestoreArgs()
    arguments.gpuPairs, arguments.gpuPairsCount = gpu_pairs, len(pairs)
    return arguments
