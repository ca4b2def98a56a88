/* Which addresses mean what: one sorted table of disjoint regions for each kind. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"
#include "memory.h"

#define DEVICE_ADDRESS_BYTES ((uint64_t)8 << 40)

static struct table {
    struct region *regions;
    size_t count;
} tables[REGION_KINDS];

static uint64_t first_address, next_address;

uint64_t take_device_addresses(size_t size, size_t alignment)
{
    if (!first_address) {
        /* Any file will do. CRIU would keep tables for every page of an anonymous range. */
        int fd = openat(this_machine()->directory, "machine", O_RDONLY | O_CLOEXEC);
        void *range = mmap(NULL, DEVICE_ADDRESS_BYTES, PROT_NONE, MAP_SHARED, fd, 0);
        close(fd);
        if (range == MAP_FAILED)
            return 0;
        first_address = next_address = (uint64_t)range;
    }
    if (alignment < GRANULE)
        alignment = GRANULE;
    uint64_t start = (next_address + alignment - 1) & ~(alignment - 1);
    if (size > DEVICE_ADDRESS_BYTES || !is_device_address(start + size))
        return 0;
    /* The gap makes an overrun fault instead of landing in a neighbour. */
    next_address = start + size + GRANULE;
    return start;
}

bool is_device_address(uint64_t address)
{
    return first_address && address - first_address < DEVICE_ADDRESS_BYTES;
}

static size_t first_ending_after(const struct table *table, uint64_t address)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->regions[middle].start + table->regions[middle].size > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

struct region *add_region(enum region_kind kind, uint64_t start, size_t size)
{
    struct table *table = &tables[kind];
    size_t index = first_ending_after(table, start);
    table->regions = reallocarray(table->regions, table->count + 1, sizeof(struct region));
    struct region *region = &table->regions[index];
    memmove(region + 1, region, (table->count++ - index) * sizeof *region);
    *region = (struct region){.start = start, .size = size};
    return region;
}

void remove_region(enum region_kind kind, struct region *region)
{
    struct table *table = &tables[kind];
    if (region->allocation)
        release_allocation(region->allocation);
    size_t following = --table->count - (region - table->regions);
    memmove(region, region + 1, following * sizeof *region);
}

struct region *find_overlap(enum region_kind kind, uint64_t start, size_t size)
{
    struct table *table = &tables[kind];
    size_t index = first_ending_after(table, start);
    if (index == table->count || table->regions[index].start >= start + size)
        return NULL;
    return &table->regions[index];
}

struct region *find_region(enum region_kind kind, uint64_t address)
{
    return find_overlap(kind, address, 1);
}

struct region *find_device_memory(uint64_t address)
{
    struct region *mapping = find_region(VMM_MAPPING, address);
    return mapping ? mapping : find_region(MALLOC, address);
}
