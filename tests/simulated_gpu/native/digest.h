/* A running digest of the weights that matrix multiplications have read.
 *
 * It stands in for the model's arithmetic: equal weights give equal output, and missing, misplaced
 * or overwritten weights change it.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t mix(uint64_t state, uint64_t value);

void reset_weight_digest(void);
int digest_weights(uint64_t address, size_t size);
uint64_t own_weight_digest(void);
/* A collective gives every rank one digest of all their own, as it gives them one result. */
void adopt_weight_digest(uint64_t of_all_ranks);
/* The latest that was adopted since the reset, or else this rank's own. */
uint64_t weight_digest(void);
