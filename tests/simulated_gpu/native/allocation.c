/* Physical allocations that this process holds. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"
#include "context.h"
#include "memory.h"

enum { JUNK_BYTE = 0xa5, JUNK_STRIPE = 4096 };

/* Fresh memory is not zero on a GPU. Junk at both ends of each granule keeps the file sparse. */
static bool write_junk(int fd, size_t size)
{
    char junk[JUNK_STRIPE];
    memset(junk, JUNK_BYTE, sizeof junk);
    for (size_t granule = 0; granule < size; granule += GRANULE)
        if (pwrite(fd, junk, JUNK_STRIPE, granule) != JUNK_STRIPE ||
            pwrite(fd, junk, JUNK_STRIPE, granule + GRANULE - JUNK_STRIPE) != JUNK_STRIPE)
            return false;
    return true;
}

static int hold(int fd, enum hold_reason reason, struct allocation **out)
{
    struct allocation held = {.references = 1};
    if (!ledger_describe(fd, &held.entry))
        return refuse(CUDA_ERROR_INVALID_VALUE, "descriptor %d is not device memory", fd);
    held.ordinal = ordinal_of(held.entry.device);
    if (held.ordinal < 0)
        return refuse(CUDA_ERROR_INVALID_DEVICE, "the memory is on a device that is not visible");
    if (!ledger_hold(this_machine(), holder_directory(), &held.entry, reason, held.link_name))
        return refuse(CUDA_ERROR_INVALID_VALUE, "the memory is not in this machine's ledger");
    if (reason != HOLD_CONTEXT) {
        held.bytes = mmap(NULL, held.entry.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (held.bytes == MAP_FAILED) {
            unlinkat(holder_directory(), held.link_name, 0);
            return refuse(CUDA_ERROR_OUT_OF_MEMORY, "cannot map the backing file");
        }
        madvise(held.bytes, held.entry.size, MADV_DONTFORK);
    }
    *out = malloc(sizeof held);
    **out = held;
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
    if (allocation->bytes)
        munmap(allocation->bytes, allocation->entry.size);
    unlinkat(holder_directory(), allocation->link_name, 0);
    free(allocation);
}
