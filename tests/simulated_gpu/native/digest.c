#include "digest.h"

#include "call.h"
#include "memory.h"

/* Reading every byte of a real model for each token would be slow, so large matrices are sampled:
 * the start of every page, and the end of the matrix. */
enum { READ_WHOLE_UP_TO = 256 << 10, SAMPLE_BYTES = 64, SAMPLE_STRIDE = 4096 };

static uint64_t digest, adopted;

uint64_t mix(uint64_t state, uint64_t value)
{
    state = (state ^ value) * 0x9e3779b97f4a7c15 + 1;
    return state ^ state >> 32;
}

void reset_weight_digest(void)
{
    digest = adopted = 0;
}

static int digest_sample(uint64_t address, size_t size)
{
    uint64_t words[SAMPLE_BYTES / sizeof(uint64_t)] = {0};
    TRY(device_read(words, address, size < SAMPLE_BYTES ? size : SAMPLE_BYTES));
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        digest = mix(digest, words[i]);
    return 0;
}

int digest_weights(uint64_t address, size_t size)
{
    TRY(check_access(address, size, READ));
    size_t stride = size <= READ_WHOLE_UP_TO ? SAMPLE_BYTES : SAMPLE_STRIDE;
    for (size_t offset = 0; offset < size; offset += stride)
        TRY(digest_sample(address + offset, size - offset));
    return stride == SAMPLE_BYTES ? 0 : digest_sample(address + size - SAMPLE_BYTES, SAMPLE_BYTES);
}

uint64_t own_weight_digest(void)
{
    return digest;
}

void adopt_weight_digest(uint64_t of_all_ranks)
{
    adopted = of_all_ranks;
}

uint64_t weight_digest(void)
{
    return adopted ? adopted : digest;
}
