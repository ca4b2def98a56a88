/* Checkpoints. As with the real driver, a thread in each CUDA process does the work
 * (checkpoint_thread.c), and callers reach it through /proc (checkpoint_api.c).
 *
 * They meet in a memfd, of which CRIU gives every clone its own copy. A checkpointed process keeps
 * nothing else of the simulation's but the state directory and the `machine` file.
 */
#pragma once

#include <semaphore.h>
#include <sys/types.h>

#include "machine.h"

#define MAILBOX_NAME "simulated-gpu-mailbox"

enum step { LOCK, CHECKPOINT, RESTORE, UNLOCK };

/* Which file CUDA_CHECKPOINT_JOB_FILE names. All zeros without one. */
struct job {
    dev_t device;
    ino_t inode;
};

struct job own_job(void);

struct request {
    enum step step;
    unsigned timeout_milliseconds; /* LOCK */
    int moves[MAX_DEVICES];        /* RESTORE: where each physical device's state goes */
    struct job caller_job;
};

/* A caller posts a request, and may withdraw it until the thread has taken it. */
enum phase { IDLE, POSTED, TAKEN };

struct mailbox {
    _Atomic int state; /* a CUprocessState, which the Python wrapper reads too */
    _Atomic int phase, thread_id;
    sem_t doorbell;
    struct request request;
    int result;
};

void start_checkpoint_thread(void);
/* For a forked child, which has no such thread. */
void close_mailbox(void);
