/* Ordinary device allocations, pinned host memory, and questions about pointers. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include "call.h"
#include "context.h"
#include "memory.h"
#include "stream.h"

static int allocate_device(void *address_out, size_t size)
{
    uint64_t *address = address_out;
    *address = 0;
    if (size == 0)
        return 0;
    if (size > this_machine()->state->memory_bytes)
        return fail(CUDA_ERROR_OUT_OF_MEMORY);
    size = (size + GRANULE - 1) / GRANULE * GRANULE;
    struct allocation *allocation;
    TRY(create_allocation(active_ordinal(), size, HOLD_CREATED, &allocation));
    *address = take_device_addresses(size, GRANULE);
    if (!*address) {
        release_allocation(allocation);
        return fail(CUDA_ERROR_OUT_OF_MEMORY);
    }
    struct region *region = add_region(MALLOC, *address, size);
    region->allocation = allocation;
    for (int ordinal = 0; ordinal < MAX_DEVICES; ordinal++)
        region->access[ordinal] = READ_WRITE;
    return 0;
}

static int free_device(uint64_t address)
{
    if (!address)
        return 0;
    struct region *region = find_region(MALLOC, address);
    if (!region || region->start != address)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%#lx was not allocated", address);
    TRY(synchronize_device(region->allocation->ordinal));
    remove_region(MALLOC, region);
    return 0;
}

static int allocate_host(void **pointer, size_t size)
{
    *pointer = NULL;
    if (size == 0)
        return 0;
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return fail(CUDA_ERROR_OUT_OF_MEMORY);
    add_region(PINNED_HOST, (uint64_t)pages, size);
    *pointer = pages;
    return 0;
}

static int register_host(void *pointer, size_t size)
{
    if (size == 0 || find_overlap(PINNED_HOST, (uint64_t)pointer, size))
        return refuse(CUDA_ERROR_INVALID_VALUE, "the range is empty or already pinned");
    add_region(PINNED_HOST, (uint64_t)pointer, size);
    return 0;
}

static int unpin_host(void *pointer, bool unmap)
{
    if (!pointer)
        return 0;
    struct region *region = find_region(PINNED_HOST, (uint64_t)pointer);
    if (!region || region->start != (uint64_t)pointer)
        return refuse(CUDA_ERROR_INVALID_VALUE, "%p is not pinned", pointer);
    if (unmap)
        munmap(pointer, region->size);
    remove_region(PINNED_HOST, region);
    return 0;
}

static const struct region *find_known_memory(uint64_t address)
{
    const struct region *region = find_device_memory(address);
    return region ? region : find_region(PINNED_HOST, address);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_device(address, size);
}

CUresult cuMemFree(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    return free_device(address);
}

CUresult cuMemAllocHost(void **pointer, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_host(pointer, size);
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_host(pointer, size);
}

CUresult cuMemFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return unpin_host(pointer, true);
}

CUresult cuMemHostRegister(void *pointer, size_t size, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    return register_host(pointer, size);
}

CUresult cuMemHostUnregister(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return unpin_host(pointer, false);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    const struct region *region = find_known_memory(address);
    if (!region)
        return fail(CUDA_ERROR_INVALID_VALUE);
    int ordinal = region->allocation ? region->allocation->ordinal : active_ordinal();
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(void **)value = primary_context(ordinal);
        return 0;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = region->allocation ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        return 0;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)value = address;
        return 0;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = ordinal;
        return 0;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)value = region->start;
        return 0;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = region->size;
        return 0;
    default:
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "attribute %d is not simulated", attribute);
    }
}

cudaError_t cudaMalloc(void **address, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_device(address, size);
}

cudaError_t cudaFree(void *address)
{
    ENTER(NEEDS_CONTEXT);
    return free_device((uint64_t)address);
}

cudaError_t cudaMallocHost(void **pointer, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_host(pointer, size);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_host(pointer, size);
}

cudaError_t cudaFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return unpin_host(pointer, true);
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    return register_host(pointer, size);
}

cudaError_t cudaHostUnregister(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return unpin_host(pointer, false);
}

cudaError_t cudaHostGetDevicePointer(void **address, void *pointer, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    *address = pointer;
    return find_region(PINNED_HOST, (uint64_t)pointer) ? 0 : fail(CUDA_ERROR_INVALID_VALUE);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    ENTER(NEEDS_INIT);
    const struct region *region = find_known_memory((uint64_t)pointer);
    *attributes = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    if (!region)
        return 0;
    attributes->type = region->allocation ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = region->allocation ? region->allocation->ordinal : active_ordinal();
    attributes->devicePointer = (void *)pointer;
    attributes->hostPointer = region->allocation ? NULL : (void *)pointer;
    return 0;
}
