/* Functions that succeed without doing anything, because nothing simulated depends on them. */

#define IGNORED(function) \
    int function(void)    \
    {                     \
        return 0;         \
    }

IGNORED(__cudaInitModule)
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaRegisterManagedVar)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaUnregisterFatBinary)

IGNORED(cuCtxSetLimit)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuLibraryUnload)
IGNORED(cuLogsRegisterCallback)
IGNORED(cuLogsUnregisterCallback)
IGNORED(cuModuleUnload)
IGNORED(cuTensorMapEncodeTiled)

IGNORED(cudaFuncSetAttribute)
IGNORED(cudaProfilerStart)
IGNORED(cudaProfilerStop)
IGNORED(cudaThreadExchangeStreamCaptureMode)

IGNORED(cublasGemmStridedBatchedEx)
IGNORED(cublasSgemmStridedBatched)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetSmCountTarget)
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasLtDestroy)
IGNORED(cublasLtMatmulDescDestroy)
IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatrixLayoutSetAttribute)

/* The calls of a group run one by one, in the order that is the same on every rank. */
IGNORED(ncclGroupStart)
IGNORED(ncclGroupEnd)
IGNORED(ncclCommFinalize)
