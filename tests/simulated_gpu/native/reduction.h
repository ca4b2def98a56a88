/* The arithmetic of collectives. Types and operators have NCCL's numbers. */
#pragma once

#include <stddef.h>

enum reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, REDUCTIONS };

/* Combines each of `terms` into the element of `totals` at the same place. */
typedef void (*reducer)(enum reduction reduction, void *totals, const void *terms, size_t count);

struct element_type {
    size_t size;
    reducer reduce; /* NULL for a type that can only be copied */
};

/* NULL if NCCL has no such type. */
const struct element_type *find_element_type(unsigned number);
