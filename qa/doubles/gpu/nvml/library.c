/* Starting and stopping, and finding devices. */
#include "double.h"

#include <strings.h>

__thread const char *found;
static int users;

/* Once its firmware has crashed, a GPU fails each request that has to go there (kernel_gsp.c). The
 * kernel itself knows the GPU's identity, and keeps the books of its memory. */
static nvmlReturn_t firmware_error(nvmlDevice_t device, const char *what)
{
    static const char *const identity[] = { "name", "uuid", "bus_id", "minor", "serial" };
    nvmlReturn_t error = number(lookup("broken.%d", GPU_OF(device)), NVML_SUCCESS);
    for (size_t n = 0; error && n < LENGTH(identity); n++)
        if (!strcmp(what, identity[n]))
            return NVML_SUCCESS;
    return error == NVML_ERROR_RESET_REQUIRED && !strcmp(what, "memory") ? NVML_SUCCESS : error;
}

nvmlReturn_t find(nvmlDevice_t device, const char *format, ...)
{
    char what[128];
    FORMAT_INTO(what, format);
    REQUIRE(!lookup("nvml.%d.lost", DEVICE(device)), GPU_IS_LOST);
    TRY(firmware_error(device, what));
    found = lookup("nvml.%d.%s", DEVICE(device), what);
    REQUIRE(found, NOT_SUPPORTED);
    return *found == '!' ? atoi(found + 1) : NVML_SUCCESS;
}

nvmlReturn_t admit(const char *symbol, nvmlDevice_t device)
{
    if (device || !strcmp(symbol, "nvmlDeviceGetCount_v2"))
        frozen("nvml.frozen");
    REQUIRE(users, UNINITIALIZED);
    return number(lookup("fail.%s.%d", symbol, DEVICE(device)) ?: lookup("fail.%s", symbol), 0);
}

const char *name_of(unsigned id, const struct name *names, size_t count)
{
    for (size_t n = 0; n < count; n++)
        if (names[n].id == id)
            return names[n].name;
    return NULL;
}

static int gpu_count(void)
{
    return number(lookup("gpus"), 0);
}

static nvmlReturn_t attach(int gpu, nvmlDevice_t *out)
{
    REQUIRE(!lookup("denied.%d", gpu), NO_PERMISSION);
    TRY(find(HANDLE(gpu), "name"));
    hold_device(gpu, 1);
    *out = HANDLE(gpu);
    return NVML_SUCCESS;
}

static nvmlReturn_t start(unsigned flags)
{
    nvmlDevice_t device;
    record("nvmlInit");
    TRY(number(lookup("nvml.init"), NVML_SUCCESS));
    REQUIRE(!strcmp(lookup("driver.loaded") ?: VERSION, VERSION), LIB_RM_VERSION_MISMATCH);
    __atomic_add_fetch(&users, 1, __ATOMIC_SEQ_CST);
    for (int gpu = 0; gpu < gpu_count() && !(flags & NVML_INIT_FLAG_NO_ATTACH); gpu++) {
        begin_call("attach", gpu);
        attach(gpu, &device);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void)
{
    COUNT(NULL);
    return start(0);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    COUNT(NULL);
    return start(flags);
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER(NULL);
    if (!__atomic_sub_fetch(&users, 1, __ATOMIC_SEQ_CST))
        for (int gpu = 0; gpu < MOST_GPUS; gpu++)
            hold_device(gpu, 0);
    record("nvmlShutdown");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size)
{
    ENTER(NULL);
    REQUIRE(snprintf(out, size, "%s", lookup("driver")) < (int)size, INSUFFICIENT_SIZE);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned size)
{
    ENTER(NULL);
    REQUIRE(snprintf(out, size, "%d." VERSION, NVML_API_VERSION) < (int)size, INSUFFICIENT_SIZE);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out)
{
    ENTER(NULL);
    *out = CUDA;
    return NVML_SUCCESS;
}

#if SINCE(535)
nvmlReturn_t nvmlSystemGetConfComputeState(nvmlConfComputeSystemState_t *out)
{
    ENTER(NULL);
    *out = (nvmlConfComputeSystemState_t){ .ccFeature = number(lookup("nvml.confidential"), 0) };
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    ENTER(NULL);
    *count = gpu_count();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out)
{
    ENTER(HANDLE(index));
    REQUIRE(index < (unsigned)gpu_count(), INVALID_ARGUMENT);
    return attach(index, out);
}

/* Compares the ends, as a bus id's domain may have four digits or eight. */
static nvmlReturn_t attach_by(const char *what, const char *wanted, nvmlDevice_t *out)
{
    for (int gpu = 0; gpu < gpu_count(); gpu++) {
        const char *own = lookup("nvml.%d.%s", gpu, what) ?: "";
        size_t length = strlen(wanted);
        if (length >= 12 && length <= strlen(own) && !strcasecmp(strchr(own, 0) - length, wanted)) {
            begin_call("attach", gpu);
            return attach(gpu, out);
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *out)
{
    ENTER(NULL);
    return attach_by("bus_id", bus_id, out);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out)
{
    ENTER(NULL);
    return attach_by("uuid", uuid, out);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *out)
{
    ENTER(device);
    FIND("name");
    *out = GPU_OF(device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *out)
{
    ENTER(device);
    REQUIRE(!find(MIG_DEVICE(device, index), "name"), NOT_FOUND);
    *out = MIG_DEVICE(device, index);
    return NVML_SUCCESS;
}
