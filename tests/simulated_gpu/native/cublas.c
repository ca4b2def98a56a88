/* Matrix multiplications compute nothing. They check their operands and digest the first, which is
 * where torch passes a linear layer's weight. cuBLAS's headers are not needed for so little. */
#include <library_types.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "digest.h"
#include "memory.h"
#include "stream.h"

enum { NOT_TRANSPOSED = 0, STATUS_EXECUTION_FAILED = 13, HEURISTIC_RESULT_BYTES = 96 };

struct handle {
    CUstream stream;
};

/* Column-major, with `leading` elements from one column to the next. */
struct layout {
    cudaDataType type;
    size_t rows, columns, leading;
};

struct gemm {
    struct operand {
        uint64_t address;
        size_t size;
    } weights, input, output;
};

static size_t element_size(cudaDataType type)
{
    switch (type) {
    case CUDA_R_64F:
        return 8;
    case CUDA_R_32F:
    case CUDA_R_32I:
        return 4;
    case CUDA_R_16F:
    case CUDA_R_16BF:
        return 2;
    default:
        return 1;
    }
}

static struct operand operand(const void *address, struct layout layout)
{
    size_t elements = layout.columns ? (layout.columns - 1) * layout.leading + layout.rows : 0;
    return (struct operand){(uint64_t)address, elements * element_size(layout.type)};
}

static struct layout stored_as(int transpose, cudaDataType type, int rows, int columns, int leading)
{
    if (transpose == NOT_TRANSPOSED)
        return (struct layout){type, rows, columns, leading};
    return (struct layout){type, columns, rows, leading};
}

static int run_gemm(const void *arguments)
{
    const struct gemm *gemm = arguments;
    TRY(check_access(gemm->input.address, gemm->input.size, READ));
    TRY(check_access(gemm->output.address, gemm->output.size, READ_WRITE));
    return digest_weights(gemm->weights.address, gemm->weights.size);
}

static int submit_gemm(const char *function, CUstream stream, struct gemm gemm)
{
    LOCK_PROCESS();
    if (begin_call(function, NEEDS_CONTEXT, 0) || submit(stream, run_gemm, &gemm, sizeof gemm))
        return STATUS_EXECUTION_FAILED;
    return 0;
}

int cublasGemmEx(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                 const void *, const void *a, cudaDataType a_type, int lda, const void *b,
                 cudaDataType b_type, int ldb, const void *, void *c, cudaDataType c_type, int ldc)
{
    struct gemm gemm = {
        .weights = operand(a, stored_as(transpose_a, a_type, m, k, lda)),
        .input = operand(b, stored_as(transpose_b, b_type, k, n, ldb)),
        .output = operand(c, stored_as(NOT_TRANSPOSED, c_type, m, n, ldc)),
    };
    return submit_gemm(__func__, handle->stream, gemm);
}

int cublasSgemmEx() __attribute__((alias("cublasGemmEx")));

int cublasSgemm_v2(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                   const void *alpha, const void *a, int lda, const void *b, int ldb,
                   const void *beta, void *c, int ldc)
{
    return cublasGemmEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, CUDA_R_32F, lda, b,
                        CUDA_R_32F, ldb, beta, c, CUDA_R_32F, ldc);
}

int cublasLtMatmul(void *, void *, const void *, const void *a, const struct layout *a_layout,
                   const void *b, const struct layout *b_layout, const void *, const void *, void *,
                   void *d, const struct layout *d_layout, const void *, void *, size_t,
                   CUstream stream)
{
    struct gemm gemm = {operand(a, *a_layout), operand(b, *b_layout), operand(d, *d_layout)};
    return submit_gemm(__func__, stream, gemm);
}

int cublasCreate_v2(struct handle **handle)
{
    *handle = calloc(1, sizeof **handle);
    return 0;
}

int cublasDestroy_v2(struct handle *handle)
{
    free(handle);
    return 0;
}

int cublasSetStream_v2(struct handle *handle, CUstream stream)
{
    handle->stream = stream;
    return 0;
}

int cublasLtMatrixLayoutCreate(struct layout **layout, cudaDataType type, uint64_t rows,
                               uint64_t columns, int64_t leading)
{
    *layout = malloc(sizeof **layout);
    **layout = (struct layout){type, rows, columns, leading};
    return 0;
}

int cublasLtMatrixLayoutDestroy(struct layout *layout)
{
    free(layout);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *results, int *result_count)
{
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *result_count = 1;
    return 0;
}

static int create_placeholder(void **object)
{
    static char placeholder;
    *object = &placeholder;
    return 0;
}

int cublasLtCreate(void **) __attribute__((alias("create_placeholder")));
int cublasLtMatmulDescCreate(void **) __attribute__((alias("create_placeholder")));
int cublasLtMatmulPreferenceCreate(void **) __attribute__((alias("create_placeholder")));

static int get_default_mode(struct handle *, int *mode)
{
    *mode = 0;
    return 0;
}

int cublasGetMathMode(struct handle *, int *) __attribute__((alias("get_default_mode")));
int cublasGetPointerMode_v2(struct handle *, int *) __attribute__((alias("get_default_mode")));
