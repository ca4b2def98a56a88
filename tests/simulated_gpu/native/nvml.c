/* NVML, which sees every device whatever CUDA_VISIBLE_DEVICES says. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"
#include "ledger.h"
#include "nvml_handles.h"

enum { MAX_USERS = 128, POLL_MILLISECONDS = 5, OLDEST_DRIVER_WITH_RECOVERY_ACTION = 570 };

#define ENTER_NVML_ON(device) \
    ENTER_NVML();             \
    TRY(gauge(device, LOST) ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS)

struct nvmlDevice_st {
    char unused;
};

struct nvmlEventSet_st {
    uint64_t next_xid;
    /* XIDs raised before a device was registered are never delivered. */
    uint64_t first_wanted[MAX_DEVICES];
};

static struct nvmlDevice_st handles[2 * MAX_DEVICES];
static int initializations;

bool nvml_is_initialized(void)
{
    return initializations > 0;
}

nvmlDevice_t handle_of(int device, bool instance)
{
    return &handles[2 * device + instance];
}

int device_of(nvmlDevice_t handle)
{
    return (handle - handles) / 2;
}

bool is_instance(nvmlDevice_t handle)
{
    return (handle - handles) % 2;
}

static uint64_t xids_raised(void)
{
    return __atomic_load_n(&this_machine()->state->xid_count, __ATOMIC_ACQUIRE);
}

static uint64_t gauge(nvmlDevice_t device, enum gauge which)
{
    return __atomic_load_n(&this_machine()->state->gauges[device_of(device)][which],
                           __ATOMIC_ACQUIRE);
}

static nvmlReturn_t copy_text(char *buffer, unsigned capacity, const char *text)
{
    bool fits = (unsigned)snprintf(buffer, capacity, "%s", text) < capacity;
    return fits ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlInitWithFlags(unsigned)
{
    ENTER(NEEDS_NOTHING);
    if (!this_machine())
        return NVML_ERROR_DRIVER_NOT_LOADED;
    initializations++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlInit(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER_NVML();
    initializations--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t)
{
    return "simulated NVML error";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned capacity)
{
    ENTER_NVML();
    return copy_text(version, capacity, this_machine()->state->driver_version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    ENTER_NVML();
    *version = DRIVER_CUDA_VERSION;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetConfComputeState(nvmlConfComputeSystemState_t *state)
{
    ENTER_NVML();
    *state = (nvmlConfComputeSystemState_t){.ccFeature = NVML_CC_SYSTEM_FEATURE_DISABLED};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetConfComputeSettings(nvmlSystemConfComputeSettings_t *settings)
{
    ENTER_NVML();
    *settings = (nvmlSystemConfComputeSettings_t){.version = settings->version};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    ENTER_NVML();
    *count = this_machine()->state->devices;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    ENTER_NVML();
    if (index >= (unsigned)this_machine()->state->devices)
        return NVML_ERROR_INVALID_ARGUMENT;
    *device = handle_of(index, false);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *device)
{
    ENTER_NVML();
    for (int index = 0; index < this_machine()->state->devices; index++) {
        char uuid[UUID_TEXT_BYTES];
        bool instance = this_card()->mig && strncmp(wanted, "MIG-", 4) == 0;
        machine_uuid_text(index, instance, uuid);
        if (strcmp(uuid, wanted) == 0) {
            *device = handle_of(index, instance);
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device)
{
    unsigned bus;
    if (sscanf(bus_id, "%*x:%x", &bus) != 1)
        return NVML_ERROR_INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus - FIRST_PCI_BUS, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index)
{
    ENTER_NVML();
    *index = device_of(device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char *name, unsigned capacity)
{
    ENTER_NVML();
    return copy_text(name, capacity, this_card()->name);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned capacity)
{
    ENTER_NVML_ON(device);
    char uuid[UUID_TEXT_BYTES];
    machine_uuid_text(device_of(device), is_instance(device), uuid);
    return copy_text(text, capacity, uuid);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t, int *major, int *minor)
{
    ENTER_NVML();
    *major = this_card()->major;
    *minor = this_card()->minor;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode)
{
    ENTER_NVML_ON(device);
    *mode = gauge(device, COMPUTE_MODE);
    return NVML_SUCCESS;
}

/* No device can reach another's memory, so engines leave their own all-reduce kernels off. */
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t, nvmlDevice_t, nvmlGpuP2PCapsIndex_t,
                                    nvmlGpuP2PStatus_t *status)
{
    ENTER_NVML();
    *status = NVML_P2P_STATUS_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t, nvmlGpuFabricInfoV_t *fabric)
{
    ENTER_NVML();
    fabric->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    ENTER_NVML_ON(device);
    memory->total = this_machine()->state->memory_bytes;
    memory->used = ledger_used(this_machine(), device_of(device));
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *processes)
{
    ENTER_NVML_ON(device);
    struct ledger_user users[MAX_USERS];
    unsigned capacity = *count;
    *count = ledger_users(this_machine(), device_of(device), users, MAX_USERS);
    if (*count > capacity)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        processes[i] = (nvmlProcessInfo_t){.pid = users[i].pid, .usedGpuMemory = users[i].bytes};
    return NVML_SUCCESS;
}

/* torch's out-of-memory report asks by the first version's name, which nvml.h hides. */
#undef nvmlDeviceGetComputeRunningProcesses
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned *count,
                                                  nvmlProcessInfo_v1_t *)
{
    ENTER_NVML();
    *count = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t, unsigned long long *count)
{
    ENTER_NVML_ON(device);
    if (gauge(device, ECC_DISABLED))
        return NVML_ERROR_NOT_SUPPORTED;
    *count = gauge(device,
                   type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? ECC_CORRECTED : ECC_UNCORRECTED);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable,
                                       unsigned *uncorrectable, unsigned *pending, unsigned *failed)
{
    ENTER_NVML_ON(device);
    *correctable = gauge(device, ROWS_CORRECTABLE);
    *uncorrectable = gauge(device, ROWS_UNCORRECTABLE);
    *pending = gauge(device, ROWS_PENDING);
    *failed = gauge(device, ROWS_FAILED);
    return NVML_SUCCESS;
}

/* The only field is the recovery action. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields)
{
    ENTER_NVML_ON(device);
    for (int i = 0; i < count; i++) {
        bool known = fields[i].fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION &&
                     machine_driver_branch(this_machine()) >= OLDEST_DRIVER_WITH_RECOVERY_ACTION;
        fields[i].nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        fields[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        fields[i].value.uiVal = known ? gauge(device, RECOVERY_ACTION) : UINT_MAX;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t, unsigned long long *types)
{
    ENTER_NVML();
    *types = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    ENTER_NVML();
    *set = malloc(sizeof **set);
    (*set)->next_xid = xids_raised();
    for (int device = 0; device < MAX_DEVICES; device++)
        (*set)->first_wanted[device] = UINT64_MAX;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    ENTER_NVML();
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set)
{
    ENTER_NVML_ON(device);
    if (types != nvmlEventTypeXidCriticalError || is_instance(device))
        return NVML_ERROR_NOT_SUPPORTED;
    if (set->first_wanted[device_of(device)] == UINT64_MAX)
        set->first_wanted[device_of(device)] = xids_raised();
    return NVML_SUCCESS;
}

static bool take_xid(nvmlEventSet_t set, nvmlEventData_t *event)
{
    LOCK_PROCESS();
    while (set->next_xid < xids_raised()) {
        uint64_t number = set->next_xid++;
        struct xid xid = this_machine()->state->xids[number % XID_HISTORY];
        if (number < set->first_wanted[xid.device])
            continue;
        *event = (nvmlEventData_t){
            .device = handle_of(xid.device, false),
            .eventType = nvmlEventTypeXidCriticalError,
            .eventData = xid.code,
            .gpuInstanceId = xid.instance,
            .computeInstanceId = xid.instance == UINT_MAX ? UINT_MAX : 0,
        };
        return true;
    }
    return false;
}

static bool watches_lost_device(nvmlEventSet_t set)
{
    for (int device = 0; device < MAX_DEVICES; device++)
        if (set->first_wanted[device] != UINT64_MAX && gauge(handle_of(device, false), LOST))
            return true;
    return false;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds)
{
    {
        ENTER_NVML(); /* in a block of its own, so that other threads can run during the wait */
    }
    for (uint64_t waited = 0; !take_xid(set, event); waited += POLL_MILLISECONDS) {
        if (watches_lost_device(set))
            return NVML_ERROR_GPU_IS_LOST;
        if (waited >= milliseconds)
            return NVML_ERROR_TIMEOUT;
        usleep(POLL_MILLISECONDS * 1000);
    }
    return NVML_SUCCESS;
}
