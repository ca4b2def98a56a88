/* NCCL's collectives. Each is a series of rounds in which every rank shows a piece of its input. */
#include <string.h>

#include "communicator.h"
#include "digest.h"
#include "memory.h"
#include "reduction.h"
#include "stream.h"

enum kind { BROADCAST, GATHER, REDUCE };
enum { EVERY_RANK = -1 };

struct collective {
    enum kind kind;
    struct communicator *communicator;
    uint64_t input, output;
    size_t count;
    unsigned type;
    enum reduction reduction;
    int root; /* the rank that sends a broadcast, or that receives a reduction */
};

static uint64_t fingerprint(const struct collective *work)
{
    return mix(mix(mix(mix(work->kind, work->count), work->type), work->reduction), work->root);
}

static int show_piece(const struct collective *work, size_t offset, size_t size)
{
    struct slot *own = &work->communicator->meeting->slots[work->communicator->rank];
    own->operation = fingerprint(work);
    own->weight_digest = own_weight_digest();
    bool sends = work->kind != BROADCAST || work->root == work->communicator->rank;
    return sends ? device_read(own->bytes, work->input + offset, size) : 0;
}

static int compare_with_peers(const struct collective *work)
{
    uint64_t digest = 0;
    for (int rank = 0; rank < work->communicator->size; rank++) {
        const struct slot *slot = &work->communicator->meeting->slots[rank];
        if (slot->operation != fingerprint(work))
            return refuse(CUDA_ERROR_LAUNCH_FAILED, "rank %d is in another collective", rank);
        digest = mix(digest, slot->weight_digest);
    }
    adopt_weight_digest(digest);
    return 0;
}

static int take_piece(const struct collective *work, size_t offset, size_t size)
{
    static char totals[SLOT_BYTES];
    const struct communicator *communicator = work->communicator;
    const struct slot *slots = communicator->meeting->slots;
    const struct element_type *type = find_element_type(work->type);
    uint64_t output = work->output + offset;
    switch (work->kind) {
    case BROADCAST:
        return device_write(output, slots[work->root].bytes, size);
    case GATHER:
        for (int rank = 0; rank < communicator->size; rank++)
            TRY(device_write(output + rank * work->count * type->size, slots[rank].bytes, size));
        return 0;
    default:
        if (work->root != EVERY_RANK && work->root != communicator->rank)
            return 0;
        memcpy(totals, slots[0].bytes, size);
        for (int rank = 1; rank < communicator->size; rank++)
            type->reduce(work->reduction, totals, slots[rank].bytes, size / type->size);
        return device_write(output, totals, size);
    }
}

static int run_collective(const void *arguments)
{
    const struct collective *work = arguments;
    if (!work->communicator->buffers)
        return refuse(CUDA_ERROR_LAUNCH_FAILED, "the communicator has ended or is suspended");
    size_t total = work->count * find_element_type(work->type)->size;
    for (size_t offset = 0; offset < total; offset += SLOT_BYTES) {
        size_t size = total - offset < SLOT_BYTES ? total - offset : SLOT_BYTES;
        TRY(show_piece(work, offset, size));
        TRY(wait_for_all_ranks(work->communicator));
        TRY(compare_with_peers(work));
        TRY(take_piece(work, offset, size));
        TRY(wait_for_all_ranks(work->communicator));
    }
    return 0;
}

static int submit_collective(CUstream stream, struct collective work)
{
    const struct element_type *type = find_element_type(work.type);
    if (!type || (work.kind == REDUCE && (!type->reduce || work.reduction >= REDUCTIONS)))
        return refuse(NCCL_INVALID_ARGUMENT, "this type or reduction is not simulated");
    return submit(stream, run_collective, &work, sizeof work) ? NCCL_CUDA_ERROR : 0;
}

#define SUBMIT(kind, ...) \
    submit_collective(stream, (struct collective){kind, communicator, __VA_ARGS__})

int ncclBroadcast(uint64_t input, uint64_t output, size_t count, unsigned type, int root,
                  struct communicator *communicator, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return SUBMIT(BROADCAST, input, output, count, type, SUM, root);
}

int ncclBcast(uint64_t buffer, size_t count, unsigned type, int root,
              struct communicator *communicator, CUstream stream)
{
    return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

int ncclAllGather(uint64_t input, uint64_t output, size_t count, unsigned type,
                  struct communicator *communicator, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return SUBMIT(GATHER, input, output, count, type, SUM, EVERY_RANK);
}

int ncclAllReduce(uint64_t input, uint64_t output, size_t count, unsigned type,
                  enum reduction reduction, struct communicator *communicator, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return SUBMIT(REDUCE, input, output, count, type, reduction, EVERY_RANK);
}

int ncclReduce(uint64_t input, uint64_t output, size_t count, unsigned type,
               enum reduction reduction, int root, struct communicator *communicator,
               CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return SUBMIT(REDUCE, input, output, count, type, reduction, root);
}

/* One reduction for each rank's part. */
int ncclReduceScatter(uint64_t input, uint64_t output, size_t count, unsigned type,
                      enum reduction reduction, struct communicator *communicator, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    const struct element_type *element = find_element_type(type);
    size_t part = element ? count * element->size : 0;
    for (int root = 0; root < communicator->size; root++)
        TRY(SUBMIT(REDUCE, input + root * part, output, count, type, reduction, root));
    return 0;
}
