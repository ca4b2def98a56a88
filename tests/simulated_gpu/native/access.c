/* Reads and writes as the device performs them, with its page protection. */
#include <string.h>
#include <sys/mman.h>

#include "call.h"
#include "context.h"
#include "memory.h"

enum { PAGE = 4096, HOLE_PUNCH_THRESHOLD = 1 << 20 };

/* A copy between devices needs no peer access, so the owning device's rights count too. */
static enum access rights_to(const struct region *region)
{
    return region->access[active_ordinal()] | region->access[region->allocation->ordinal];
}

int check_access(uint64_t address, size_t size, enum access needed)
{
    const char *verb = needed == READ ? "read" : "write";
    if (size > 0 && address < PAGE)
        return illegal_address(verb, address, size);
    if (!is_device_address(address))
        return 0;
    for (uint64_t at = address; at - address < size;) {
        const struct region *region = find_device_memory(at);
        if (!region || (rights_to(region) & needed) != needed)
            return illegal_address(verb, address, size);
        at = region->start + region->size;
    }
    return 0;
}

/* Where the CPU finds a checked address. Shortens `size` to what is contiguous there. */
static char *translate(uint64_t address, size_t *size)
{
    if (!is_device_address(address))
        return (char *)address;
    const struct region *region = find_device_memory(address);
    size_t offset = address - region->start;
    if (*size > region->size - offset)
        *size = region->size - offset;
    return region->allocation->bytes + offset;
}

int device_copy(uint64_t destination, uint64_t source, size_t size)
{
    TRY(check_access(source, size, READ));
    TRY(check_access(destination, size, READ_WRITE));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done;
        char *to = translate(destination + done, &piece);
        const char *from = translate(source + done, &piece);
        memmove(to, from, piece);
    }
    return 0;
}

int device_read(void *destination, uint64_t source, size_t size)
{
    return device_copy((uint64_t)destination, source, size);
}

int device_write(uint64_t destination, const void *source, size_t size)
{
    return device_copy(destination, (uint64_t)source, size);
}

/* Punching a hole keeps a zeroed pool of several GiB out of the host's memory. */
static void zero(char *bytes, size_t size)
{
    size_t head = -(uintptr_t)bytes % PAGE;
    size_t body = size >= HOLE_PUNCH_THRESHOLD ? (size - head) / PAGE * PAGE : 0;
    if (body && madvise(bytes + head, body, MADV_REMOVE) == 0) {
        memset(bytes, 0, head);
        memset(bytes + head + body, 0, size - head - body);
    } else {
        memset(bytes, 0, size);
    }
}

static void repeat(char *bytes, size_t size, uint64_t value, size_t width)
{
    memcpy(bytes, &value, width < size ? width : size);
    for (size_t done = width; done < size; done *= 2)
        memcpy(bytes + done, bytes, done < size - done ? done : size - done);
}

int device_fill(uint64_t destination, uint64_t value, size_t width, size_t count)
{
    size_t size = width * count;
    TRY(check_access(destination, size, READ_WRITE));
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done;
        char *bytes = translate(destination + done, &piece);
        if (value == 0)
            zero(bytes, piece);
        else
            repeat(bytes, piece, value, width);
    }
    return 0;
}
