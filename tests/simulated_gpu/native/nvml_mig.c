/* NVML's view of MIG: a parent device with slots for instances, of which one is taken. */
#include "device.h"
#include "nvml_handles.h"

/* It is not the first slot, because real slots can be empty in any order. */
enum { SLOTS = 7, TAKEN_SLOT = 1 };

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending)
{
    ENTER_NVML();
    *current = *pending = this_card()->mig ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    return is_instance(handle) ? NVML_ERROR_INVALID_ARGUMENT : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t, unsigned *count)
{
    ENTER_NVML();
    *count = this_card()->mig ? SLOTS : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t parent, unsigned slot,
                                                 nvmlDevice_t *instance)
{
    ENTER_NVML();
    if (!this_card()->mig)
        return NVML_ERROR_NOT_SUPPORTED;
    if (is_instance(parent) || slot >= SLOTS)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (slot != TAKEN_SLOT)
        return NVML_ERROR_NOT_FOUND;
    *instance = handle_of(device_of(parent), true);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t handle, unsigned *answer)
{
    ENTER_NVML();
    *answer = is_instance(handle);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t handle, nvmlDevice_t *parent)
{
    ENTER_NVML();
    *parent = handle_of(device_of(handle), false);
    return is_instance(handle) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned *id)
{
    ENTER_NVML();
    *id = MIG_INSTANCE_ID;
    return is_instance(handle) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned *id)
{
    ENTER_NVML();
    *id = 0;
    return is_instance(handle) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
