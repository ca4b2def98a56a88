/* Kernels loaded through the driver API, as Triton's and Inductor's are. */
#include <stdlib.h>

#include "call.h"
#include "kernel.h"
#include "stream.h"

/* Triton appends its global and its profiling scratch buffer to every kernel's parameters. */
enum { TRITON_HIDDEN_PARAMETERS = 2 };

struct CUfunc_st {
    triton_kernel emulation;
    int parameter_count;
    uint8_t parameter_sizes[MAX_TRITON_ARGUMENTS];
};

struct emulated_launch {
    triton_kernel emulation;
    struct triton_launch launch;
};

static int run_emulation(const void *arguments)
{
    const struct emulated_launch *work = arguments;
    return work->emulation(&work->launch);
}

static int launch(CUfunction function, unsigned programs, void **arguments, CUstream stream)
{
    if (!function->emulation)
        return submit(stream, NULL, NULL, 0);
    struct emulated_launch work = {function->emulation, {.programs = programs}};
    for (int i = 0; i < function->parameter_count - TRITON_HIDDEN_PARAMETERS; i++) {
        if (function->parameter_sizes[i] == sizeof(uint64_t))
            work.launch.pointers[work.launch.pointer_count++] = *(uint64_t *)arguments[i];
        else
            work.launch.integers[work.launch.integer_count++] = *(int32_t *)arguments[i];
    }
    return submit(stream, run_emulation, &work, sizeof work);
}

/* The module is the caller's image, which Triton keeps until it has looked up its function. */
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER(NEEDS_CONTEXT);
    *module = (CUmodule)image;
    return 0;
}

/* Only Inductor loads from files, and none of its kernels is emulated. */
CUresult cuModuleLoad(CUmodule *module, const char *)
{
    ENTER(NEEDS_CONTEXT);
    static const char EMPTY_IMAGE[64];
    *module = (CUmodule)EMPTY_IMAGE;
    return 0;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name)
{
    ENTER(NEEDS_CONTEXT);
    CUfunction function = *out = calloc(1, sizeof *function);
    function->emulation = recognize_vllm_kernel(name);
    if (!function->emulation)
        return 0;
    function->parameter_count =
        read_parameter_sizes(module, name, function->parameter_sizes, MAX_TRITON_ARGUMENTS);
    if (function->parameter_count == 0)
        return refuse(CUDA_ERROR_INVALID_IMAGE, "cannot read the parameters of %s", name);
    return 0;
}

/* DeepGEMM loads each of its kernels as a library. None of them is emulated. */
static struct CUfunc_st kernel_of_any_library;

CUresult cuLibraryLoadData(CUlibrary *library, const void *, CUjit_option *, void **, unsigned,
                           CUlibraryOption *, void **, unsigned)
{
    ENTER(NEEDS_NOTHING);
    *library = (CUlibrary)&kernel_of_any_library;
    return 0;
}

CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary)
{
    *count = 1;
    return 0;
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned, CUlibrary library)
{
    kernels[0] = (CUkernel)library;
    return 0;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel)
{
    ENTER(NEEDS_CONTEXT);
    *function = (CUfunction)kernel;
    return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction)
{
    ENTER(NEEDS_CONTEXT);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        *value = 1024;
    else
        *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction, int, size_t)
{
    ENTER(NEEDS_CONTEXT);
    *blocks = 2;
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned, unsigned, unsigned,
                        unsigned, unsigned, unsigned, CUstream stream, void **arguments, void **)
{
    ENTER(NEEDS_CONTEXT);
    return launch(function, grid_x, arguments, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **)
{
    ENTER(NEEDS_CONTEXT);
    return launch(function, config->gridDimX, arguments, config->hStream);
}
