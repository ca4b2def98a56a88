#include "communicator.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "context.h"
#include "memory.h"

/* NCCL takes device memory that torch does not know of. The real size varies. */
enum { VERSION = 23007, BUFFER_BYTES = 32 << 20 };

struct unique_id {
    uint64_t words[16];
};

int wait_for_all_ranks(struct communicator *communicator)
{
    static const struct timespec BETWEEN_CHECKS = {.tv_nsec = 100000000};
    _Atomic uint32_t *arrivals = &communicator->meeting->arrivals;
    uint32_t awaited = communicator->arrivals_awaited += communicator->size;
    if (++*arrivals == awaited)
        syscall(SYS_futex, arrivals, FUTEX_WAKE, INT_MAX);
    UNLOCK_PROCESS();
    for (uint32_t seen; (seen = *arrivals) < awaited;) {
        if (communicator->ended)
            return NCCL_SYSTEM_ERROR;
        syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, &BETWEEN_CHECKS);
    }
    return 0;
}

static bool is_set_to(const char *variable, char digit)
{
    const char *value = getenv(variable);
    return value && *value == digit;
}

/* NCCL shares its buffers with its peers, in one of two ways, unless it is told to use neither. */
static int allocate_buffers(struct communicator *communicator)
{
    if (create_allocation(communicator->ordinal, BUFFER_BYTES, HOLD_CREATED,
                          &communicator->buffers))
        return NCCL_CUDA_ERROR;
    bool is_shared = communicator->size > 1 && !is_set_to("NCCL_P2P_DISABLE", '1');
    bool in_older_way = is_set_to("NCCL_CUMEM_ENABLE", '0');
    communicator->buffers->exported = is_shared && !in_older_way;
    communicator->buffers->shared_by_ipc = is_shared && in_older_way;
    return 0;
}

static int free_buffers(struct communicator *communicator)
{
    if (communicator->buffers)
        release_allocation(communicator->buffers);
    communicator->buffers = NULL;
    return 0;
}

static int meet(struct communicator *communicator, uint64_t id)
{
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "meeting-%" PRIx64, id);
    size_t size = sizeof(struct meeting) + communicator->size * sizeof(struct slot);
    int fd = openat(this_machine()->directory, name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    communicator->meeting = MAP_FAILED;
    if (ftruncate(fd, size) == 0)
        communicator->meeting = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (communicator->meeting == MAP_FAILED)
        return refuse(NCCL_SYSTEM_ERROR, "cannot map %s", name);
    communicator->meeting->slots[communicator->rank].device = physical_device(active_ordinal());
    TRY(wait_for_all_ranks(communicator));
    unlinkat(this_machine()->directory, name, 0);
    return 0;
}

static int check_distinct_devices(const struct communicator *communicator)
{
    const struct slot *slots = communicator->meeting->slots;
    for (int rank = 0; rank < communicator->size; rank++)
        for (int other = 0; other < rank; other++)
            if (slots[rank].device == slots[other].device)
                return refuse(NCCL_INVALID_USAGE, "ranks %d and %d share a device", other, rank);
    return 0;
}

static int create(struct communicator **out, int size, uint64_t id, int rank)
{
    if (rank < 0 || rank >= size)
        return refuse(NCCL_INVALID_ARGUMENT, "there is no rank %d among %d", rank, size);
    /* Never freed: a graph may still name it. */
    struct communicator *communicator = *out = malloc(sizeof **out);
    *communicator = (struct communicator){.rank = rank, .size = size, .ordinal = active_ordinal()};
    TRY(meet(communicator, id));
    TRY(check_distinct_devices(communicator));
    return allocate_buffers(communicator);
}

int ncclGetVersion(int *version)
{
    *version = VERSION;
    return 0;
}

const char *ncclGetErrorString(int)
{
    return "simulated NCCL error";
}

const char *ncclGetLastError(struct communicator *)
{
    return "";
}

int ncclGetUniqueId(struct unique_id *id)
{
    ENTER(NEEDS_NOTHING);
    return getrandom(id, sizeof *id, 0) == sizeof *id ? 0 : NCCL_SYSTEM_ERROR;
}

int ncclCommInitRank(struct communicator **out, int size, struct unique_id id, int rank)
{
    ENTER(NEEDS_CONTEXT);
    return create(out, size, id.words[0], rank);
}

int ncclCommInitRankConfig(struct communicator **out, int size, struct unique_id id, int rank)
{
    ENTER(NEEDS_CONTEXT);
    return create(out, size, id.words[0], rank);
}

int ncclCommAbort(struct communicator *communicator)
{
    ENTER(NEEDS_NOTHING);
    communicator->ended = true;
    return free_buffers(communicator);
}

int ncclCommDestroy(struct communicator *) __attribute__((alias("ncclCommAbort")));

int ncclCommSuspend(struct communicator *communicator, int)
{
    ENTER(NEEDS_CONTEXT);
    if (is_set_to("NCCL_CUMEM_ENABLE", '0') || is_set_to("NCCL_DISABLE_MEM_MANAGER", '1'))
        return refuse(NCCL_INVALID_USAGE, "only its memory manager can suspend a communicator");
    TRY(wait_for_all_ranks(communicator));
    return free_buffers(communicator);
}

int ncclCommResume(struct communicator *communicator)
{
    ENTER(NEEDS_CONTEXT);
    if (communicator->buffers)
        return refuse(NCCL_INVALID_USAGE, "the communicator is not suspended");
    TRY(allocate_buffers(communicator));
    return wait_for_all_ranks(communicator);
}

int ncclCommGetAsyncError(struct communicator *, int *error)
{
    *error = 0;
    return 0;
}

int ncclCommCount(const struct communicator *communicator, int *size)
{
    *size = communicator->size;
    return 0;
}

int ncclCommUserRank(const struct communicator *communicator, int *rank)
{
    *rank = communicator->rank;
    return 0;
}
