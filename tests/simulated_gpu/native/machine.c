#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "identity.h"

static struct machine *map_state(const char *path, int open_flags)
{
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return NULL;
    struct machine_state *state = MAP_FAILED;
    int fd = openat(directory, "machine", O_RDWR | O_CLOEXEC | open_flags, 0600);
    if (fd >= 0) {
        if (ftruncate(fd, sizeof *state) == 0)
            state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
    }
    if (state == MAP_FAILED) {
        close(directory);
        return NULL;
    }
    struct machine *machine = malloc(sizeof *machine);
    *machine = (struct machine){directory, state};
    return machine;
}

struct machine *machine_create(const char *path, int devices, const struct card *card,
                               uint64_t memory_bytes, uint64_t context_bytes)
{
    if (devices < 0 || devices > MAX_DEVICES)
        return NULL;
    struct machine *machine = map_state(path, O_CREAT | O_EXCL);
    if (!machine)
        return NULL;
    const char *subdirectories[] = {"memory", "holders", "calls", "mappings"};
    for (size_t i = 0; i < sizeof subdirectories / sizeof *subdirectories; i++)
        mkdirat(machine->directory, subdirectories[i], 0700);
    machine->state->devices = devices;
    machine->state->card = *card;
    machine->state->memory_bytes = memory_bytes;
    machine->state->context_bytes = context_bytes;
    machine_set_driver_version(machine, "580.65.06");
    return machine;
}

struct machine *machine_open(const char *path)
{
    return map_state(path, 0);
}

void machine_close(struct machine *machine)
{
    munmap(machine->state, sizeof *machine->state);
    close(machine->directory);
    free(machine);
}

/* A fresh descriptor each time, so that the lock also excludes threads and forked children. */
int machine_lock(struct machine *machine)
{
    int fd = openat(machine->directory, "machine", O_RDONLY | O_CLOEXEC);
    while (flock(fd, LOCK_EX) != 0 && errno == EINTR)
        continue;
    return fd;
}

void machine_unlock(const int *fd)
{
    flock(*fd, LOCK_UN);
    close(*fd);
}

void machine_uuid(int device, bool instance, unsigned char bytes[16])
{
    for (int i = 0; i < 16; i++)
        bytes[i] = 0x10 * (device + 1) + i;
    if (instance)
        bytes[0] = ~bytes[0];
}

void machine_uuid_text(int device, bool instance, char text[UUID_TEXT_BYTES])
{
    unsigned char bytes[16];
    machine_uuid(device, instance, bytes);
    text += sprintf(text, instance ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", bytes[i]);
    }
}

bool machine_add_fault(struct machine *machine, const char *function, int error, int skip,
                       int times, uint64_t process)
{
    LOCK_MACHINE(machine);
    struct machine_state *state = machine->state;
    if (state->fault_count == MAX_FAULTS)
        return false;
    struct fault *fault = &state->faults[state->fault_count];
    *fault = (struct fault){.error = error, .skip = skip, .times = times, .process = process};
    snprintf(fault->function, sizeof fault->function, "%s", function);
    __atomic_add_fetch(&state->fault_count, 1, __ATOMIC_RELEASE);
    return true;
}

void machine_clear_faults(struct machine *machine)
{
    LOCK_MACHINE(machine);
    machine->state->fault_count = 0;
    __atomic_add_fetch(&machine->state->times_cleared, 1, __ATOMIC_RELEASE);
}

static bool fault_matches(const struct fault *fault, const char *function, int pid)
{
    return fault->times > 0 && strcmp(fault->function, function) == 0 &&
           (fault->process == 0 || fault->process == process_identity(pid));
}

static int take_fault(struct machine *machine, const char *function, int pid)
{
    struct machine_state *state = machine->state;
    for (int i = 0; i < __atomic_load_n(&state->fault_count, __ATOMIC_ACQUIRE); i++) {
        struct fault *fault = &state->faults[i];
        /* Every call comes through here, so look before paying for the lock. */
        if (!fault_matches(fault, function, pid))
            continue;
        LOCK_MACHINE(machine);
        if (i >= state->fault_count || !fault_matches(fault, function, pid))
            continue;
        if (fault->skip > 0) {
            fault->skip--;
            continue;
        }
        fault->times--;
        return fault->error;
    }
    return 0;
}

int machine_take_fault(struct machine *machine, const char *function, int pid)
{
    int *times_cleared = &machine->state->times_cleared;
    int before = __atomic_load_n(times_cleared, __ATOMIC_ACQUIRE);
    int error = take_fault(machine, function, pid);
    if (error != FAULT_HANG)
        return error;
    while (__atomic_load_n(times_cleared, __ATOMIC_ACQUIRE) == before)
        usleep(5000);
    return 0;
}

void machine_set_reclaim_delay(struct machine *machine, double seconds)
{
    LOCK_MACHINE(machine);
    machine->state->reclaim_seconds = seconds;
}

void machine_raise_xid(struct machine *machine, int device, int code, unsigned instance)
{
    LOCK_MACHINE(machine);
    struct machine_state *state = machine->state;
    state->xids[state->xid_count % XID_HISTORY] = (struct xid){device, code, instance};
    __atomic_add_fetch(&state->xid_count, 1, __ATOMIC_RELEASE);
}

void machine_set_gauge(struct machine *machine, int device, enum gauge gauge, uint64_t value)
{
    __atomic_store_n(&machine->state->gauges[device][gauge], value, __ATOMIC_RELEASE);
}

void machine_set_driver_version(struct machine *machine, const char *version)
{
    snprintf(machine->state->driver_version, sizeof machine->state->driver_version, "%s", version);
}

int machine_driver_branch(struct machine *machine)
{
    return atoi(machine->state->driver_version);
}
