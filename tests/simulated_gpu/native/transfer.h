#pragma once

#include <cuda.h>
#include <stdint.h>

/* Submits a write of `count` copies of the low `width` bytes of `value`. */
int submit_fill(CUstream stream, uint64_t destination, uint64_t value, size_t width, size_t count);
