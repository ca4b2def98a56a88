/* torch's kernels that only move bytes: fills, strided copies, and casts between int32 and int64.
 * The argument layouts are those in ATen/native/cuda/CUDALoops.cuh. */
#include <string.h>

#include "call.h"
#include "kernel.h"
#include "memory.h"
#include "stream.h"
#include "transfer.h"

enum { MAX_DIMENSIONS = 25, SCALAR_TYPE_INT32 = 3, SCALAR_TYPE_INT64 = 4 };

/* What the lambda of a strided kernel captures: an OffsetCalculator, pointers, and the functor. */
#define STRIDED_LAMBDA(operands)                    \
    struct {                                        \
        int dimensions;                             \
        struct {                                    \
            uint32_t size, magic, shift;            \
        } dividers[MAX_DIMENSIONS];                 \
        uint32_t strides[MAX_DIMENSIONS][operands]; \
        uint64_t data[operands];                    \
        char functor[8];                            \
    }

/* LoadWithCast<1> and StoreWithCast<1>. */
struct cast_side {
    int8_t scalar_type;
    uint32_t element_size;
};

struct strided {
    size_t count, element_size;
    int dimensions;
    struct {
        size_t size, destination_stride, source_stride;
    } shape[MAX_DIMENSIONS];
    uint64_t destination, source; /* no source means a fill with `value` */
    uint64_t value;
};

struct cast {
    uint64_t destination, source;
    size_t count, destination_size, source_size;
};

static int run_strided(const void *arguments)
{
    const struct strided *work = arguments;
    size_t width = work->element_size;
    bool dense_rows = work->dimensions > 0 && work->shape[0].destination_stride == width &&
                      (!work->source || work->shape[0].source_stride == width);
    size_t run = dense_rows ? work->shape[0].size : 1;
    for (size_t element = 0; element < work->count; element += run) {
        uint64_t destination = work->destination, source = work->source;
        size_t rest = element;
        for (int i = 0; i < work->dimensions; rest /= work->shape[i++].size) {
            destination += rest % work->shape[i].size * work->shape[i].destination_stride;
            source += rest % work->shape[i].size * work->shape[i].source_stride;
        }
        TRY(work->source ? device_copy(destination, source, run * width)
                         : device_fill(destination, work->value, width, run));
    }
    return 0;
}

static int run_cast(const void *arguments)
{
    const struct cast *cast = arguments;
    for (size_t i = 0; i < cast->count; i++) {
        int64_t value = 0;
        TRY(device_read(&value, cast->source + i * cast->source_size, cast->source_size));
        if (cast->source_size == sizeof(int32_t))
            value = (int32_t)value;
        TRY(device_write(cast->destination + i * cast->destination_size, &value,
                         cast->destination_size));
    }
    return 0;
}

static int launch_fill(CUstream stream, void **arguments, size_t element_size)
{
    uint64_t value = 0;
    memcpy(&value, arguments[1], element_size);
    return submit_fill(stream, *(uint64_t *)arguments[2], value, element_size,
                       *(int *)arguments[0]);
}

static int launch_strided_fill(CUstream stream, void **arguments, size_t element_size)
{
    const STRIDED_LAMBDA(1) *lambda = arguments[1];
    struct strided work = {.count = *(int *)arguments[0],
                           .element_size = element_size,
                           .dimensions = lambda->dimensions,
                           .destination = lambda->data[0]};
    memcpy(&work.value, lambda->functor, element_size);
    for (int i = 0; i < work.dimensions; i++) {
        work.shape[i].size = lambda->dividers[i].size;
        work.shape[i].destination_stride = lambda->strides[i][0];
    }
    return submit(stream, run_strided, &work, sizeof work);
}

static int launch_strided_copy(CUstream stream, void **arguments, size_t element_size)
{
    const STRIDED_LAMBDA(2) *lambda = arguments[1];
    struct strided work = {.count = *(int *)arguments[0],
                           .element_size = element_size,
                           .dimensions = lambda->dimensions,
                           .destination = lambda->data[0],
                           .source = lambda->data[1]};
    for (int i = 0; i < work.dimensions; i++) {
        work.shape[i].size = lambda->dividers[i].size;
        work.shape[i].destination_stride = lambda->strides[i][0];
        work.shape[i].source_stride = lambda->strides[i][1];
    }
    return submit(stream, run_strided, &work, sizeof work);
}

static bool is_wide_integer(const struct cast_side *side)
{
    return side->scalar_type == SCALAR_TYPE_INT32 || side->scalar_type == SCALAR_TYPE_INT64;
}

static int launch_cast(CUstream stream, void **arguments, size_t)
{
    const uint64_t *data = arguments[2];
    const struct cast_side *from = arguments[5], *to = arguments[6];
    if (!is_wide_integer(from) || !is_wide_integer(to))
        return submit(stream, NULL, NULL, 0);
    struct cast cast = {data[0], data[1], *(int *)arguments[0], to->element_size,
                        from->element_size};
    return submit(stream, run_cast, &cast, sizeof cast);
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The size of the mangled type that follows `marker` in `name`, or zero. */
static size_t size_of_type_after(const char *name, const char *marker)
{
    const char *type = strstr(name, marker);
    if (!type)
        return 0;
    type += strlen(marker);
    if (starts_with(type, "N3c104Half") || starts_with(type, "N3c108BFloat16"))
        return 2;
    if (starts_with(type, "N3c10"))
        return starts_with(type + strspn(type + 5, "0123456789") + 5, "Float8") ? 1 : 0;
    static const char *const BUILTIN_TYPES[] = {"abh", "st", "fij", "dlm"};
    for (int log_size = 0; *type && log_size < 4; log_size++)
        if (strchr(BUILTIN_TYPES[log_size], *type))
            return 1 << log_size;
    return 0;
}

bool recognize_torch_kernel(const char *name, struct torch_kernel *kernel)
{
    bool dense = starts_with(name, "_ZN2at6native29vectorized_elementwise_kernel") ||
                 starts_with(name, "_ZN2at6native27unrolled_elementwise_kernel");
    bool strided = starts_with(name, "_ZN2at6native18elementwise_kernel") &&
                   strstr(name, "gpu_kernel_impl_nocast");
    if (!dense && !strided)
        return false;
    if (strstr(name, "FillFunctorI")) {
        kernel->launch = dense ? launch_fill : launch_strided_fill;
        kernel->element_size = size_of_type_after(name, "FillFunctorI");
    } else if (strstr(name, "direct_copy_kernel_cuda") &&
               (strided || strstr(name, "LoadWithCast"))) {
        kernel->launch = strided ? launch_strided_copy : launch_cast;
        kernel->element_size = size_of_type_after(name, "_clEvEUl");
    } else {
        return false;
    }
    return kernel->element_size > 0;
}
