/* This process's view of device memory.
 *
 * Device addresses come from a range that the CPU can never touch, so dereferencing one crashes as
 * it would on a GPU. The simulation reaches the bytes through each allocation's `bytes` alias.
 */
#pragma once

#include "ledger.h"

#define GRANULE ((size_t)2 << 20)

/* The values of CUmemAccess_flags. */
enum access { NO_ACCESS = 0, READ = 1, READ_WRITE = 3 };

struct allocation {
    struct ledger_entry entry;
    char link_name[NAME_BYTES];
    char *bytes;
    int ordinal, references;
    enum hold_reason reason;
    bool exported;
    bool shared_by_ipc; /* in the older way, as by cuIpcGetMemHandle */
    struct extent *saved; /* the contents, while the process is checkpointed */
    struct allocation *previous, *next;
};

int create_allocation(int ordinal, size_t size, enum hold_reason reason, struct allocation **out);
int import_allocation(int fd, struct allocation **out);
void release_allocation(struct allocation *allocation);

/* Whether any allocation was imported or has been exported. */
bool holds_shared_memory(void);
bool holds_ipc_memory(void);
/* Moves the contents of every allocation into private host memory, and frees the device's. */
void evict_allocations(void);
/* The reverse. If they do not all fit, none stays on a device. */
int reload_allocations(void);

void close_journal(void);
/* Starts a new journal from the current mappings. */
void restart_journal(void);

enum region_kind { RESERVATION, VMM_MAPPING, MALLOC, PINNED_HOST, REGION_KINDS };

struct region {
    uint64_t start;
    size_t size;
    struct allocation *allocation;
    enum access access[MAX_DEVICES]; /* by ordinal */
    uint64_t mapped_after_launch;
};

/* Zero when addresses run out. Addresses are never reused, so stale pointers always fault. */
uint64_t take_device_addresses(size_t size, size_t alignment);
bool is_device_address(uint64_t address);

/* A region's pointer is valid until the next addition or removal of that kind. */
struct region *add_region(enum region_kind kind, uint64_t start, size_t size);
void remove_region(enum region_kind kind, struct region *region);
struct region *find_overlap(enum region_kind kind, uint64_t start, size_t size);
struct region *find_region(enum region_kind kind, uint64_t address);
struct region *find_device_memory(uint64_t address);

/* Accesses by the active device, to device or host memory. An illegal one changes no byte. */
int check_access(uint64_t address, size_t size, enum access needed);
int device_copy(uint64_t destination, uint64_t source, size_t size);
int device_read(void *destination, uint64_t source, size_t size);
int device_write(uint64_t destination, const void *source, size_t size);
/* Repeats the low `width` bytes of `value`. */
int device_fill(uint64_t destination, uint64_t value, size_t width, size_t count);
