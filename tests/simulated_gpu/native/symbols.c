/* The ways in which callers find entry points at run time. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "call.h"

#define SONAME "libcuda.so.1"

/* Other libraries' runtimes must not reach the driver behind the simulation's back, and the engines
 * open one, and NCCL, by name. This must compile to a tail call:
 * the loader searches the caller's RUNPATH. */
void *dlopen(const char *path, int flags)
{
    static void *(*real_dlopen)(const char *, int);
    if (!real_dlopen)
        real_dlopen = dlsym(RTLD_NEXT, "dlopen");
    bool is_simulated = path && (strstr(path, "libcudart.") || strstr(path, "libnccl.so"));
    return real_dlopen(is_simulated ? SONAME : path, flags);
}

/* Callers ask for names without a version, and expect the newest that their CUDA version knows. */
static void *find_entry_point(const char *name, int cuda_version)
{
    static void *self;
    if (!self)
        self = dlopen(SONAME, RTLD_LAZY);
    bool changed_in_13 = strcmp(name, "cuCtxSynchronize") == 0 ||
                         strcmp(name, "cuCtxGetDevice") == 0 ||
                         strcmp(name, "cuMemcpyBatchAsync") == 0;
    int newest = changed_in_13 && cuda_version < 13000 ? 1 : 4;
    void *entry_point = NULL;
    for (int version = newest; version > 0 && !entry_point; version--) {
        char symbol[128];
        snprintf(symbol, sizeof symbol, version > 1 ? "%s_v%d" : "%s", name, version);
        entry_point = dlsym(self, symbol);
    }
    dlerror();
    return entry_point;
}

CUresult cuGetProcAddress(const char *name, void **entry_point, int cuda_version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status)
{
    *entry_point = find_entry_point(name, cuda_version);
    if (status)
        *status = *entry_point ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry_point,
                                             unsigned cuda_version, unsigned long long,
                                             enum cudaDriverEntryPointQueryResult *status)
{
    *entry_point = find_entry_point(name, cuda_version);
    if (status)
        *status = *entry_point ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}

/* A runtime that is linked statically, as cuda.bindings' is, needs the driver's private tables.
 * Its calls fail, and that is no misuse. */
CUresult cuGetExportTable(const void **, const CUuuid *)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* The body of the stubs that build.py generates for everything that is not simulated. */
int not_simulated(const char *function, int error)
{
    ENTER_AS(function, NEEDS_NOTHING);
    return refuse(error, "not simulated");
}
