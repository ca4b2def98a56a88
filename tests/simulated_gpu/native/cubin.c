/* A launch passes pointers to its arguments but not their sizes, which only the cubin records. */
#include <elf.h>
#include <string.h>

#include "kernel.h"

#define INFO_SECTION_PREFIX ".nv.info."

enum { FORMAT_SIZED = 4, ATTRIBUTE_PARAMETER = 0x17, PARAMETER_SIZE_SHIFT = 18 };

struct record {
    uint8_t format, attribute;
    uint16_t payload_size; /* if the format is FORMAT_SIZED; other formats have no payload */
};

struct parameter {
    uint32_t index;
    uint16_t position, offset;
    uint32_t flags;
};

static const Elf64_Shdr *find_info_section(const char *cubin, const char *kernel)
{
    const Elf64_Ehdr *header = (const void *)cubin;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
        return NULL;
    const Elf64_Shdr *sections = (const void *)(cubin + header->e_shoff);
    const char *names = cubin + sections[header->e_shstrndx].sh_offset;
    size_t prefix = strlen(INFO_SECTION_PREFIX);
    for (int i = 0; i < header->e_shnum; i++) {
        const char *name = names + sections[i].sh_name;
        if (strncmp(name, INFO_SECTION_PREFIX, prefix) == 0 && strcmp(name + prefix, kernel) == 0)
            return &sections[i];
    }
    return NULL;
}

int read_parameter_sizes(const void *cubin, const char *kernel, uint8_t *sizes, int capacity)
{
    const Elf64_Shdr *section = find_info_section(cubin, kernel);
    int count = 0;
    for (size_t at = 0; section && at < section->sh_size;) {
        const struct record *record = (const void *)((const char *)cubin + section->sh_offset + at);
        at += sizeof *record + (record->format == FORMAT_SIZED ? record->payload_size : 0);
        const struct parameter *parameter = (const void *)(record + 1);
        if (record->attribute == ATTRIBUTE_PARAMETER && parameter->position < capacity) {
            sizes[parameter->position] = parameter->flags >> PARAMETER_SIZE_SHIFT;
            count++;
        }
    }
    return count;
}
