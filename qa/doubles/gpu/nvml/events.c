/* Event sets. Only XIDs raise events. */
#include "double.h"

#ifdef nvmlEventTypeGpuUnavailableError
#define GPU_UNAVAILABLE nvmlEventTypeGpuUnavailableError
#define RECOVERY_ACTION nvmlEventTypeGpuRecoveryAction
#else
#define GPU_UNAVAILABLE 0
#define RECOVERY_ACTION 0
#endif
/* An H100's, less those that this driver does not know. */
#define SUPPORTED (0xff9f & nvmlEventTypeAll)

struct nvmlEventSet_st {
    int next_xid;
    unsigned long long kinds[MOST_GPUS];
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    ENTER(NULL);
    for (*set = calloc(1, sizeof **set); lookup("xid.%d", (*set)->next_xid);)
        (*set)->next_xid++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    ENTER(NULL);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *kinds)
{
    ENTER(device);
    FIND("name");
    *kinds = SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long kinds,
                                      nvmlEventSet_t set)
{
    ENTER(device);
    REQUIRE(set && !(kinds & ~nvmlEventTypeAll), INVALID_ARGUMENT);
    REQUIRE(!(kinds & ~SUPPORTED), NOT_SUPPORTED);
    FIND("name");
    set->kinds[GPU_OF(device)] |= kinds;
    return NVML_SUCCESS;
}

static int take_event(nvmlEventSet_t set, nvmlEventData_t *out)
{
    struct xid xid;
    while (find_xid(set->next_xid, &xid)) {
        unsigned long long kind = xid.route == UNAVAILABLE ? GPU_UNAVAILABLE
                                  : xid.route == RECOVERY  ? RECOVERY_ACTION
                                  : xid.route == EVENT || xid.route == EVERYWHERE
                                      ? nvmlEventTypeXidCriticalError : nvmlEventTypeNone;
        set->next_xid++;
        if (kind & set->kinds[xid.gpu]) {
            *out = (nvmlEventData_t){ HANDLE(xid.gpu), kind, xid.code, -1, -1 };
            return 1;
        }
    }
    return 0;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned timeout_ms)
{
    int64_t deadline = now() + 1000LL * timeout_ms;
    ENTER(NULL);
    for (int64_t left; !take_event(set, out); load_world()) {
        REQUIRE((left = deadline - now()) > 0, TIMEOUT);
        usleep(left < 100000 ? left : 100000);
    }
    return NVML_SUCCESS;
}
