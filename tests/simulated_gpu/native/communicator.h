/* A stand-in for NCCL: ranks exchange data through a file that they all map.
 *
 * A collective runs in the call that launches it, or in each replay of its graph, and returns once
 * every rank has taken part. As with NCCL between the GPUs of one machine, nothing tells a rank
 * that a peer has died: it waits until its communicator is aborted.
 */
#pragma once

#include "call.h"

/* The values of ncclResult_t. */
enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE };

enum { SLOT_BYTES = 4 << 20 };

/* What one rank shows to the others. */
struct slot {
    int device;
    uint64_t operation; /* ranks that disagree on it have made different calls */
    uint64_t weight_digest;
    char bytes[SLOT_BYTES];
};

struct meeting {
    _Atomic uint32_t arrivals;
    struct slot slots[];
};

struct communicator {
    int rank, size, ordinal;
    _Atomic bool ended;
    uint32_t arrivals_awaited;
    struct meeting *meeting;
    struct allocation *buffers; /* NULL while it is suspended */
};

/* Needs the process lock, and gives it up while it waits. */
int wait_for_all_ranks(struct communicator *communicator);
