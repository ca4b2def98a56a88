/* What every process that uses the simulated devices shares, through one state directory:
 *
 *   machine             struct machine_state, mapped by everyone; also the machine-wide lock
 *   memory/             one sparse file per physical allocation (ledger.c)
 *   holders/<process>/  hard links to the allocations that a process holds (ledger.c)
 *   calls/<pid>         call counters (call.c)
 *   mappings/<pid>      journal of VMM mappings (vmm.c)
 *
 * The Python wrapper loads machine.c and ledger.c as a library of their own, so it shares this
 * code without loading a CUDA driver into the test process.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 8, MAX_FAULTS = 64, XID_HISTORY = 256, NAME_BYTES = 56, UUID_TEXT_BYTES = 41 };

struct fault {
    char function[NAME_BYTES];
    int error, skip, times, pid;
};

struct xid {
    int device, code;
};

struct machine_state {
    int devices;
    uint64_t memory_bytes, context_bytes;
    double reclaim_seconds;
    uint64_t last_serial;
    uint64_t peak_bytes[MAX_DEVICES];
    int fault_count;
    struct fault faults[MAX_FAULTS];
    uint64_t xid_count;
    struct xid xids[XID_HISTORY];
};

struct machine {
    int directory;
    struct machine_state *state;
};

/* Both return NULL on failure. */
struct machine *machine_create(const char *path, int devices, uint64_t memory_bytes,
                               uint64_t context_bytes);
struct machine *machine_open(const char *path);
void machine_close(struct machine *machine);

/* Holds the machine-wide lock until the end of the enclosing block. */
#define LOCK_MACHINE(machine) \
    int machine_lock_fd __attribute__((cleanup(machine_unlock))) = machine_lock(machine)
int machine_lock(struct machine *machine);
void machine_unlock(const int *fd);

void machine_uuid(int device, unsigned char bytes[16]);
void machine_uuid_text(int device, char text[UUID_TEXT_BYTES]);

/* A pid of zero matches every process. */
bool machine_add_fault(struct machine *machine, const char *function, int error, int skip,
                       int times, int pid);
void machine_clear_faults(struct machine *machine);
/* The error that this call of `function` must return, or zero. */
int machine_take_fault(struct machine *machine, const char *function);

void machine_set_reclaim_delay(struct machine *machine, double seconds);
void machine_raise_xid(struct machine *machine, int device, int code);
