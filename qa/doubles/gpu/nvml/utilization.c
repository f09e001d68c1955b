/* Utilisation: the last window, the ring of windows, and each process's mean over them. */
#include "double.h"

#include <math.h>

enum { MOST_SAMPLES = 4096 };

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out)
{
    int gpu = DEVICE(device);
    ENTER(device);
    FIND("utilization");
    *out = (nvmlUtilization_t){ AMOUNT, number(strchr(found, ' '), 0) };
    if (is_timed(gpu)) {
        struct window last = window(gpu, last_window(gpu, now()));
        *out = (nvmlUtilization_t){ last.percent, last.memory_percent };
    }
    return NVML_SUCCESS;
}

/* The ring's windows that are stamped after `since`, oldest first. With "ring.GPU.dry" it takes none
 * while the GPU is idle, as on GB10, and with "ring.GPU.stopped" none after that time. */
static unsigned windows_since(int gpu, unsigned long long since, struct window *out)
{
    int64_t last = last_window(gpu, number(lookup("ring.%d.stopped", gpu), now()));
    int is_dry = !!lookup("ring.%d.dry", gpu);
    unsigned count = 0;
    for (int64_t index = last - RING + 1; index <= last; index++) {
        out[count] = window(gpu, index);
        count += (unsigned long long)out[count].stamp > since && (!is_dry || out[count].share);
    }
    return count;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type,
                                  unsigned long long since, nvmlValueType_t *value_type,
                                  unsigned *count, nvmlSample_t *out)
{
    struct window ring[RING];
    unsigned coder = 0;
    ENTER(device);
    REQUIRE(count && (!out || *count) && type < NVML_SAMPLINGTYPE_COUNT, INVALID_ARGUMENT);
    REQUIRE(type >= NVML_GPU_UTILIZATION_SAMPLES && type <= NVML_DEC_UTILIZATION_SAMPLES,
            NOT_SUPPORTED);
    FIND("utilization");
    if (type >= NVML_ENC_UTILIZATION_SAMPLES) {
        FIND(type == NVML_ENC_UTILIZATION_SAMPLES ? "encoder" : "decoder");
        coder = AMOUNT;
    }
    unsigned held = windows_since(DEVICE(device), out ? since : 0, ring);
    REQUIRE(held, NOT_FOUND);
    *value_type = NVML_VALUE_TYPE_UNSIGNED_INT;
    *count = out && *count < held ? *count : held;
    for (unsigned n = 0; out && n < *count; n++) {
        out[n] = (nvmlSample_t){ ring[n].stamp, { .ullVal = 0xdeadULL << 32 } };
        out[n].sampleValue.uiVal = type == NVML_GPU_UTILIZATION_SAMPLES ? ring[n].percent
                                   : type == NVML_MEMORY_UTILIZATION_SAMPLES
                                       ? ring[n].memory_percent
                                       : coder;
    }
    return NVML_SUCCESS;
}

/* Each process that a window names gets all the work of its windows, as a mean over every window.
 */
static unsigned timed_loads(int gpu, unsigned long long since, nvmlProcessUtilizationSample_t *out)
{
    struct window ring[RING];
    unsigned held = windows_since(gpu, since, ring), count = 0;
    for (unsigned first = 0; first < held; first++) {
        unsigned pid = ring[first].pid;
        double sm = 0, memory = 0;
        for (unsigned n = first; n < held; n++)
            if (ring[n].pid == pid)
                sm += 100 * ring[n].share, memory += ring[n].memory_percent, ring[n].pid = 0;
        if (pid)
            out[count++] = (nvmlProcessUtilizationSample_t){
                pid, ring[held - 1].stamp, lround(sm / held), lround(memory / held), 0, 0
            };
    }
    return count;
}

static unsigned fixed_loads(nvmlDevice_t device, unsigned long long since,
                            nvmlProcessUtilizationSample_t *out)
{
    unsigned count = 0;
    for (unsigned n = 0; count < MOST_SAMPLES && !find(device, "process.%u", n); n++) {
        nvmlProcessUtilizationSample_t one = { .timeStamp = gpu_stamp_of(DEVICE(device), now()) };
        sscanf(found, "%u %*s %*s %u %u %u %u", &one.pid, &one.smUtil, &one.memUtil, &one.encUtil,
               &one.decUtil);
        if (one.smUtil && one.timeStamp > since)
            out[count++] = one;
    }
    return count;
}

/* With no sample, `count` is left as it was. */
static nvmlReturn_t process_loads(nvmlDevice_t device, unsigned long long since, int has_room,
                                  unsigned *count, nvmlProcessUtilizationSample_t **loads)
{
    static __thread nvmlProcessUtilizationSample_t *all;
    unsigned room = has_room ? *count : 0;
    FIND("utilization");
    *loads = all = all ?: calloc(MOST_SAMPLES, sizeof *all);
    unsigned held = is_timed(DEVICE(device)) ? timed_loads(DEVICE(device), since, all)
                                             : fixed_loads(device, since, all);
    REQUIRE(held, NOT_FOUND);
    *count = held;
    return held > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t *out, unsigned *count,
                                             unsigned long long since)
{
    nvmlProcessUtilizationSample_t *loads;
    ENTER(device);
    TRY(process_loads(device, since, !!out, count, &loads));
    memcpy(out, loads, *count * sizeof *out);
    return NVML_SUCCESS;
}

#if SINCE(570)
nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device,
                                                   nvmlProcessesUtilizationInfo_t *out)
{
    nvmlProcessUtilizationSample_t *load;
    ENTER(device);
    REQUIRE(out->version == nvmlProcessesUtilizationInfo_v1, ARGUMENT_VERSION_MISMATCH);
    TRY(process_loads(device, out->lastSeenTimeStamp, !!out->procUtilArray,
                      &out->processSamplesCount, &load));
    for (unsigned n = 0; n < out->processSamplesCount; n++, load++)
        out->procUtilArray[n] = (nvmlProcessUtilizationInfo_v1_t){ load->timeStamp,
                                                                   load->pid,
                                                                   load->smUtil,
                                                                   load->memUtil,
                                                                   load->encUtil,
                                                                   load->decUtil,
                                                                   0,
                                                                   0 };
    return NVML_SUCCESS;
}
#endif
