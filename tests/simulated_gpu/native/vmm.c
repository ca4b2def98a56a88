/* The virtual memory management API, refusing everything that cuda.h does not promise. */
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "call.h"
#include "context.h"
#include "memory.h"
#include "stream.h"

#define REQUIRE(condition, reason) TRY((condition) ? 0 : refuse(CUDA_ERROR_INVALID_VALUE, reason))

/* A handle is its index plus one. They are never reused, so a stale one is always caught. */
static struct handle {
    struct allocation *allocation;
    bool exportable;
} *handles;
static size_t handle_count;

static CUmemGenericAllocationHandle add_handle(struct allocation *allocation, bool exportable)
{
    handles = reallocarray(handles, handle_count + 1, sizeof *handles);
    handles[handle_count] = (struct handle){allocation, exportable};
    return ++handle_count;
}

static int find_handle(CUmemGenericAllocationHandle id, struct handle **handle)
{
    if (id - 1 >= handle_count || !handles[id - 1].allocation) {
        refuse(CUDA_ERROR_INVALID_VALUE, "the handle is released or was never valid");
        return CUDA_ERROR_INVALID_VALUE;
    }
    *handle = &handles[id - 1];
    return 0;
}

static int journal_fd = -1;

/* Appends "address size state", which the Python wrapper replays. */
static void journal(const struct region *mapping, bool mapped)
{
    static const char *const ACCESS_NAMES[] = {
        [NO_ACCESS] = "none", [READ] = "read", [READ_WRITE] = "read-write"};
    if (journal_fd < 0)
        journal_fd = open_process_file("mappings", O_APPEND);
    enum access access = mapping->access[mapping->allocation->ordinal];
    dprintf(journal_fd, "%lu %zu %s\n", mapping->start, mapping->size,
            mapped ? ACCESS_NAMES[access] : "unmapped");
}

void close_journal(void)
{
    close(journal_fd);
    journal_fd = -1;
}

void restart_journal(void)
{
    journal_fd = open_process_file("mappings", O_APPEND);
    const struct region *mapping;
    for (uint64_t at = 0; (mapping = find_overlap(VMM_MAPPING, at, UINT64_MAX - at));) {
        journal(mapping, true);
        at = mapping->start + mapping->size;
    }
}

static int check_location(const CUmemLocation *location)
{
    REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE, "the location must be a device");
    return check_ordinal(location->id);
}

static int check_properties(const CUmemAllocationProp *properties)
{
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "the type must be pinned");
    return check_location(&properties->location);
}

static int check_whole_mappings(uint64_t address, size_t size)
{
    REQUIRE(size > 0, "the range is empty");
    for (uint64_t at = address; at < address + size;) {
        const struct region *mapping = find_region(VMM_MAPPING, at);
        REQUIRE(mapping, "part of the range is not mapped");
        REQUIRE(mapping->start == at && at + mapping->size <= address + size,
                "the range covers only part of a mapping");
        at += mapping->size;
    }
    return 0;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags)
{
    ENTER(NEEDS_INIT);
    *granularity = GRANULE;
    return check_properties(properties);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *id, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    REQUIRE(flags == 0, "flags must be zero");
    REQUIRE(size > 0 && size % GRANULE == 0, "the size must be a multiple of the granularity");
    TRY(check_properties(properties));
    REQUIRE(!properties->allocFlags.gpuDirectRDMACapable, "this device has no GPUDirect RDMA");
    if (properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return fail(CUDA_ERROR_NOT_SUPPORTED);
    struct allocation *allocation;
    TRY(create_allocation(properties->location.id, size, HOLD_CREATED, &allocation));
    *id = add_handle(allocation, properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE);
    return 0;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle id)
{
    ENTER(NEEDS_HEALTH);
    struct handle *handle;
    TRY(find_handle(id, &handle));
    release_allocation(handle->allocation);
    handle->allocation = NULL;
    return 0;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle id,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    struct handle *handle;
    TRY(find_handle(id, &handle));
    REQUIRE(flags == 0, "flags must be zero");
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && handle->exportable,
            "this handle type was not requested at creation");
    int fd = ledger_share(this_machine(), &handle->allocation->entry);
    if (fd < 0)
        return refuse(CUDA_ERROR_OPERATING_SYSTEM, "cannot open another descriptor");
    handle->allocation->exported = true;
    *(int *)shareable = fd;
    return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *id, void *shareable,
                                        CUmemAllocationHandleType type)
{
    ENTER(NEEDS_HEALTH);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "only descriptors can be imported");
    REQUIRE((uintptr_t)shareable <= INT_MAX, "pass the descriptor by value");
    struct allocation *allocation;
    TRY(import_allocation((uintptr_t)shareable, &allocation));
    *id = add_handle(allocation, false);
    return 0;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle id)
{
    ENTER(NEEDS_HEALTH);
    struct handle *handle;
    TRY(find_handle(id, &handle));
    *properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = handle->exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = handle->allocation->ordinal},
    };
    return 0;
}

/* The requested address is only a hint, so it is never honoured. */
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    REQUIRE(flags == 0, "flags must be zero");
    REQUIRE(size > 0 && size % GRANULE == 0, "the size must be a multiple of the granularity");
    REQUIRE((alignment & (alignment - 1)) == 0, "the alignment must be a power of two");
    *address = take_device_addresses(size, alignment);
    if (!*address)
        return fail(CUDA_ERROR_OUT_OF_MEMORY);
    add_region(RESERVATION, *address, size);
    return 0;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_HEALTH);
    struct region *reservation = find_region(RESERVATION, address);
    REQUIRE(reservation && reservation->start == address && reservation->size == size,
            "the range is not exactly one reservation");
    REQUIRE(!find_overlap(VMM_MAPPING, address, size), "part of the range is still mapped");
    remove_region(RESERVATION, reservation);
    return 0;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle id,
                  unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    struct handle *handle;
    TRY(find_handle(id, &handle));
    REQUIRE(flags == 0, "flags must be zero");
    REQUIRE(offset == 0 && size == handle->allocation->entry.size,
            "only a whole allocation can be mapped");
    REQUIRE(address % GRANULE == 0, "the address must be a multiple of the granularity");
    const struct region *reservation = find_region(RESERVATION, address);
    REQUIRE(reservation && address + size <= reservation->start + reservation->size,
            "the range is not inside one reservation");
    REQUIRE(!find_overlap(VMM_MAPPING, address, size), "part of the range is already mapped");
    struct region *mapping = add_region(VMM_MAPPING, address, size);
    mapping->allocation = handle->allocation;
    mapping->allocation->references++;
    mapping->mapped_after_launch = latest_launch();
    journal(mapping, true);
    return 0;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *grants,
                        size_t grant_count)
{
    ENTER(NEEDS_HEALTH);
    TRY(check_whole_mappings(address, size));
    REQUIRE(grant_count > 0, "no access is described");
    for (size_t i = 0; i < grant_count; i++) {
        int flags = grants[i].flags;
        TRY(check_location(&grants[i].location));
        REQUIRE(flags == NO_ACCESS || flags == READ || flags == READ_WRITE, "unknown access flags");
    }
    for (uint64_t at = address; at < address + size;) {
        struct region *mapping = find_region(VMM_MAPPING, at);
        for (size_t i = 0; i < grant_count; i++)
            mapping->access[grants[i].location.id] = (int)grants[i].flags;
        journal(mapping, true);
        at += mapping->size;
    }
    return 0;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address)
{
    ENTER(NEEDS_HEALTH);
    TRY(check_location(location));
    const struct region *mapping = find_region(VMM_MAPPING, address);
    REQUIRE(mapping, "the address is not mapped");
    *flags = mapping->access[location->id];
    return 0;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_HEALTH);
    TRY(check_whole_mappings(address, size));
    /* A real unmap does not wait for running work, which then faults only now and then. Work that
     * is older than a mapping cannot be using it, which vLLM's probe for VMM support relies on. */
    for (uint64_t at = address; at < address + size;) {
        const struct region *mapping = find_region(VMM_MAPPING, at);
        if (has_unsynchronized_work(mapping->allocation->ordinal, mapping->mapped_after_launch))
            return refuse(CUDA_ERROR_NOT_PERMITTED, "launched work has not been synchronised");
        at += mapping->size;
    }
    for (struct region *mapping; (mapping = find_overlap(VMM_MAPPING, address, size));) {
        journal(mapping, false);
        remove_region(VMM_MAPPING, mapping);
    }
    return 0;
}
