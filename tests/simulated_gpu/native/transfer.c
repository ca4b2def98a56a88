/* Copies and memsets.
 *
 * As on a GPU, the calls without "Async" wait only if the host is one end of a copy: memsets and
 * copies within the device still need synchronising.
 */
#include "transfer.h"

#include <cuda_runtime_api.h>

#include "call.h"
#include "memory.h"
#include "stream.h"

struct copy {
    uint64_t destination, source;
    size_t width, rows, destination_pitch, source_pitch;
};

struct fill {
    uint64_t destination, value;
    size_t width, count, rows, pitch;
};

static int run_copy(const void *arguments)
{
    const struct copy *copy = arguments;
    for (size_t row = 0; row < copy->rows; row++) {
        TRY(check_access(copy->source + row * copy->source_pitch, copy->width, READ));
        TRY(check_access(copy->destination + row * copy->destination_pitch, copy->width,
                         READ_WRITE));
    }
    for (size_t row = 0; row < copy->rows; row++)
        TRY(device_copy(copy->destination + row * copy->destination_pitch,
                        copy->source + row * copy->source_pitch, copy->width));
    return 0;
}

static int run_fill(const void *arguments)
{
    const struct fill *fill = arguments;
    for (size_t row = 0; row < fill->rows; row++)
        TRY(check_access(fill->destination + row * fill->pitch, fill->width * fill->count,
                         READ_WRITE));
    for (size_t row = 0; row < fill->rows; row++)
        TRY(device_fill(fill->destination + row * fill->pitch, fill->value, fill->width,
                        fill->count));
    return 0;
}

static int check_end(uint64_t address, bool on_device)
{
    if (is_device_address(address) == on_device || find_region(PINNED_HOST, address))
        return 0;
    return refuse(CUDA_ERROR_INVALID_VALUE, "%#lx is not a %s address", address,
                  on_device ? "device" : "host");
}

static int copy_async(struct copy copy, enum cudaMemcpyKind kind, CUstream stream)
{
    if (copy.width == 0 || copy.rows == 0)
        return 0;
    if (copy.rows > 1 && (copy.width > copy.destination_pitch || copy.width > copy.source_pitch))
        return refuse(CUDA_ERROR_INVALID_VALUE, "a row is wider than its pitch");
    if (kind != cudaMemcpyDefault) {
        bool within_device = kind == cudaMemcpyDeviceToDevice;
        TRY(check_end(copy.destination, within_device || kind == cudaMemcpyHostToDevice));
        TRY(check_end(copy.source, within_device || kind == cudaMemcpyDeviceToHost));
    }
    return submit(stream, run_copy, &copy, sizeof copy);
}

static int copy_now(struct copy copy, enum cudaMemcpyKind kind)
{
    TRY(copy_async(copy, kind, NULL));
    bool within_device = is_device_address(copy.destination) && is_device_address(copy.source);
    return within_device ? 0 : synchronize_stream(NULL);
}

#define LINEAR(destination, source, size) \
    (struct copy){(uint64_t)(destination), (uint64_t)(source), size, 1, 0, 0}

static struct copy pitched(const CUDA_MEMCPY2D *copy)
{
    uint64_t destination =
        copy->dstMemoryType == CU_MEMORYTYPE_HOST ? (uint64_t)copy->dstHost : copy->dstDevice;
    uint64_t source =
        copy->srcMemoryType == CU_MEMORYTYPE_HOST ? (uint64_t)copy->srcHost : copy->srcDevice;
    return (struct copy){
        .destination = destination + copy->dstY * copy->dstPitch + copy->dstXInBytes,
        .source = source + copy->srcY * copy->srcPitch + copy->srcXInBytes,
        .width = copy->WidthInBytes,
        .rows = copy->Height,
        .destination_pitch = copy->dstPitch,
        .source_pitch = copy->srcPitch,
    };
}

static int fill_async(struct fill fill, CUstream stream)
{
    if (fill.count == 0 || fill.rows == 0)
        return 0;
    TRY(check_end(fill.destination, true));
    if (fill.destination % fill.width != 0)
        return refuse(CUDA_ERROR_INVALID_VALUE, "the address is not aligned to the element");
    return submit(stream, run_fill, &fill, sizeof fill);
}

int submit_fill(CUstream stream, uint64_t destination, uint64_t value, size_t width, size_t count)
{
    return fill_async((struct fill){destination, value, width, count, 1, 0}, stream);
}

/* Defines a driver copy and its asynchronous twin. */
#define DRIVER_COPY(name, async_name, destination_type, source_type, kind)                \
    CUresult name(destination_type destination, source_type source, size_t size)          \
    {                                                                                     \
        ENTER(NEEDS_CONTEXT);                                                             \
        return copy_now(LINEAR(destination, source, size), kind);                         \
    }                                                                                     \
    CUresult async_name(destination_type destination, source_type source, size_t size,    \
                        CUstream stream)                                                  \
    {                                                                                     \
        ENTER(NEEDS_CONTEXT);                                                             \
        return copy_async(LINEAR(destination, source, size), kind, stream);               \
    }

DRIVER_COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr, cudaMemcpyDefault)
DRIVER_COPY(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, const void *, cudaMemcpyHostToDevice)
DRIVER_COPY(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, CUdeviceptr, cudaMemcpyDeviceToHost)
DRIVER_COPY(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr, cudaMemcpyDeviceToDevice)

CUresult cuMemcpyBatchAsync(CUdeviceptr *destinations, CUdeviceptr *sources, size_t *sizes,
                            size_t count, CUmemcpyAttributes *, size_t *, size_t, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t each = 0; each < count && result == CUDA_SUCCESS; each++)
        result = cuMemcpyAsync(destinations[each], sources[each], sizes[each], stream);
    return result;
}

/* Before CUDA 13 it had one more argument. */
#undef cuMemcpyBatchAsync
CUresult cuMemcpyBatchAsync(CUdeviceptr *destinations, CUdeviceptr *sources, size_t *sizes,
                            size_t count, CUmemcpyAttributes *, size_t *, size_t, size_t *,
                            CUstream stream)
{
    return cuMemcpyBatchAsync_v2(destinations, sources, sizes, count, NULL, NULL, 0, stream);
}

#define DRIVER_MEMSET(name, async_name, type)                                             \
    CUresult name(CUdeviceptr destination, type value, size_t count)                      \
    {                                                                                     \
        ENTER(NEEDS_CONTEXT);                                                             \
        return submit_fill(NULL, destination, value, sizeof value, count);                \
    }                                                                                     \
    CUresult async_name(CUdeviceptr destination, type value, size_t count, CUstream stream) \
    {                                                                                     \
        ENTER(NEEDS_CONTEXT);                                                             \
        return submit_fill(stream, destination, value, sizeof value, count);              \
    }

DRIVER_MEMSET(cuMemsetD8, cuMemsetD8Async, unsigned char)
DRIVER_MEMSET(cuMemsetD16, cuMemsetD16Async, unsigned short)
DRIVER_MEMSET(cuMemsetD32, cuMemsetD32Async, unsigned)

CUresult cuMemsetD2D8(CUdeviceptr destination, size_t pitch, unsigned char value, size_t width,
                      size_t rows)
{
    ENTER(NEEDS_CONTEXT);
    return fill_async((struct fill){destination, value, 1, width, rows, pitch}, NULL);
}

CUresult cuMemsetD2D8Async(CUdeviceptr destination, size_t pitch, unsigned char value, size_t width,
                           size_t rows, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return fill_async((struct fill){destination, value, 1, width, rows, pitch}, stream);
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D *copy)
{
    ENTER(NEEDS_CONTEXT);
    return copy_now(pitched(copy), cudaMemcpyDefault);
}

CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D *copy)
{
    ENTER(NEEDS_CONTEXT);
    return copy_now(pitched(copy), cudaMemcpyDefault);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return copy_async(pitched(copy), cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void *destination, const void *source, size_t size, enum cudaMemcpyKind kind)
{
    ENTER(NEEDS_CONTEXT);
    return copy_now(LINEAR(destination, source, size), kind);
}

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t size,
                            enum cudaMemcpyKind kind, cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    return copy_async(LINEAR(destination, source, size), kind, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *destination, int, const void *source, int, size_t size,
                                cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    return copy_async(LINEAR(destination, source, size), cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t rows, enum cudaMemcpyKind kind)
{
    ENTER(NEEDS_CONTEXT);
    struct copy copy = {(uint64_t)to, (uint64_t)from, width, rows, to_pitch, from_pitch};
    return copy_now(copy, kind);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, enum cudaMemcpyKind kind,
                              cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    struct copy copy = {(uint64_t)to, (uint64_t)from, width, rows, to_pitch, from_pitch};
    return copy_async(copy, kind, stream);
}

cudaError_t cudaMemset(void *destination, int value, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return submit_fill(NULL, (uint64_t)destination, (uint8_t)value, 1, size);
}

cudaError_t cudaMemsetAsync(void *destination, int value, size_t size, cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_fill(stream, (uint64_t)destination, (uint8_t)value, 1, size);
}
