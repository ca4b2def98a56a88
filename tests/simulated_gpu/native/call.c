#include "call.h"

#include <ctype.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "context.h"
#include "device.h"
#include "identity.h"

enum { COUNTER_SLOTS = 4096, XID_PAGE_FAULT = 31 };

/* The Python wrapper reads this layout. */
struct counter {
    char function[NAME_BYTES];
    uint64_t calls;
};

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct machine *machine;
static struct counter *counters, *detached_counters;
static const size_t COUNTER_BYTES = COUNTER_SLOTS * sizeof *counters;
static int sticky_error;
static __thread char running_function[NAME_BYTES];
static __thread int last_runtime_error;

int process_lock(void)
{
    return pthread_mutex_lock(&mutex);
}

bool process_lock_within(unsigned milliseconds)
{
    if (milliseconds == 0)
        return process_lock() == 0;
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    uint64_t nanoseconds = deadline.tv_nsec + milliseconds * UINT64_C(1000000);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    return pthread_mutex_clocklock(&mutex, CLOCK_MONOTONIC, &deadline) == 0;
}

void process_unlock(const int *)
{
    pthread_mutex_unlock(&mutex);
}

void process_relock(const int *)
{
    process_lock();
}

static void after_fork_in_child(void)
{
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    if (counters)
        munmap(counters, COUNTER_BYTES);
    counters = detached_counters = NULL;
    disown_driver_after_fork();
}

struct machine *this_machine(void)
{
    const char *path;
    if (!machine && (path = getenv("SIMULATED_GPU_DIR")) && (machine = machine_open(path)))
        pthread_atfork(NULL, NULL, after_fork_in_child);
    return machine;
}

int open_process_file(const char *subdirectory, int flags)
{
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "%s/%" PRIu64, subdirectory, process_identity(0));
    return openat(machine->directory, path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC | flags, 0600);
}

void detach_counters(void)
{
    if (!counters)
        return;
    detached_counters = memcpy(malloc(COUNTER_BYTES), counters, COUNTER_BYTES);
    munmap(counters, COUNTER_BYTES);
    counters = NULL;
}

static void count_call(const char *function)
{
    if (!counters) {
        int fd = open_process_file("calls", 0);
        void *table = MAP_FAILED;
        if (ftruncate(fd, COUNTER_BYTES) == 0)
            table = mmap(NULL, COUNTER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
        if (table == MAP_FAILED)
            return;
        counters = table;
        if (detached_counters)
            memcpy(counters, detached_counters, COUNTER_BYTES);
        free(detached_counters);
        detached_counters = NULL;
    }
    unsigned hash = 0;
    for (const char *letter = function; *letter; letter++)
        hash = hash * 31 + *letter;
    for (unsigned probe = 0; probe < COUNTER_SLOTS; probe++) {
        struct counter *counter = &counters[(hash + probe) % COUNTER_SLOTS];
        if (!counter->function[0])
            strcpy(counter->function, function);
        if (strcmp(counter->function, function) == 0) {
            counter->calls++;
            return;
        }
    }
}

/* Tests name functions as the documentation does, without the ABI's "_v2". */
void set_running_function(const char *symbol)
{
    size_t length = strnlen(symbol, NAME_BYTES - 1);
    if (length > 3 && strncmp(symbol + length - 3, "_v", 2) == 0)
        length -= 3;
    memcpy(running_function, symbol, length);
    running_function[length] = '\0';
}

static bool in_runtime_api(void)
{
    return strncmp(running_function, "cuda", 4) == 0;
}

static bool initializes_implicitly(void)
{
    bool in_driver_api = strncmp(running_function, "cu", 2) == 0 && isupper(running_function[2]);
    return !in_driver_api;
}

int begin_call(const char *function, enum precondition precondition, int pid)
{
    set_running_function(function);
    if (this_machine()) {
        count_call(running_function);
        TRY(fail(machine_take_fault(machine, running_function, pid)));
    }
    if (precondition >= NEEDS_INIT)
        TRY(initializes_implicitly() ? initialize_driver() : require_initialized_driver());
    if (precondition >= NEEDS_HEALTH)
        TRY(fail(sticky_error));
    if (precondition >= NEEDS_CONTEXT)
        TRY(initializes_implicitly() ? bind_default_context() : require_context());
    return 0;
}

int fail(int error)
{
    if (error > 0 && in_runtime_api())
        last_runtime_error = error;
    return error;
}

int refuse(int error, const char *format, ...)
{
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU: %s: %s\n", running_function, reason);
    return fail(error);
}

int illegal_address(const char *access, uint64_t address, size_t size)
{
    sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    unsigned instance = this_card()->mig ? MIG_INSTANCE_ID : UINT_MAX;
    machine_raise_xid(machine, physical_device(active_ordinal()), XID_PAGE_FAULT, instance);
    return refuse(sticky_error, "illegal %s of %zu bytes at %#lx", access, size, address);
}

cudaError_t cudaPeekAtLastError(void)
{
    return sticky_error ? sticky_error : last_runtime_error;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = cudaPeekAtLastError();
    last_runtime_error = 0;
    return error;
}
