/* Names and descriptions of the errors that the simulation returns. */
#include <cuda.h>
#include <cuda_runtime_api.h>

struct error_text {
    int code;
    const char *driver_name, *runtime_name, *description;
};

#define ERROR_TEXT(driver, runtime, description) {driver, #driver, #runtime, description}

static const struct error_text ERRORS[] = {
    ERROR_TEXT(CUDA_SUCCESS, cudaSuccess, "no error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, cudaErrorInvalidValue, "invalid argument"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, cudaErrorMemoryAllocation, "out of memory"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, cudaErrorInitializationError, "initialization error"),
    ERROR_TEXT(CUDA_ERROR_DEVICE_UNAVAILABLE, cudaErrorDevicesUnavailable,
               "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR_TEXT(CUDA_ERROR_NO_DEVICE, cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR_TEXT(CUDA_ERROR_INVALID_DEVICE, cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR_TEXT(CUDA_ERROR_INVALID_CONTEXT, cudaErrorDeviceUninitialized, "invalid device context"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, cudaErrorInvalidResourceHandle, "invalid handle"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_STATE, cudaErrorIllegalState, "not valid in the present state"),
    ERROR_TEXT(CUDA_ERROR_NOT_READY, cudaErrorNotReady, "device not ready"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_ADDRESS, cudaErrorIllegalAddress,
               "an illegal memory access was encountered"),
    ERROR_TEXT(CUDA_ERROR_LAUNCH_FAILED, cudaErrorLaunchFailure, "unspecified launch failure"),
    ERROR_TEXT(CUDA_ERROR_NOT_PERMITTED, cudaErrorNotPermitted, "operation not permitted"),
    ERROR_TEXT(CUDA_ERROR_NOT_SUPPORTED, cudaErrorNotSupported, "operation not supported"),
    ERROR_TEXT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, cudaErrorStreamCaptureUnsupported,
               "operation not permitted when stream is capturing"),
    ERROR_TEXT(CUDA_ERROR_UNKNOWN, cudaErrorUnknown, "unknown error"),
};

static const struct error_text *text_of(int code)
{
    const struct error_text *text = ERRORS;
    while (text->code != code && text->code != CUDA_ERROR_UNKNOWN)
        text++;
    return text;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
    *name = text_of(error)->driver_name;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **description)
{
    *description = text_of(error)->description;
    return CUDA_SUCCESS;
}

const char *cudaGetErrorName(cudaError_t error)
{
    return text_of(error)->runtime_name;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return text_of(error)->description;
}
