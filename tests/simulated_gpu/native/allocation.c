/* Physical allocations that this process holds. */
#include <cuda.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"
#include "context.h"
#include "memory.h"

enum { JUNK_BYTE = 0xa5, JUNK_STRIPE = 4096, GRANULES_WITH_JUNK = 64 };

/* A part of a sparse file that is not a hole. */
struct extent {
    struct extent *next;
    size_t offset, size;
    char bytes[];
};

static struct allocation *allocations;

/* Fresh memory is not zero on a GPU. Junk at both ends of the first granules and of the last one
 * keeps the file sparse, and a pool of any size quick to make. */
static bool write_junk(int fd, size_t size)
{
    char junk[JUNK_STRIPE];
    memset(junk, JUNK_BYTE, sizeof junk);
    for (size_t granule = 0; granule < size; granule += GRANULE) {
        if (granule == GRANULES_WITH_JUNK * GRANULE)
            granule = size - GRANULE;
        if (pwrite(fd, junk, JUNK_STRIPE, granule) != JUNK_STRIPE ||
            pwrite(fd, junk, JUNK_STRIPE, granule + GRANULE - JUNK_STRIPE) != JUNK_STRIPE)
            return false;
    }
    return true;
}

static void detach(struct allocation *allocation)
{
    if (allocation->bytes)
        munmap(allocation->bytes, allocation->entry.size);
    allocation->bytes = NULL;
    unlinkat(holder_directory(), allocation->link_name, 0);
}

static int attach(struct allocation *allocation, int fd)
{
    struct ledger_entry *entry = &allocation->entry;
    if (!ledger_describe(fd, entry))
        return refuse(CUDA_ERROR_INVALID_VALUE, "descriptor %d is not device memory", fd);
    allocation->ordinal = ordinal_of(entry->device);
    if (allocation->ordinal < 0)
        return refuse(CUDA_ERROR_INVALID_DEVICE, "the memory is on a device that is not visible");
    if (!ledger_hold(this_machine(), holder_directory(), entry, allocation->reason,
                     allocation->link_name))
        return refuse(CUDA_ERROR_INVALID_VALUE, "the memory is not in this machine's ledger");
    if (allocation->reason == HOLD_CONTEXT)
        return 0;
    char *bytes = mmap(NULL, entry->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) {
        detach(allocation);
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "cannot map the backing file");
    }
    madvise(bytes, entry->size, MADV_DONTFORK);
    allocation->bytes = bytes;
    return 0;
}

static int hold(int fd, enum hold_reason reason, struct allocation **out)
{
    struct allocation held = {.references = 1, .reason = reason, .next = allocations};
    TRY(attach(&held, fd));
    *out = malloc(sizeof held);
    **out = held;
    if (allocations)
        allocations->previous = *out;
    allocations = *out;
    return 0;
}

int create_allocation(int ordinal, size_t size, enum hold_reason reason, struct allocation **out)
{
    int fd = ledger_allocate(this_machine(), physical_device(ordinal), size);
    if (fd < 0)
        return fail(CUDA_ERROR_OUT_OF_MEMORY);
    int error = reason == HOLD_CONTEXT || write_junk(fd, size)
                    ? hold(fd, reason, out)
                    : refuse(CUDA_ERROR_OUT_OF_MEMORY, "the state directory is full");
    close(fd);
    return error;
}

int import_allocation(int fd, struct allocation **out)
{
    return hold(fd, HOLD_IMPORTED, out);
}

void release_allocation(struct allocation *allocation)
{
    if (--allocation->references > 0)
        return;
    detach(allocation);
    *(allocation->previous ? &allocation->previous->next : &allocations) = allocation->next;
    if (allocation->next)
        allocation->next->previous = allocation->previous;
    free(allocation);
}

bool holds_shared_memory(void)
{
    for (const struct allocation *each = allocations; each; each = each->next)
        if (each->exported || each->reason == HOLD_IMPORTED)
            return true;
    return false;
}

bool holds_ipc_memory(void)
{
    for (const struct allocation *each = allocations; each; each = each->next)
        if (each->shared_by_ipc)
            return true;
    return false;
}

static void save_contents(struct allocation *allocation)
{
    int fd = openat(holder_directory(), allocation->link_name, O_RDONLY | O_CLOEXEC);
    off_t size = allocation->entry.size;
    for (off_t start, end = 0; (start = lseek(fd, end, SEEK_DATA)) >= 0 && start < size;) {
        end = lseek(fd, start, SEEK_HOLE);
        size_t length = (end < size ? end : size) - start;
        struct extent *extent = malloc(sizeof *extent + length);
        *extent = (struct extent){allocation->saved, start, length};
        memcpy(extent->bytes, allocation->bytes + start, length);
        allocation->saved = extent;
    }
    close(fd);
}

void evict_allocations(void)
{
    for (struct allocation *each = allocations; each; each = each->next) {
        if (each->bytes)
            save_contents(each);
        detach(each);
    }
}

static int reload(struct allocation *allocation)
{
    int device = physical_device(allocation->ordinal);
    int fd = ledger_allocate(this_machine(), device, allocation->entry.size);
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    int error = attach(allocation, fd);
    for (struct extent *extent; !error && (extent = allocation->saved); free(extent)) {
        allocation->saved = extent->next;
        if (pwrite(fd, extent->bytes, extent->size, extent->offset) != (ssize_t)extent->size)
            error = refuse(CUDA_ERROR_OUT_OF_MEMORY, "the state directory is full");
    }
    close(fd);
    return error;
}

int reload_allocations(void)
{
    int error = 0;
    for (struct allocation *each = allocations; each && !error; each = each->next)
        error = reload(each);
    for (struct allocation *each = allocations; each && error; each = each->next)
        detach(each);
    return error;
}
