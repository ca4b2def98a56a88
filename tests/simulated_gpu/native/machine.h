/* What every process that uses the simulated devices shares, through one state directory:
 *
 *   machine             struct machine_state, mapped by everyone; also the machine-wide lock
 *   memory/             one sparse file per physical allocation (ledger.c)
 *   holders/<process>/  hard links to the allocations that a process holds (ledger.c)
 *   calls/<process>     call counters (call.c)
 *   mappings/<process>  journal of VMM mappings (vmm.c)
 *   checkpoints         log of the checkpoint calls (checkpoint_api.c)
 *
 * The Python wrapper loads machine.c, ledger.c and identity.c as a library of their own, so it
 * shares this code without loading a CUDA driver into the test process.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 8, MAX_FAULTS = 64, XID_HISTORY = 256, NAME_BYTES = 56, UUID_TEXT_BYTES = 41 };

/* Faults that are not errors. The Python wrapper knows these values. */
enum { FAULT_HANG = -1, FAULT_NO_EFFECT = -2 };

struct fault {
    char function[NAME_BYTES];
    int error, skip, times;
    uint64_t process;
};

/* What NVML tells of a device's health. The Python wrapper knows this order. */
enum gauge {
    ECC_DISABLED,
    ECC_CORRECTED,
    ECC_UNCORRECTED,
    ROWS_CORRECTABLE,
    ROWS_UNCORRECTABLE,
    ROWS_PENDING,
    ROWS_FAILED,
    RECOVERY_ACTION,
    LOST,
    COMPUTE_MODE,
    GAUGES
};

struct xid {
    int device, code;
    unsigned instance; /* the MIG instance that it concerns, or UINT_MAX */
};

/* What kind of card every device is. The Python wrapper knows this layout. */
struct card {
    char name[NAME_BYTES];
    int major, minor, multiprocessors, shared_bytes_per_multiprocessor, l2_bytes;
    bool integrated;
    bool mig; /* CUDA sees one instance of each device, which has all of its memory */
};

struct machine_state {
    int devices;
    struct card card;
    uint64_t memory_bytes, context_bytes;
    double reclaim_seconds;
    uint64_t last_serial;
    uint64_t peak_bytes[MAX_DEVICES];
    char driver_version[NAME_BYTES];
    uint64_t gauges[MAX_DEVICES][GAUGES];
    int fault_count, times_cleared;
    struct fault faults[MAX_FAULTS];
    uint64_t xid_count;
    struct xid xids[XID_HISTORY];
};

struct machine {
    int directory;
    struct machine_state *state;
};

/* Both return NULL on failure. */
struct machine *machine_create(const char *path, int devices, const struct card *card,
                               uint64_t memory_bytes, uint64_t context_bytes);
struct machine *machine_open(const char *path);
void machine_close(struct machine *machine);

/* Holds the machine-wide lock until the end of the enclosing block. */
#define LOCK_MACHINE(machine) \
    int machine_lock_fd __attribute__((cleanup(machine_unlock))) = machine_lock(machine)
int machine_lock(struct machine *machine);
void machine_unlock(const int *fd);

/* The UUID of a device, or of its MIG instance. */
void machine_uuid(int device, bool instance, unsigned char bytes[16]);
void machine_uuid_text(int device, bool instance, char text[UUID_TEXT_BYTES]);

/* A process is an identity (identity.h). Zero matches every process. */
bool machine_add_fault(struct machine *machine, const char *function, int error, int skip,
                       int times, uint64_t process);
void machine_clear_faults(struct machine *machine);
/* The error that this call of `function` must return, or zero. `pid` is the process that the call
 * concerns, with zero for the caller. A hang lasts until the faults are cleared. */
int machine_take_fault(struct machine *machine, const char *function, int pid);

void machine_set_reclaim_delay(struct machine *machine, double seconds);
void machine_raise_xid(struct machine *machine, int device, int code, unsigned instance);
void machine_set_gauge(struct machine *machine, int device, enum gauge gauge, uint64_t value);
void machine_set_driver_version(struct machine *machine, const char *version);
/* 580 for version 580.65.06. */
int machine_driver_branch(struct machine *machine);
