/* Lets computing/ run kernels of its own on device memory. No real driver has these functions. */
#include <sys/mman.h>

#include "call.h"
#include "memory.h"
#include "stream.h"

struct host_kernel {
    int (*run)(uint64_t id);
    uint64_t id;
};

/* The kernel needs Python's lock, whose holder may be waiting for ours. */
static int run_host_kernel(const void *arguments)
{
    const struct host_kernel *kernel = arguments;
    UNLOCK_PROCESS();
    return kernel->run(kernel->id);
}

int simulatedLaunch(CUstream stream, int (*run)(uint64_t id), uint64_t id)
{
    ENTER(NEEDS_CONTEXT);
    struct host_kernel kernel = {run, id};
    return submit(stream, run_host_kernel, &kernel, sizeof kernel);
}

static int protection_of(enum access access)
{
    return access == READ_WRITE ? PROT_READ | PROT_WRITE : access == READ ? PROT_READ : PROT_NONE;
}

/* Repeats the device's mappings side by side, with their gaps and their rights. */
static char *mirror(uint64_t first, uint64_t end)
{
    char *pages = mmap(NULL, end - first, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const struct region *mapping;
    for (uint64_t at = first; at < end && (mapping = find_overlap(VMM_MAPPING, at, end - at));) {
        uint64_t from = mapping->start > at ? mapping->start : at;
        at = mapping->start + mapping->size < end ? mapping->start + mapping->size : end;
        char *source = mapping->allocation->bytes + (from - mapping->start);
        char *target = pages + (from - first);
        mremap(source, 0, at - from, MREMAP_MAYMOVE | MREMAP_FIXED, target);
        mprotect(target, at - from, protection_of(mapping->access[mapping->allocation->ordinal]));
    }
    return pages;
}

struct view {
    char *bytes, *mirror;
    size_t mirror_size;
};

/* Makes a tensor's bytes reachable by the CPU. Its first must be mapped. A KV cache's others may
 * not be, and then it takes a kernel that touches them to crash the process. */
int simulatedOpenView(struct view *view, uint64_t address, size_t size, bool writes)
{
    ENTER(NEEDS_HEALTH);
    TRY(check_access(address, 1, writes ? READ_WRITE : READ));
    *view = (struct view){.bytes = (char *)address};
    if (!is_device_address(address))
        return 0;
    const struct region *region = find_device_memory(address);
    if (address + size <= region->start + region->size) {
        view->bytes = region->allocation->bytes + (address - region->start);
        return 0;
    }
    uint64_t first = address / GRANULE * GRANULE;
    uint64_t end = (address + size + GRANULE - 1) / GRANULE * GRANULE;
    view->mirror = mirror(first, end);
    view->mirror_size = end - first;
    view->bytes = view->mirror + (address - first);
    return 0;
}

void simulatedCloseView(const struct view *view)
{
    if (view->mirror)
        munmap(view->mirror, view->mirror_size);
}
