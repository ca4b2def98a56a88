/* Device properties: the card's own, and those that all data-centre cards share. */
#include "device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>

#include "call.h"
#include "context.h"
#include "ledger.h"

#define ATTRIBUTE(name) attribute_of(ordinal, CU_DEVICE_ATTRIBUTE_##name)

static const int COMMON_ATTRIBUTES[CU_DEVICE_ATTRIBUTE_MAX] = {
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = 64,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK] = 1 << 10,
    [CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY] = 64 << 10,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1410000,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 1215000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
    [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = 1,
    [CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] = 1,
    [CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS] = 1,
    [CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH] = 1,
    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
};

const struct card *this_card(void)
{
    return &this_machine()->state->card;
}

static int attribute_of(int ordinal, unsigned attribute)
{
    const struct card *card = this_card();
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return FIRST_PCI_BUS + physical_device(ordinal);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return this_machine()->state->gauges[physical_device(ordinal)][COMPUTE_MODE];
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return card->major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return card->minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return card->multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return card->shared_bytes_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return card->shared_bytes_per_multiprocessor - ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        return card->l2_bytes;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return card->integrated;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED:
        return card->major >= 9;
    default:
        return attribute < CU_DEVICE_ATTRIBUTE_MAX ? COMMON_ATTRIBUTES[attribute] : 0;
    }
}

static int get_attribute(int *value, unsigned attribute, int ordinal)
{
    TRY(check_ordinal(ordinal));
    *value = attribute_of(ordinal, attribute);
    return 0;
}

static int get_memory_info(size_t *free_bytes, size_t *total_bytes)
{
    *total_bytes = this_machine()->state->memory_bytes;
    *free_bytes = *total_bytes - ledger_used(this_machine(), physical_device(active_ordinal()));
    return 0;
}

static int get_bus_id(char *text, int capacity, int ordinal)
{
    TRY(check_ordinal(ordinal));
    snprintf(text, capacity, PCI_BUS_FORMAT, FIRST_PCI_BUS + physical_device(ordinal));
    return 0;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = DRIVER_CUDA_VERSION;
    return 0;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(NEEDS_INIT);
    *device = ordinal;
    return check_ordinal(ordinal);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    return get_attribute(value, attribute, ordinal);
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    snprintf(name, capacity, "%s", this_card()->name);
    return check_ordinal(ordinal);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    TRY(check_ordinal(ordinal));
    machine_uuid(physical_device(ordinal), this_card()->mig, (unsigned char *)uuid->bytes);
    return 0;
}

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    return get_bus_id(text, capacity, ordinal);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    *bytes = this_machine()->state->memory_bytes;
    return check_ordinal(ordinal);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    ENTER(NEEDS_CONTEXT);
    return get_memory_info(free_bytes, total_bytes);
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = DRIVER_CUDA_VERSION;
    return 0;
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal)
{
    ENTER(NEEDS_INIT);
    return get_attribute(value, attribute, ordinal);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int capacity, int ordinal)
{
    ENTER(NEEDS_INIT);
    return get_bus_id(text, capacity, ordinal);
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int, int)
{
    ENTER(NEEDS_INIT);
    *can_access = 0;
    return 0;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    ENTER(NEEDS_CONTEXT);
    return get_memory_info(free_bytes, total_bytes);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal)
{
    ENTER(NEEDS_INIT);
    TRY(check_ordinal(ordinal));
    *properties = (struct cudaDeviceProp){
        .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
        .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
        .totalGlobalMem = this_machine()->state->memory_bytes,
        .pciBusID = FIRST_PCI_BUS + physical_device(ordinal),
        .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
        .warpSize = ATTRIBUTE(WARP_SIZE),
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y),
                          ATTRIBUTE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y),
                        ATTRIBUTE(MAX_GRID_DIM_Z)},
        .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
        .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
        .integrated = ATTRIBUTE(INTEGRATED),
        .clusterLaunch = ATTRIBUTE(CLUSTER_LAUNCH),
        .canMapHostMemory = 1,
        .unifiedAddressing = 1,
    };
    snprintf(properties->name, sizeof properties->name, "%s", this_card()->name);
    machine_uuid(physical_device(ordinal), this_card()->mig, (unsigned char *)properties->uuid.bytes);
    return 0;
}
