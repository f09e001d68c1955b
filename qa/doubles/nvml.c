/* A simulated libnvidia-ml. See gpu_world.h.
 *
 * Keys are "nvml.DEVICE.WHAT". A missing key is "not supported" and a value "!N" is the error N.
 * GPU g is device g, and its MIG device m is device 100 * (g + 1) + m.
 */
#include "gpu_world.h"

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10 };
enum { GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };

typedef struct device *handle;
#define HANDLE(device) ((handle)(intptr_t)((device) + 0x1000))
#define DEVICE(handle) ((int)((intptr_t)(handle) - 0x1000))

static __thread const char *found;

FORMAT(2) static int find(handle device, const char *format, ...)
{
    char what[64];
    FORMAT_INTO(what, format);
    frozen("nvml.frozen");
    if (lookup("nvml.%d.lost", DEVICE(device)))
        return GPU_IS_LOST;
    found = lookup("nvml.%d.%s", DEVICE(device), what);
    return !found ? NOT_SUPPORTED : *found == '!' ? atoi(found + 1) : OK;
}

#define FIND(...)                       \
    do {                                \
        int status = find(__VA_ARGS__); \
        if (status)                     \
            return status;              \
    } while (0)

#define NUMBER(function, type, what)       \
    int function(handle device, type *out) \
    {                                      \
        FIND(device, what);                \
        *out = amount(found);              \
        return OK;                         \
    }

#define NUMBER_OF(function, what)                              \
    int function(handle device, unsigned which, unsigned *out) \
    {                                                          \
        FIND(device, what ".%u", which);                       \
        *out = amount(found);                                  \
        return OK;                                             \
    }

#define PAIR(function, what)                                       \
    int function(handle device, unsigned *first, unsigned *second) \
    {                                                              \
        FIND(device, what);                                        \
        sscanf(found, "%u %u", first, second);                     \
        return OK;                                                 \
    }

#define TEXT(function, what)                              \
    int function(handle device, char *out, unsigned size) \
    {                                                     \
        FIND(device, what);                               \
        snprintf(out, size, "%s", found);                 \
        return OK;                                        \
    }

TEXT(nvmlDeviceGetName, "name")
TEXT(nvmlDeviceGetUUID, "uuid")
TEXT(nvmlDeviceGetSerial, "serial")
NUMBER(nvmlDeviceGetMinorNumber, unsigned, "minor")
NUMBER(nvmlDeviceGetPowerUsage, unsigned, "power")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "enforced_limit")
NUMBER(nvmlDeviceGetPerformanceState, unsigned, "pstate")
NUMBER(nvmlDeviceGetPcieReplayCounter, unsigned, "pcie_replays")
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "throttle_reasons")
NUMBER(nvmlDeviceGetMaxMigDeviceCount, unsigned, "mig_capacity")
NUMBER(nvmlDeviceGetGpuInstanceId, unsigned, "gpu_instance")
NUMBER(nvmlDeviceGetComputeInstanceId, unsigned, "compute_instance")
NUMBER_OF(nvmlDeviceGetClockInfo, "clock")
NUMBER_OF(nvmlDeviceGetTemperature, "temperature")
NUMBER_OF(nvmlDeviceGetTemperatureThreshold, "threshold")
NUMBER_OF(nvmlDeviceGetNvLinkState, "link_state")
NUMBER_OF(nvmlDeviceGetNvLinkRemoteDeviceType, "link_remote_kind")
PAIR(nvmlDeviceGetEncoderUtilization, "encoder")
PAIR(nvmlDeviceGetDecoderUtilization, "decoder")
PAIR(nvmlDeviceGetMigMode, "mig_mode")

int nvmlInit_v2(void)
{
    load_world();
    record("nvmlInit");
    return number(lookup("nvml.init"), OK);
}

int nvmlShutdown(void)
{
    record("nvmlShutdown");
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size)
{
    snprintf(out, size, "%s", lookup("driver"));
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    frozen("nvml.frozen");
    *count = number(lookup("gpus"), 0);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out)
{
    FIND(HANDLE(index), "name");
    *out = HANDLE(index);
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned index, handle *out)
{
    *out = HANDLE(100 * (DEVICE(device) + 1) + index);
    return find(*out, "name") ? NOT_FOUND : OK;
}

struct pci {
    char legacy[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

int nvmlDeviceGetPciInfo_v3(handle device, struct pci *out)
{
    FIND(device, "bus_id");
    snprintf(out->bus_id, sizeof out->bus_id, "%s", found);
    return OK;
}

int nvmlDeviceGetUtilizationRates(handle device, unsigned *out)
{
    FIND(device, "utilization");
    sscanf(found, "%u %u", &out[0], &out[1]);
    return OK;
}

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory *out)
{
    if (out->version != 0x02000028)
        return VERSION_MISMATCH;
    FIND(device, "memory");
    sscanf(found, "%llu %llu %llu", &out->total, &out->reserved, &out->used);
    out->free = out->total - out->reserved - out->used;
    return OK;
}

struct field {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type;
    int status;
    unsigned long long value;
};

int nvmlDeviceGetFieldValues(handle device, int count, struct field *fields)
{
    FIND(device, "name");
    for (struct field *field = fields; field < fields + count; field++) {
        field->status = find(device, "field.%u.%d", field->id, (int)field->scope);
        field->value = field->status ? 0 : amount(found);
        field->timestamp = now_us();
        field->type = field->id == 82 || field->id == 186 ? 1 : 3;
        if (field->type == 1) /* 32 bits: the rest of the union is rubbish */
            field->value |= 0xdeadULL << 32;
    }
    return OK;
}

int nvmlDeviceGetNvLinkErrorCounter(handle device, unsigned link, unsigned which, uint64_t *out)
{
    FIND(device, "link_errors.%u.%u", link, which);
    *out = amount(found);
    return OK;
}

int nvmlDeviceGetTopologyCommonAncestor(handle first, handle second, unsigned *level)
{
    *level = DEVICE(first) / 2 == DEVICE(second) / 2 ? 10 : 50;
    return OK;
}

int nvmlDeviceGetCpuAffinity(handle device, unsigned words, unsigned long *mask)
{
    FIND(device, "cpus");
    memset(mask, 0, words * sizeof *mask);
    mask[0] = number(found, 0);
    return OK;
}

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
};

/* "process.N" is pid, bytes, GPU instance, then the SM, memory, encoder and decoder loads. */
int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process *out)
{
    unsigned room = *count;
    FIND(device, "name");
    for (*count = 0; !find(device, "process.%u", *count); ++*count) {
        struct process one = { 0 };
        sscanf(found, "%u %llu %u", &one.pid, &one.memory, &one.gpu_instance);
        if (*count < room)
            out[*count] = one;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

/* Each process is listed here as well, as one is that both draws and computes. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(handle device, unsigned *count, struct process *out)
{
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, out);
}

struct load {
    unsigned pid;
    unsigned long long timestamp;
    unsigned sm, memory, encoder, decoder;
};

int nvmlDeviceGetProcessUtilization(handle device, struct load *out, unsigned *count, uint64_t since)
{
    unsigned room = *count;
    FIND(device, "utilization");
    *count = 0;
    for (unsigned n = 0; !find(device, "process.%u", n); n++) {
        struct load one = { .timestamp = now_us() };
        sscanf(found, "%u %*s %*s %u %u %u %u", &one.pid, &one.sm, &one.memory, &one.encoder,
               &one.decoder);
        if (one.sm && one.timestamp > since && ++*count <= room)
            out[*count - 1] = one;
    }
    return *count > room ? INSUFFICIENT_SIZE : *count ? OK : NOT_FOUND;
}

/* An event set is the number of the next "xid.N", which is GPU, code and time. */
int nvmlEventSetCreate(unsigned **set)
{
    for (*set = calloc(1, sizeof **set); lookup("xid.%u", **set);)
        ++**set;
    return OK;
}

int nvmlEventSetFree(unsigned *set)
{
    free(set);
    return OK;
}

int nvmlDeviceRegisterEvents(handle device, uint64_t kinds, unsigned *set)
{
    return kinds == 8 && set ? find(device, "name") : INVALID_ARGUMENT;
}

struct event {
    handle device;
    unsigned long long kind, data;
    unsigned gpu_instance, compute_instance;
};

int nvmlEventSetWait_v2(unsigned *set, struct event *out, unsigned timeout_ms)
{
    int gpu, code;
    const char *xid = lookup("xid.%u", *set);
    if (!xid || sscanf(xid, "%d %d", &gpu, &code) != 2) {
        usleep(1000 * timeout_ms);
        return TIMEOUT;
    }
    ++*set;
    *out = (struct event){ HANDLE(gpu), 8, code, -1, -1 };
    return OK;
}

/* A GPM sample only remembers whose it is, and when it was taken. */
struct sample {
    handle device;
    int64_t time;
};

int nvmlGpmQueryDeviceSupport(handle device, unsigned *answer)
{
    if (answer[0] != 1)
        return VERSION_MISMATCH;
    answer[1] = !find(device, "gpm");
    return OK;
}

int nvmlGpmSampleAlloc(struct sample **out)
{
    record("nvmlGpmSampleAlloc");
    *out = calloc(1, sizeof **out);
    return OK;
}

int nvmlGpmSampleFree(struct sample *sample)
{
    record("nvmlGpmSampleFree");
    free(sample);
    return OK;
}

int nvmlGpmSampleGet(handle device, struct sample *out)
{
    FIND(device, "gpm");
    *out = (struct sample){ device, now_us() };
    return OK;
}

int nvmlGpmMigSampleGet(handle device, unsigned gpu_instance, struct sample *out)
{
    for (int index = 0; index < 7; index++) {
        handle mig = HANDLE(100 * (DEVICE(device) + 1) + index);
        if (!find(mig, "gpu_instance") && number(found, -1) == gpu_instance)
            return nvmlGpmSampleGet(mig, out);
    }
    return INVALID_ARGUMENT;
}

struct query {
    unsigned version, count;
    struct sample *earlier, *later;
    struct {
        unsigned id;
        int status;
        double value;
        char *names[3];
    } metrics[];
};

int nvmlGpmMetricsGet(struct query *query)
{
    if (query->version != 1 || !query->earlier->time || query->earlier->time > query->later->time)
        return INVALID_ARGUMENT;
    for (unsigned n = 0; n < query->count; n++) {
        query->metrics[n].status = find(query->later->device, "gpm.%u", query->metrics[n].id);
        query->metrics[n].value = query->metrics[n].status ? 0 : amount(found);
    }
    return OK;
}
