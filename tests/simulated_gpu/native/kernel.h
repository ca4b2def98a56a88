/* Kernels are known by name. The few that are emulated take effect; the rest do nothing. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

/* Kernels compiled into torch, known by their mangled names. */
struct torch_kernel {
    int (*launch)(CUstream stream, void **arguments, size_t element_size);
    size_t element_size;
};

bool recognize_torch_kernel(const char *name, struct torch_kernel *kernel);
bool recognize_torch_sum(const char *name, struct torch_kernel *kernel);

/* Triton compiles away arguments that are None or 1, so positions vary between launches. Splitting
 * pointers from integers keeps the pointers' positions stable. */
enum { MAX_TRITON_ARGUMENTS = 32 };

struct triton_launch {
    unsigned programs; /* the grid's first dimension */
    int pointer_count, integer_count;
    uint64_t pointers[MAX_TRITON_ARGUMENTS];
    int32_t integers[MAX_TRITON_ARGUMENTS];
};

typedef int (*triton_kernel)(const struct triton_launch *launch);

/* NULL for a kernel that is not emulated. */
triton_kernel recognize_vllm_kernel(const char *name);

/* Reads the sizes of a kernel's parameters from a cubin. Returns how many there are. */
int read_parameter_sizes(const void *cubin, const char *kernel, uint8_t *sizes, int capacity);
