/* The side of a checkpoint that runs in the process being checkpointed. */
#include <cuda.h>
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "call.h"
#include "checkpoint.h"
#include "context.h"
#include "memory.h"

#define JOB_VARIABLE "CUDA_CHECKPOINT_JOB_FILE"

enum { OLDEST_DRIVER_WITH_JOBS = 610, NEW_JOB_BYTES = 4 };

static struct mailbox *mailbox;
static int mailbox_fd;

static bool holds_exported_descriptor(void)
{
    bool found = false;
    struct ledger_entry entry;
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *name; !found && (name = readdir(descriptors));)
        found = name->d_name[0] != '.' && ledger_describe(atoi(name->d_name), &entry);
    closedir(descriptors);
    return found;
}

/* Every API call needs the process lock, so holding it blocks them all. */
static int lock(const struct request *request)
{
    return process_lock_within(request->timeout_milliseconds) ? 0 : CUDA_ERROR_NOT_READY;
}

struct job own_job(void)
{
    struct stat status;
    if (!getenv(JOB_VARIABLE) || stat(getenv(JOB_VARIABLE), &status))
        return (struct job){};
    return (struct job){status.st_dev, status.st_ino};
}

/* The job's file has a byte for each of its processes that is checkpointed. So a restore needs the
 * file as the checkpoint left it, and a second restore needs a copy of that. */
static int count_in_job(const struct request *request, int change)
{
    if (!holds_ipc_memory())
        return 0;
    struct job job = own_job();
    if (machine_driver_branch(this_machine()) < OLDEST_DRIVER_WITH_JOBS || !job.inode)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "memory is shared by IPC, outside a job");
    if (job.device != request->caller_job.device || job.inode != request->caller_job.inode)
        return refuse(CUDA_ERROR_INVALID_VALUE, "the caller is not in the process's job");
    struct stat status;
    stat(getenv(JOB_VARIABLE), &status);
    if (status.st_size < NEW_JOB_BYTES || status.st_size + change < NEW_JOB_BYTES)
        return refuse(CUDA_ERROR_ILLEGAL_STATE, "the job's file is not in that state");
    return truncate(getenv(JOB_VARIABLE), status.st_size + change) ? CUDA_ERROR_UNKNOWN : 0;
}

static int checkpoint(const struct request *request)
{
    if (holds_shared_memory())
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "imported or exported memory is mapped or held");
    if (holds_exported_descriptor())
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "a descriptor of device memory is open");
    TRY(count_in_job(request, 1));
    evict_allocations();
    leave_ledger();
    close_journal();
    detach_counters();
    return 0;
}

static int restore(const struct request *request)
{
    TRY(count_in_job(request, -1));
    rejoin_ledger(request->moves);
    int error = reload_allocations();
    if (error)
        mailbox->state = CU_PROCESS_STATE_FAILED;
    else
        restart_journal();
    return error;
}

static int unlock(const struct request *)
{
    process_unlock(NULL);
    return 0;
}

static const struct transition {
    const char *function;
    int (*run)(const struct request *);
    int from, to;
} TRANSITIONS[] = {
    [LOCK] = {"cuCheckpointProcessLock", lock, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED},
    [CHECKPOINT] = {"cuCheckpointProcessCheckpoint", checkpoint, CU_PROCESS_STATE_LOCKED,
                    CU_PROCESS_STATE_CHECKPOINTED},
    [RESTORE] = {"cuCheckpointProcessRestore", restore, CU_PROCESS_STATE_CHECKPOINTED,
                 CU_PROCESS_STATE_LOCKED},
    [UNLOCK] = {"cuCheckpointProcessUnlock", unlock, CU_PROCESS_STATE_LOCKED,
                CU_PROCESS_STATE_RUNNING},
};

static int perform(const struct request *request)
{
    const struct transition *transition = &TRANSITIONS[request->step];
    set_running_function(transition->function);
    if (mailbox->state != transition->from)
        return refuse(CUDA_ERROR_ILLEGAL_STATE, "the process is in state %d", mailbox->state);
    TRY(transition->run(request));
    mailbox->state = transition->to;
    return 0;
}

static void *serve(void *)
{
    mailbox->thread_id = gettid();
    for (;;) {
        sem_wait(&mailbox->doorbell);
        if (atomic_compare_exchange_strong(&mailbox->phase, &(int){POSTED}, TAKEN)) {
            mailbox->result = perform(&mailbox->request);
            mailbox->phase = IDLE;
        }
    }
    return NULL;
}

void start_checkpoint_thread(void)
{
    mailbox_fd = memfd_create(MAILBOX_NAME, MFD_CLOEXEC);
    mailbox = MAP_FAILED;
    if (ftruncate(mailbox_fd, sizeof *mailbox) == 0)
        mailbox = mmap(NULL, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, mailbox_fd, 0);
    if (mailbox == MAP_FAILED) {
        perror("simulated GPU: cannot create the checkpoint mailbox");
        abort();
    }
    sem_init(&mailbox->doorbell, true, 0);

    /* The application's signals are not for this thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void close_mailbox(void)
{
    munmap(mailbox, sizeof *mailbox);
    close(mailbox_fd);
}
