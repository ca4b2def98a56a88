#include "context.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "call.h"
#include "checkpoint.h"
#include "device.h"
#include "memory.h"

enum { CONTEXT_STACK_DEPTH = 16 };

struct CUctx_st {
    int references;
    bool retained_by_runtime;
    struct allocation *overhead;
};

static enum { UNINITIALIZED, READY, FORKED } driver_state;
static int holder;
static int visible[MAX_DEVICES], visible_count;
static struct CUctx_st contexts[MAX_DEVICES];
static __thread CUcontext bound, pushed[CONTEXT_STACK_DEPTH];
static __thread int pushed_count;

static int parse_device(const char *word, int devices)
{
    bool instance = this_card()->mig && strncmp(word, "MIG-", 4) == 0;
    if (instance || strncmp(word, "GPU-", 4) == 0) {
        for (int device = 0; device < devices; device++) {
            char uuid[UUID_TEXT_BYTES];
            machine_uuid_text(device, instance, uuid);
            if (strncmp(word, uuid, strlen(word)) == 0)
                return device;
        }
        return -1;
    }
    char *end;
    long device = strtol(word, &end, 10);
    return end != word && device >= 0 && device < devices ? device : -1;
}

/* As in the real driver, the list ends at the first entry that names no new device. */
static void find_visible_devices(int devices)
{
    visible_count = 0;
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (!setting) {
        for (; visible_count < devices; visible_count++)
            visible[visible_count] = visible_count;
        return;
    }
    char *words = strdupa(setting);
    for (const char *word; (word = strsep(&words, ","));) {
        int device = parse_device(word, devices);
        if (device < 0 || ordinal_of(device) >= 0)
            return;
        visible[visible_count++] = device;
    }
}

int initialize_driver(void)
{
    if (driver_state != UNINITIALIZED)
        return require_initialized_driver();
    struct machine *machine = this_machine();
    if (machine)
        find_visible_devices(machine->state->devices);
    if (visible_count == 0)
        return fail(CUDA_ERROR_NO_DEVICE);
    holder = ledger_join(machine);
    driver_state = READY;
    start_checkpoint_thread();
    return 0;
}

int require_initialized_driver(void)
{
    if (driver_state == FORKED)
        return refuse(CUDA_ERROR_NOT_INITIALIZED, "CUDA was initialised before a fork");
    return driver_state == READY ? 0 : fail(CUDA_ERROR_NOT_INITIALIZED);
}

void disown_driver_after_fork(void)
{
    if (driver_state != READY)
        return;
    leave_ledger();
    close_journal();
    close_mailbox();
    driver_state = FORKED;
}

int holder_directory(void)
{
    return holder;
}

void leave_ledger(void)
{
    close(holder);
    holder = -1;
}

void rejoin_ledger(const int moves[MAX_DEVICES])
{
    holder = ledger_join(this_machine());
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        visible[ordinal] = moves[visible[ordinal]];
}

int check_ordinal(int ordinal)
{
    return ordinal >= 0 && ordinal < visible_count ? 0 : fail(CUDA_ERROR_INVALID_DEVICE);
}

int physical_device(int ordinal)
{
    return visible[ordinal];
}

int ordinal_of(int physical)
{
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (visible[ordinal] == physical)
            return ordinal;
    return -1;
}

static int check_compute_mode(int device)
{
    uint64_t mode = this_machine()->state->gauges[device][COMPUTE_MODE];
    struct ledger_user other;
    bool taken = mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS &&
                 ledger_users(this_machine(), device, &other, 1) > 0;
    return taken || mode == CU_COMPUTEMODE_PROHIBITED ? fail(CUDA_ERROR_DEVICE_UNAVAILABLE) : 0;
}

static int retain_context(int ordinal)
{
    TRY(check_ordinal(ordinal));
    CUcontext context = &contexts[ordinal];
    if (context->references == 0) {
        TRY(check_compute_mode(physical_device(ordinal)));
        size_t size = this_machine()->state->context_bytes;
        TRY(create_allocation(ordinal, size, HOLD_CONTEXT, &context->overhead));
    }
    context->references++;
    return 0;
}

static int bind_runtime_context(int ordinal)
{
    TRY(check_ordinal(ordinal));
    if (!contexts[ordinal].retained_by_runtime)
        TRY(retain_context(ordinal));
    contexts[ordinal].retained_by_runtime = true;
    bound = &contexts[ordinal];
    return 0;
}

int require_context(void)
{
    if (!bound || bound->references == 0)
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    return 0;
}

int bind_default_context(void)
{
    return bind_runtime_context(active_ordinal());
}

int active_ordinal(void)
{
    return bound ? bound - contexts : 0;
}

void *primary_context(int ordinal)
{
    return &contexts[ordinal];
}

CUresult cuInit(unsigned flags)
{
    ENTER(NEEDS_NOTHING);
    return flags ? refuse(CUDA_ERROR_INVALID_VALUE, "flags must be zero") : initialize_driver();
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEEDS_INIT);
    *count = visible_count;
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal)
{
    ENTER(NEEDS_HEALTH);
    TRY(retain_context(ordinal));
    *context = &contexts[ordinal];
    return 0;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal)
{
    ENTER(NEEDS_INIT);
    TRY(check_ordinal(ordinal));
    CUcontext context = &contexts[ordinal];
    if (context->references == context->retained_by_runtime)
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "released more often than retained");
    if (--context->references == 0)
        release_allocation(context->overhead);
    return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active)
{
    ENTER(NEEDS_INIT);
    TRY(check_ordinal(ordinal));
    *flags = 0;
    *active = contexts[ordinal].references > 0;
    return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    ENTER(NEEDS_INIT);
    *context = bound;
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTER(NEEDS_INIT);
    bound = context;
    return 0;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    ENTER(NEEDS_INIT);
    if (!context || pushed_count == CONTEXT_STACK_DEPTH)
        return fail(CUDA_ERROR_INVALID_VALUE);
    pushed[pushed_count++] = bound;
    bound = context;
    return 0;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    ENTER(NEEDS_INIT);
    if (!bound)
        return fail(CUDA_ERROR_INVALID_CONTEXT);
    if (context)
        *context = bound;
    bound = pushed_count ? pushed[--pushed_count] : NULL;
    return 0;
}

CUresult cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext context)
{
    ENTER(NEEDS_INIT);
    if (!context && !bound)
        return fail(CUDA_ERROR_INVALID_CONTEXT);
    *ordinal = (context ? context : bound) - contexts;
    return 0;
}

CUresult cuCtxGetDevice(CUdevice *ordinal)
{
    return cuCtxGetDevice_v2(ordinal, NULL);
}

CUresult cuCtxGetLimit(size_t *value, CUlimit)
{
    ENTER(NEEDS_CONTEXT);
    *value = 1 << 20;
    return 0;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = 0;
    ENTER(NEEDS_INIT);
    *count = visible_count;
    return 0;
}

cudaError_t cudaGetDevice(int *ordinal)
{
    ENTER(NEEDS_INIT);
    *ordinal = active_ordinal();
    return 0;
}

cudaError_t cudaSetDevice(int ordinal)
{
    ENTER(NEEDS_INIT);
    return bind_runtime_context(ordinal);
}
