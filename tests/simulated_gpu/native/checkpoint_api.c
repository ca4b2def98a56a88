/* The checkpoint functions, which act on another process. */
#include <cuda.h>
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "call.h"
#include "checkpoint.h"
#include "context.h"
#include "device.h"

enum { OLDEST_DRIVER = 570, OLDEST_DRIVER_THAT_MOVES = 580 };

struct target {
    int fd, pidfd;
    struct mailbox *mailbox;
};

#define TARGET(name) struct target name __attribute__((cleanup(disconnect))) = {-1, -1, MAP_FAILED}

static void disconnect(struct target *target)
{
    if (target->mailbox != MAP_FAILED)
        munmap(target->mailbox, sizeof *target->mailbox);
    close(target->fd);
    close(target->pidfd);
}

static int open_mailbox(int pid)
{
    char text[64];
    snprintf(text, sizeof text, "/proc/%d/fd", pid);
    DIR *descriptors = opendir(text);
    if (!descriptors)
        return -1;
    int fd = -1;
    for (struct dirent *name; fd < 0 && (name = readdir(descriptors));) {
        char link[64] = "";
        if (readlinkat(dirfd(descriptors), name->d_name, link, sizeof link - 1) > 0 &&
            strcmp(link, "/memfd:" MAILBOX_NAME " (deleted)") == 0)
            fd = openat(dirfd(descriptors), name->d_name, O_RDWR | O_CLOEXEC);
    }
    closedir(descriptors);
    return fd;
}

static int connect_to(int pid, const char *function, enum precondition precondition,
                      struct target *target)
{
    LOCK_PROCESS();
    TRY(begin_call(function, precondition, pid));
    if (!this_machine() || machine_driver_branch(this_machine()) < OLDEST_DRIVER)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (pid == getpid())
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "only another process can be the target");
    if ((target->pidfd = syscall(SYS_pidfd_open, pid, 0)) < 0)
        return CUDA_ERROR_INVALID_VALUE;
    target->fd = open_mailbox(pid);
    target->mailbox =
        mmap(NULL, sizeof *target->mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, target->fd, 0);
    return target->mailbox == MAP_FAILED ? CUDA_ERROR_NOT_INITIALIZED : 0;
}

static bool withdraw(struct mailbox *mailbox)
{
    return atomic_compare_exchange_strong(&mailbox->phase, &(int){POSTED}, IDLE);
}

static int wait_until_idle(const struct target *target, unsigned timeout_milliseconds)
{
    for (unsigned waited = 0; target->mailbox->phase != IDLE; waited++) {
        if (timeout_milliseconds && waited >= timeout_milliseconds && withdraw(target->mailbox))
            return CUDA_ERROR_NOT_READY;
        if (poll(&(struct pollfd){target->pidfd, POLLIN, 0}, 1, 1) > 0)
            return refuse(CUDA_ERROR_INVALID_VALUE, "the process has died");
    }
    return 0;
}

static int send_request(const struct target *target, const struct request *request)
{
    struct mailbox *mailbox = target->mailbox;
    flock(target->fd, LOCK_EX);
    withdraw(mailbox); /* An earlier caller may have been killed. */
    TRY(wait_until_idle(target, 0));
    mailbox->request = *request;
    mailbox->phase = POSTED;
    sem_post(&mailbox->doorbell);
    TRY(wait_until_idle(target, request->timeout_milliseconds));
    return mailbox->result;
}

static int check_reserved(const void *arguments, size_t used, size_t size)
{
    for (size_t i = used; arguments && i < size; i++)
        if (((const char *)arguments)[i])
            return refuse(CUDA_ERROR_INVALID_VALUE, "reserved fields must be zero");
    return 0;
}

/* -1 also for a hidden device: a map that names one is reported to fail on the real driver. */
static int find_visible_device(const CUuuid *uuid)
{
    for (int device = 0; device < this_machine()->state->devices; device++) {
        unsigned char bytes[16];
        machine_uuid(device, this_card()->mig, bytes);
        if (memcmp(bytes, uuid->bytes, sizeof bytes) == 0 && ordinal_of(device) >= 0)
            return device;
    }
    return -1;
}

static int read_moves(const CUcheckpointRestoreArgs *arguments, int moves[MAX_DEVICES])
{
    for (int device = 0; device < MAX_DEVICES; device++)
        moves[device] = device;
    if (!arguments || arguments->gpuPairsCount == 0)
        return 0;
    if (machine_driver_branch(this_machine()) < OLDEST_DRIVER_THAT_MOVES)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "this driver cannot restore on other devices");
    unsigned sources = 0, destinations = 0, devices = this_machine()->state->devices;
    for (unsigned i = 0; i < arguments->gpuPairsCount; i++) {
        int from = find_visible_device(&arguments->gpuPairs[i].oldUuid);
        int to = find_visible_device(&arguments->gpuPairs[i].newUuid);
        if (from < 0 || to < 0)
            return refuse(CUDA_ERROR_INVALID_VALUE, "pair %u names an unknown or hidden device", i);
        moves[from] = to;
        sources |= 1 << from;
        destinations |= 1 << to;
    }
    if (arguments->gpuPairsCount != devices || (sources & destinations) != (1u << devices) - 1)
        return refuse(CUDA_ERROR_INVALID_VALUE, "each side must list every device once");
    return 0;
}

static int try_step(const char *function, int pid, enum step step, const void *arguments)
{
    TARGET(target);
    TRY(connect_to(pid, function, step == RESTORE ? NEEDS_INIT : NEEDS_NOTHING, &target));
    struct request request = {.step = step, .caller_job = own_job()};
    size_t used = 0;
    if (step == LOCK && arguments) {
        request.timeout_milliseconds = ((const CUcheckpointLockArgs *)arguments)->timeoutMs;
        used = offsetof(CUcheckpointLockArgs, reserved0);
    } else if (step == RESTORE) {
        TRY(read_moves(arguments, request.moves));
        used = offsetof(CUcheckpointRestoreArgs, gpuPairsCount) + sizeof(unsigned);
    }
    /* The arguments of all four steps have one size. */
    TRY(check_reserved(arguments, used, sizeof(CUcheckpointLockArgs)));
    return send_request(&target, &request);
}

/* Appends "step pid error" to the log that the Python wrapper reads. */
static int run_step(const char *function, int pid, enum step step, const void *arguments)
{
    static const char *const NAMES[] = {
        [LOCK] = "lock", [CHECKPOINT] = "checkpoint", [RESTORE] = "restore", [UNLOCK] = "unlock"};
    int error = try_step(function, pid, step, arguments);
    if (error == FAULT_NO_EFFECT)
        error = 0;
    if (this_machine()) {
        int log = openat(this_machine()->directory, "checkpoints",
                         O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
        dprintf(log, "%s %d %d\n", NAMES[step], pid, error);
        close(log);
    }
    return error;
}

CUresult cuCheckpointProcessGetRestoreThreadId(int pid, int *thread_id)
{
    TARGET(target);
    TRY(connect_to(pid, __func__, NEEDS_NOTHING, &target));
    *thread_id = target.mailbox->thread_id;
    return 0;
}

CUresult cuCheckpointProcessGetState(int pid, CUprocessState *state)
{
    TARGET(target);
    TRY(connect_to(pid, __func__, NEEDS_NOTHING, &target));
    *state = target.mailbox->state;
    return 0;
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *arguments)
{
    return run_step(__func__, pid, LOCK, arguments);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments)
{
    return run_step(__func__, pid, CHECKPOINT, arguments);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments)
{
    return run_step(__func__, pid, RESTORE, arguments);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *arguments)
{
    return run_step(__func__, pid, UNLOCK, arguments);
}
