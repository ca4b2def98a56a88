/* torch's sum of int64 tensors. The argument's layout is that of ATen/native/cuda/Reduce.cuh. */
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "kernel.h"
#include "memory.h"
#include "stream.h"

enum { MAX_DIMENSIONS = 25, WORD = sizeof(uint64_t) };

#define OFFSET_CALCULATOR(operands)                 \
    struct {                                        \
        int dimensions;                             \
        struct {                                    \
            uint32_t size, magic, shift;            \
        } dividers[MAX_DIMENSIONS];                 \
        uint32_t strides[MAX_DIMENSIONS][operands]; \
    }

struct reduce_op {
    char functor;
    uint64_t identity;
    struct {
        int element_size, terms, sums, launch_shape[13];
    } config;
    OFFSET_CALCULATOR(1) term; /* from a sum's first term to each of the others */
    OFFSET_CALCULATOR(2) sum;  /* to each sum, and to its first term */
    uint64_t source, destinations[2], scratch[3];
    int64_t base_index;
    bool accumulate;
};

/* The offset in bytes of each of `count` elements, as an array to be freed. */
#define OFFSETS(calculator, operand, count)                                                    \
    ({                                                                                         \
        size_t *offsets = calloc(count, sizeof *offsets);                                      \
        for (size_t i = 0; i < count; i++) {                                                   \
            size_t rest = i;                                                                   \
            for (int d = 0; d < calculator.dimensions; rest /= calculator.dividers[d++].size)  \
                offsets[i] += rest % calculator.dividers[d].size * calculator.strides[d][operand]; \
        }                                                                                      \
        offsets;                                                                               \
    })

static int run_sum(const void *arguments)
{
    const struct reduce_op *op = arguments;
    size_t term_count = op->config.terms, sum_count = op->config.sums;
    size_t *terms = OFFSETS(op->term, 0, term_count);
    size_t *destinations = OFFSETS(op->sum, 0, sum_count);
    size_t *first_terms = OFFSETS(op->sum, 1, sum_count);

    /* One read of the whole input, because checking each word's access would be slow. */
    size_t span = first_terms[sum_count - 1] + terms[term_count - 1] + WORD;
    char *input = malloc(span);
    int error = device_read(input, op->source, span);
    for (size_t i = 0; i < sum_count && !error; i++) {
        uint64_t total = 0, destination = op->destinations[0] + destinations[i];
        if (op->accumulate && (error = device_read(&total, destination, WORD)))
            break;
        for (size_t j = 0; j < term_count; j++)
            total += *(uint64_t *)(input + first_terms[i] + terms[j]);
        error = device_write(destination, &total, WORD);
    }
    free(input);
    free(first_terms);
    free(destinations);
    free(terms);
    return error;
}

static int launch_sum(CUstream stream, void **arguments, size_t)
{
    const struct reduce_op *op = arguments[0];
    if (op->identity != 0 || op->config.element_size != WORD)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "this torch lays out its reductions differently");
    return submit(stream, run_sum, op, sizeof *op);
}

bool recognize_torch_sum(const char *name, struct torch_kernel *kernel)
{
    static const char PREFIX[] = "_ZN2at6native13reduce_kernel";
    *kernel = (struct torch_kernel){launch_sum, WORD};
    return strncmp(name, PREFIX, sizeof PREFIX - 1) == 0 && strstr(name, "11sum_functorIlllE");
}
