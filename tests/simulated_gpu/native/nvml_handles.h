/* What the parts of the simulated NVML share. */
#pragma once

#define NVML_NO_UNVERSIONED_FUNC_DEFS /* torch calls the unversioned nvmlInit */
#include <nvml.h>

#include "call.h"

#define ENTER_NVML()      \
    ENTER(NEEDS_NOTHING); \
    TRY(nvml_is_initialized() ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED)

bool nvml_is_initialized(void);

/* A handle names a device, or its MIG instance. */
nvmlDevice_t handle_of(int device, bool instance);
int device_of(nvmlDevice_t handle);
bool is_instance(nvmlDevice_t handle);
