/* Device-wide memory accounting that stays right across processes and after SIGKILL.
 *
 * An allocation is a sparse file in memory/. It is in use while either of these exists:
 *   - a descriptor with a shared flock: what an export hands out. The kernel keeps the lock for as
 *     long as any copy of the descriptor is open, in any process;
 *   - a hard link in holders/<process>/: a handle or a mapping. A process locks its directory for
 *     life, so an unlocked one belongs to the dead, and is emptied after the reclaim delay.
 */
#pragma once

#include "machine.h"

/* Stored after the allocation's bytes, so that a descriptor describes itself. */
struct ledger_entry {
    uint64_t magic, serial, size;
    int device;
};

enum hold_reason { HOLD_CONTEXT = 'c', HOLD_CREATED = 'm', HOLD_IMPORTED = 'i' };

struct ledger_user {
    int pid;
    uint64_t bytes;
};

/* Returns a descriptor that keeps the new allocation alive, or -1 if it does not fit. */
int ledger_allocate(struct machine *machine, int device, uint64_t size);
bool ledger_describe(int fd, struct ledger_entry *entry);
/* Returns another descriptor that keeps the allocation alive. */
int ledger_share(struct machine *machine, const struct ledger_entry *entry);

/* Returns this process's holder directory, which must stay open until it dies. */
int ledger_join(struct machine *machine);
/* Keeps the allocation alive until `link_name` is removed from the holder directory. */
bool ledger_hold(struct machine *machine, int holder, const struct ledger_entry *entry,
                 enum hold_reason reason, char link_name[NAME_BYTES]);

uint64_t ledger_used(struct machine *machine, int device);
uint64_t ledger_peak(struct machine *machine, int device);
void ledger_reset_peak(struct machine *machine, int device);
/* Lists the live processes that have a context on the device. Returns how many it listed. */
int ledger_users(struct machine *machine, int device, struct ledger_user *users, int capacity);
