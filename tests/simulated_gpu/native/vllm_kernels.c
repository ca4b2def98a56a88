/* Enough of vLLM's Triton kernels (vllm/v1/worker/gpu) to make it a deterministic language model.
 *
 * The next token is a hash of the weights that the step read and of the request's tokens so far. A
 * request resumed on another engine with the same weights therefore continues as it would have.
 * That needs vLLM's per-request bookkeeping, which also lives on the device. Speculative decoding,
 * pipeline parallelism and sampling parameters are not emulated.
 */
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "digest.h"
#include "kernel.h"
#include "memory.h"

/* Reads an element of a device array into a new variable. */
#define LOAD(type, variable, array, index) \
    type variable;                         \
    TRY(device_read(&variable, (array) + (int64_t)(index) * sizeof(type), sizeof(type)))

#define STORE(type, array, index, value) \
    TRY(device_write((array) + (int64_t)(index) * sizeof(type), &(type){value}, sizeof(type)))

enum { NO_TOKEN = -1 };

/* Each request's tokens: one row of int32 per request slot. */
static struct {
    uint64_t address;
    int32_t row_length;
} token_table;

/* The running step. Dummy runs start none, and their index arrays are junk. */
static struct {
    unsigned row_count;
    struct row {
        int32_t slot, computed, query_start, query_length;
        uint64_t history_digest;
        int32_t sampled_token; /* or NO_TOKEN */
    } *rows;
    uint64_t weight_digest;
    int32_t vocabulary;
} step;

/* vLLM gathers these token ids with kernels that are not emulated, so the ranks kernel, which is
 * given the chosen tokens, completes them. */
static struct {
    uint64_t values, token_ids;
    int32_t columns;
} pending_logprobs;

static int32_t last_integer(const struct triton_launch *launch)
{
    return launch->integers[launch->integer_count - 1];
}

static uint64_t tokens_of(const struct row *row)
{
    return token_table.address + (int64_t)row->slot * token_table.row_length * sizeof(int32_t);
}

/* Assumes 4-byte elements. Wider ones are garbled, but no emulated kernel reads those. */
static int apply_write(const struct triton_launch *launch)
{
    enum { OUTPUT, ROWS, STARTS, CONTENTS, ENDS, SINGLE_GROUP_POINTERS };
    const uint64_t *pointers = launch->pointers;
    if (launch->pointer_count != SINGLE_GROUP_POINTERS)
        return 0;
    int64_t row_length = launch->integer_count ? last_integer(launch) : 1;
    int32_t begin = 0;
    for (unsigned i = 0; i < launch->programs; i++) {
        LOAD(int32_t, row, pointers[ROWS], i);
        LOAD(int32_t, start, pointers[STARTS], i);
        LOAD(int32_t, end, pointers[ENDS], i);
        TRY(device_copy(pointers[OUTPUT] + (row * row_length + start) * sizeof(int32_t),
                        pointers[CONTENTS] + begin * sizeof(int32_t),
                        (end - begin) * sizeof(int32_t)));
        begin = end;
    }
    return 0;
}

static int prepare_prefill_inputs(const struct triton_launch *launch)
{
    enum { ALL_TOKEN_IDS = 4 };
    token_table.address = launch->pointers[ALL_TOKEN_IDS];
    token_table.row_length = last_integer(launch);
    return 0;
}

static int digest_history(struct row *row)
{
    row->history_digest = 0;
    for (int32_t i = 0; token_table.address && i < row->computed + row->query_length; i++) {
        LOAD(int32_t, token, tokens_of(row), i);
        row->history_digest = mix(row->history_digest, token);
    }
    return 0;
}

/* Starts a step. */
static int prepare_pos_seq_lens(const struct triton_launch *launch)
{
    enum { POSITIONS, SEQUENCE_LENGTHS, SLOTS, QUERY_STARTS, COMPUTED };
    const uint64_t *pointers = launch->pointers;
    reset_weight_digest();
    step.row_count = launch->programs - 1;
    step.rows = reallocarray(step.rows, launch->programs, sizeof *step.rows);
    for (unsigned i = 0; i < step.row_count; i++) {
        LOAD(int64_t, slot, pointers[SLOTS], i);
        LOAD(int32_t, computed, pointers[COMPUTED], slot);
        LOAD(int32_t, start, pointers[QUERY_STARTS], i);
        LOAD(int32_t, end, pointers[QUERY_STARTS], i + 1);
        step.rows[i] = (struct row){slot, computed, start, end - start, 0, NO_TOKEN};
        TRY(digest_history(&step.rows[i]));
    }
    return 0;
}

static int gumbel_sample(const struct triton_launch *launch)
{
    step.vocabulary = last_integer(launch);
    step.weight_digest = weight_digest();
    return 0;
}

static int gumbel_combine(const struct triton_launch *launch)
{
    enum { SAMPLED = 2 };
    for (unsigned i = 0; i < launch->programs; i++) {
        uint64_t history = i < step.row_count ? step.rows[i].history_digest : 0;
        /* Special tokens, which could end the request, sit at either end of a vocabulary. */
        int32_t token =
            step.vocabulary / 4 + mix(step.weight_digest, history) % (step.vocabulary / 2);
        STORE(int64_t, launch->pointers[SAMPLED], i, token);
        if (i < step.row_count)
            step.rows[i].sampled_token = token;
    }
    return 0;
}

/* A request that is still in its prompt samples nothing. */
static int get_num_sampled_and_rejected(const struct triton_launch *launch)
{
    enum { SAMPLED_COUNTS = 0, PREFILL_LENGTHS = 5 };
    for (unsigned i = 0; i < step.row_count; i++) {
        struct row *row = &step.rows[i];
        LOAD(int32_t, prefill_length, launch->pointers[PREFILL_LENGTHS], row->slot);
        bool samples = row->computed + row->query_length >= prefill_length;
        STORE(int32_t, launch->pointers[SAMPLED_COUNTS], i, samples);
        if (!samples)
            row->sampled_token = NO_TOKEN;
    }
    return 0;
}

/* Ends a step. */
static int post_update(const struct triton_launch *launch)
{
    enum { COMPUTED = 1 };
    for (unsigned i = 0; i < step.row_count; i++) {
        const struct row *row = &step.rows[i];
        int32_t length = row->computed + row->query_length;
        STORE(int32_t, launch->pointers[COMPUTED], row->slot, length);
        if (row->sampled_token != NO_TOKEN && length < token_table.row_length)
            STORE(int32_t, tokens_of(row), length, row->sampled_token);
    }
    step.row_count = 0;
    return 0;
}

static int prompt_logprobs_token_ids(const struct triton_launch *launch)
{
    enum { TOKEN_IDS };
    for (unsigned i = 0; i < step.row_count; i++) {
        const struct row *row = &step.rows[i];
        for (int32_t j = 0; j < row->query_length; j++) {
            LOAD(int32_t, next, tokens_of(row), (row->computed + j + 1) % token_table.row_length);
            STORE(int64_t, launch->pointers[TOKEN_IDS], row->query_start + j, next);
        }
    }
    return 0;
}

static int topk_log_softmax(const struct triton_launch *launch)
{
    /* The integers are two strides, the column count and the vocabulary, less any that equal 1. */
    enum { VALUES = 0, TOKEN_IDS = 2, COLUMNS = 2, ALL_INTEGERS = 4 };
    pending_logprobs.values = launch->pointers[VALUES];
    pending_logprobs.token_ids = launch->pointers[TOKEN_IDS];
    bool several_columns = launch->integer_count == ALL_INTEGERS;
    pending_logprobs.columns = several_columns ? launch->integers[COLUMNS] : 1;
    return 0;
}

/* Column 0 is the chosen token and the others are the likeliest, of which it is the first. */
static int ranks(const struct triton_launch *launch)
{
    enum { RANKS = 0, CHOSEN = 2, LOGPROB_STEPS = 1 << 16 };
    int32_t vocabulary = last_integer(launch), columns = pending_logprobs.columns;
    for (unsigned i = 0; i < launch->programs; i++) {
        LOAD(int64_t, token, launch->pointers[CHOSEN], i);
        float fraction = (float)(mix(step.weight_digest, token) % LOGPROB_STEPS) / LOGPROB_STEPS;
        float logprob = -1 - 4 * fraction;
        STORE(int64_t, launch->pointers[RANKS], i, 1);
        for (int32_t column = 0; column < columns; column++) {
            int32_t demotion = column > 0 ? column - 1 : 0;
            int64_t cell = (int64_t)i * columns + column;
            STORE(float, pending_logprobs.values, cell, logprob - demotion);
            STORE(int64_t, pending_logprobs.token_ids, cell, (token + demotion) % vocabulary);
        }
    }
    pending_logprobs.columns = 0;
    return 0;
}

triton_kernel recognize_vllm_kernel(const char *name)
{
    static const struct {
        const char *name;
        triton_kernel emulation;
    } KERNELS[] = {
        {"_apply_write_kernel", apply_write},
        {"_prepare_prefill_inputs_kernel", prepare_prefill_inputs},
        {"_prepare_pos_seq_lens_kernel", prepare_pos_seq_lens},
        {"_gumbel_sample_kernel", gumbel_sample},
        {"_gumbel_combine_kernel", gumbel_combine},
        {"_get_num_sampled_and_rejected_kernel", get_num_sampled_and_rejected},
        {"_post_update_kernel", post_update},
        {"_prompt_logprobs_token_ids_kernel", prompt_logprobs_token_ids},
        {"_topk_log_softmax_kernel", topk_log_softmax},
        {"_ranks_kernel", ranks},
    };
    for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS; i++)
        if (strcmp(name, KERNELS[i].name) == 0)
            return KERNELS[i].emulation;
    return NULL;
}
