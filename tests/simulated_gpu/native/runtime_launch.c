/* Kernels that nvcc compiled into a library, which registers them as it loads. */
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "call.h"
#include "device.h"
#include "kernel.h"
#include "stream.h"

static struct emulated_kernel {
    const void *host_function;
    struct torch_kernel kernel;
} *emulated;
static size_t emulated_count;

static __thread struct {
    dim3 grid, block;
    size_t shared_bytes;
    void *stream;
} configuration;

static int launch(const void *host_function, void **arguments, cudaStream_t stream)
{
    for (size_t i = 0; i < emulated_count; i++)
        if (emulated[i].host_function == host_function)
            return emulated[i].kernel.launch(stream, arguments, emulated[i].kernel.element_size);
    return submit(stream, NULL, NULL, 0);
}

void **__cudaRegisterFatBinary(void *)
{
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **, const void *host_function, char *, const char *name)
{
    struct torch_kernel kernel;
    if (!recognize_torch_kernel(name, &kernel) && !recognize_torch_sum(name, &kernel))
        return;
    LOCK_PROCESS();
    emulated = reallocarray(emulated, emulated_count + 1, sizeof *emulated);
    emulated[emulated_count++] = (struct emulated_kernel){host_function, kernel};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream)
{
    configuration.grid = grid;
    configuration.block = block;
    configuration.shared_bytes = shared_bytes;
    configuration.stream = stream;
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream)
{
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return 0;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *host_function)
{
    *kernel = host_function;
    return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                             cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    return launch(kernel, arguments, stream);
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream)
{
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments)
{
    ENTER(NEEDS_CONTEXT);
    return launch(kernel, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *)
{
    ENTER(NEEDS_CONTEXT);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = this_card()->major * 10 + this_card()->minor,
        .binaryVersion = this_card()->major * 10 + this_card()->minor,
        .maxDynamicSharedSizeBytes = 48 << 10,
    };
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned)
{
    ENTER(NEEDS_CONTEXT);
    *blocks = 2;
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t)
{
    ENTER(NEEDS_CONTEXT);
    *blocks = 2;
    return 0;
}
