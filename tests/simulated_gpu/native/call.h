/* The prologue of every API function: lock, count, inject faults, check preconditions.
 *
 * The driver and runtime APIs number their common errors alike, so internal functions return the
 * driver's codes, as plain ints, to both.
 */
#pragma once

#include "machine.h"

enum precondition {
    NEEDS_NOTHING,
    NEEDS_INIT,    /* cuInit; the runtime API calls it implicitly */
    NEEDS_HEALTH,  /* ...and no sticky error */
    NEEDS_CONTEXT, /* ...and a current context; the runtime API binds one implicitly */
};

#define TRY(expression)               \
    do {                              \
        int try_error = (expression); \
        if (try_error)                \
            return try_error;         \
    } while (0)

/* Holds the process-wide lock until the end of the enclosing block. */
#define LOCK_PROCESS() int process_locked __attribute__((cleanup(process_unlock))) = process_lock()
/* Lets other threads in until the end of the enclosing block. For work that waits. */
#define UNLOCK_PROCESS()                                                \
    int process_unlocked __attribute__((cleanup(process_relock))) = 0; \
    process_unlock(NULL)
#define ENTER_AS(function, precondition)                     \
    LOCK_PROCESS();                                          \
    int entry_error = begin_call(function, precondition, 0); \
    if (entry_error)                                         \
    return entry_error == FAULT_NO_EFFECT ? 0 : entry_error
#define ENTER(precondition) ENTER_AS(__func__, precondition)

int process_lock(void);
void process_unlock(const int *);
void process_relock(const int *);
/* Fails if the lock is not free in time. Zero waits for ever. */
bool process_lock_within(unsigned milliseconds);
/* `pid` is the process whose faults apply, with zero for the caller. */
int begin_call(const char *function, enum precondition precondition, int pid);
/* Names the function in this thread's refusals. */
void set_running_function(const char *symbol);

/* NULL when the environment names no state directory. */
struct machine *this_machine(void);
/* Empties and opens <state directory>/<subdirectory>/<process>. */
int open_process_file(const char *subdirectory, int flags);
/* Moves the call counters into private memory. The next count takes them to a new file. */
void detach_counters(void);

/* Fails the current call. A refusal is a misuse, so it also says why on stderr. */
int fail(int error);
int refuse(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Fails this call and every later one that needs a healthy process. */
int illegal_address(const char *access, uint64_t address, size_t size);
