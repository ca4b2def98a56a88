#include "ledger.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "identity.h"

static const uint64_t ENTRY_MAGIC = 0x53494d2d47505521;

static DIR *open_listing(int parent, const char *name)
{
    return fdopendir(openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

static const char *next_name(DIR *listing)
{
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        if (entry->d_name[0] != '.')
            return entry->d_name;
    return NULL;
}

static bool is_locked(int parent, const char *name)
{
    int fd = openat(parent, name, O_RDONLY | O_CLOEXEC);
    bool locked = flock(fd, LOCK_EX | LOCK_NB) != 0;
    flock(fd, LOCK_UN);
    close(fd);
    return locked;
}

/* Nobody is told of a death, so its time is when someone first looked. */
static double seconds_since_death(int holder)
{
    struct stat marker;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (fstatat(holder, ".died", &marker, 0) != 0) {
        close(openat(holder, ".died", O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
        return 0;
    }
    return (now.tv_sec - marker.st_mtim.tv_sec) + (now.tv_nsec - marker.st_mtim.tv_nsec) / 1e9;
}

static void reclaim_from_the_dead(struct machine *machine)
{
    DIR *holders = open_listing(machine->directory, "holders");
    for (const char *process; (process = next_name(holders));) {
        if (is_locked(dirfd(holders), process))
            continue;
        DIR *links = open_listing(dirfd(holders), process);
        if (links && seconds_since_death(dirfd(links)) >= machine->state->reclaim_seconds) {
            for (const char *link; (link = next_name(links));)
                unlinkat(dirfd(links), link, 0);
            unlinkat(dirfd(links), ".died", 0);
            unlinkat(dirfd(holders), process, AT_REMOVEDIR);
        }
        closedir(links);
    }
    closedir(holders);
}

/* Deletes what nobody keeps alive and adds up the rest. Needs the machine lock. */
static uint64_t sweep(struct machine *machine, int device)
{
    reclaim_from_the_dead(machine);
    uint64_t used = 0;
    DIR *memory = open_listing(machine->directory, "memory");
    for (const char *name; (name = next_name(memory));) {
        struct stat file;
        if (fstatat(dirfd(memory), name, &file, 0) != 0)
            continue;
        if (file.st_nlink == 1 && !is_locked(dirfd(memory), name))
            unlinkat(dirfd(memory), name, 0);
        else if (atoi(name) == device)
            used += file.st_size - sizeof(struct ledger_entry);
    }
    closedir(memory);
    return used;
}

static void entry_path(const struct ledger_entry *entry, char path[NAME_BYTES])
{
    snprintf(path, NAME_BYTES, "memory/%d-%" PRIu64, entry->device, entry->serial);
}

static int open_locked(struct machine *machine, const struct ledger_entry *entry, int flags)
{
    char path[NAME_BYTES];
    entry_path(entry, path);
    int fd = openat(machine->directory, path, O_RDWR | O_CLOEXEC | flags, 0600);
    flock(fd, LOCK_SH);
    return fd;
}

int ledger_allocate(struct machine *machine, int device, uint64_t size)
{
    LOCK_MACHINE(machine);
    struct machine_state *state = machine->state;
    uint64_t used = sweep(machine, device);
    if (size > state->memory_bytes - used)
        return -1;
    struct ledger_entry entry = {ENTRY_MAGIC, ++state->last_serial, size, device};
    int fd = open_locked(machine, &entry, O_CREAT | O_EXCL);
    if (pwrite(fd, &entry, sizeof entry, size) != sizeof entry) {
        perror("simulated GPU: cannot back an allocation with a file");
        close(fd);
        return -1;
    }
    if (used + size > state->peak_bytes[device])
        state->peak_bytes[device] = used + size;
    return fd;
}

bool ledger_describe(int fd, struct ledger_entry *entry)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) &&
           pread(fd, entry, sizeof *entry, file.st_size - sizeof *entry) == sizeof *entry &&
           entry->magic == ENTRY_MAGIC;
}

int ledger_share(struct machine *machine, const struct ledger_entry *entry)
{
    return open_locked(machine, entry, 0);
}

int ledger_join(struct machine *machine)
{
    LOCK_MACHINE(machine);
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "holders/%" PRIu64 "-%" PRIu64, process_identity(0),
             ++machine->state->last_serial);
    mkdirat(machine->directory, path, 0700);
    int holder = openat(machine->directory, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    flock(holder, LOCK_SH);
    return holder;
}

bool ledger_hold(struct machine *machine, int holder, const struct ledger_entry *entry,
                 enum hold_reason reason, char link_name[NAME_BYTES])
{
    LOCK_MACHINE(machine);
    char path[NAME_BYTES];
    entry_path(entry, path);
    snprintf(link_name, NAME_BYTES, "%c%d-%" PRIu64, reason, entry->device,
             ++machine->state->last_serial);
    return linkat(machine->directory, path, holder, link_name, 0) == 0;
}

uint64_t ledger_used(struct machine *machine, int device)
{
    LOCK_MACHINE(machine);
    return sweep(machine, device);
}

uint64_t ledger_peak(struct machine *machine, int device)
{
    LOCK_MACHINE(machine);
    return machine->state->peak_bytes[device];
}

void ledger_reset_peak(struct machine *machine, int device)
{
    LOCK_MACHINE(machine);
    machine->state->peak_bytes[device] = sweep(machine, device);
}

/* Imported memory is charged to nobody but its creator. */
static bool measure_user(DIR *links, int device, uint64_t *bytes)
{
    bool has_context = false;
    *bytes = 0;
    for (const char *link; (link = next_name(links));) {
        struct stat file;
        if (link[0] == HOLD_IMPORTED || atoi(link + 1) != device ||
            fstatat(dirfd(links), link, &file, 0) != 0)
            continue;
        has_context |= link[0] == HOLD_CONTEXT;
        *bytes += file.st_size - sizeof(struct ledger_entry);
    }
    return has_context;
}

int ledger_users(struct machine *machine, int device, struct ledger_user *users, int capacity)
{
    LOCK_MACHINE(machine);
    int count = 0;
    DIR *holders = open_listing(machine->directory, "holders");
    for (const char *process; count < capacity && (process = next_name(holders));) {
        if (!is_locked(dirfd(holders), process))
            continue;
        DIR *links = open_listing(dirfd(holders), process);
        if (measure_user(links, device, &users[count].bytes))
            users[count++].pid = pid_of(strtoull(process, NULL, 10));
        closedir(links);
    }
    closedir(holders);
    return count;
}
