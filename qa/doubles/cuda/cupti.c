/* libcupti, with no GPU behind it. It is built against NVIDIA's headers, so its records are laid
 * out as that release's are: KERNEL, GRAPH, COPY, PEER_COPY and MEMSET name their types.
 *
 * The double_* functions play the driver. It aborts on what would harm a real program.
 *
 * DOUBLE_SUBSCRIBE_ERROR=N, DOUBLE_ENABLE_ERROR=N  those calls fail with this CUptiResult
 * DOUBLE_NO_GRAPH_RECORDS=1                        as before CUDA 11.7
 * DOUBLE_VERSION=N                                 what cuptiGetVersion gives
 */
#include <cupti.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { QUEUES = 8192, KINDS = 128 };
/* From the list in cupti_version.h. */
enum { CUDA_10_2 = 12, CUDA_12_4 = 22 };

/* CUPTI fills a buffer for each thread. */
static struct queue {
    uint8_t *buffer;
    size_t size, used;
} queues[QUEUES];
static int queues_used;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int in_buffer_callback;

static CUpti_CallbackFunc on_call;
static CUpti_BuffersCallbackRequestFunc on_request;
static CUpti_BuffersCallbackCompleteFunc on_complete;
static char enabled_calls[CUPTI_DRIVER_TRACE_CBID_SIZE], enabled_kinds[KINDS];
static size_t dropped;
static _Atomic int is_finalized;
#if CUPTI_API_VERSION >= 22
static _Atomic int reports_fatal_errors;
#endif
static pid_t subscribed_pid;
static uint32_t last_correlation;
static uint64_t gpu_clock = 1000000000;

int double_subscriptions;
/* Only a forced flush returns buffers, as when each has an unfinished record. */
_Atomic int double_holds_buffers;
_Atomic int double_flush_hangs;
/* How often a flush has waited for the program's streams. */
_Atomic int double_synchronizations;

static void require(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "CUPTI double: %s\n", what);
        abort();
    }
}

static CUptiResult error_from(const char *variable) {
    return getenv(variable) ? atoi(getenv(variable)) : CUPTI_SUCCESS;
}

static size_t record_size(CUpti_ActivityKind kind) {
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(KERNEL);
    case CUPTI_ACTIVITY_KIND_GRAPH_TRACE: return sizeof(GRAPH);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(COPY);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(PEER_COPY);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(MEMSET);
    default: return 0;
    }
}

static uint32_t api_version(void) {
    return getenv("DOUBLE_VERSION") ? atoi(getenv("DOUBLE_VERSION")) : CUPTI_API_VERSION;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    *version = api_version();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    *text = "CUPTI_ERROR_NOT_INITIALIZED";
    return result == CUPTI_ERROR_NOT_INITIALIZED ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
    (void)data;
    double_subscriptions++;
    if (error_from("DOUBLE_SUBSCRIBE_ERROR")) return error_from("DOUBLE_SUBSCRIBE_ERROR");
    if (on_call) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    on_call = callback;
    subscribed_pid = getpid();
    *handle = (CUpti_SubscriberHandle)&on_call;
    return CUPTI_SUCCESS;
}

int double_is_subscribed(void) { return on_call != NULL; }

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    require(handle == (CUpti_SubscriberHandle)&on_call, "not the subscriber");
    require(!enabled_kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL], "tracing was switched off");
    on_call = NULL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId call) {
    require(handle == (CUpti_SubscriberHandle)&on_call, "not the subscriber");
    if (domain >= CUPTI_CB_DOMAIN_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
#if CUPTI_API_VERSION >= 22
    if (domain == CUPTI_CB_DOMAIN_STATE && call == CUPTI_CBID_STATE_FATAL_ERROR) {
        reports_fatal_errors = enable;
        return CUPTI_SUCCESS;
    }
#endif
    require(domain == CUPTI_CB_DOMAIN_DRIVER_API, "not the driver's domain");
    if (call >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    enabled_calls[call] = enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
    on_request = request;
    on_complete = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    require(!enabled_kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL], "the clock came too late");
    gpu_clock = clock();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    require(kind != CUPTI_ACTIVITY_KIND_KERNEL, "this kind serialises the GPU");
    if (error_from("DOUBLE_ENABLE_ERROR")) return error_from("DOUBLE_ENABLE_ERROR");
    if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE && getenv("DOUBLE_NO_GRAPH_RECORDS"))
        return CUPTI_ERROR_INVALID_KIND;
    require(record_size(kind), "a kind that the double lacks");
    enabled_kinds[kind] = 1;
    return CUPTI_SUCCESS;
}

static void complete(struct queue *queue) {
    if (!queue->buffer) return;
    in_buffer_callback = 1;
    on_complete(NULL, 0, queue->buffer, queue->size, queue->used);
    in_buffer_callback = 0;
    *queue = (struct queue){0};
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    require(!in_buffer_callback, "a flush from a buffer callback deadlocks");
    require(getpid() == subscribed_pid, "a flush in the child of a fork");
    if (is_finalized) return CUPTI_ERROR_NOT_INITIALIZED;
    double_synchronizations += api_version() <= CUDA_10_2;
    while (double_flush_hangs) sleep(1);
    pthread_mutex_lock(&mutex);
    if (!double_holds_buffers || flag == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
        for (int index = 0; index < queues_used; index++) complete(&queues[index]);
    pthread_mutex_unlock(&mutex);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + record_size((*record)->kind) : buffer;
    if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    (void)context, (void)stream;
    *count = __atomic_exchange_n(&dropped, 0, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}

/* After a fatal error CUPTI finalizes itself, and newer releases say so: see cupti_callbacks.h. */
void double_fail(CUptiResult result) {
    is_finalized = 1;
    memset(enabled_kinds, 0, sizeof enabled_kinds);
    memset(enabled_calls, 0, sizeof enabled_calls);
#if CUPTI_API_VERSION >= 22
    CUpti_StateData data = {.notification = {.result = result, .message = "as planned"}};
    if (reports_fatal_errors) on_call(NULL, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &data);
#endif
    (void)result;
}

/* The calling thread makes a driver call. */
void double_call(CUpti_CallbackId call, uint32_t correlation) {
    if (!on_call || !enabled_calls[call]) return;
    CUpti_CallbackData data = {.callbackSite = CUPTI_API_ENTER, .correlationId = correlation};
    on_call(NULL, CUPTI_CB_DOMAIN_DRIVER_API, call, &data);
    data.callbackSite = CUPTI_API_EXIT;
    on_call(NULL, CUPTI_CB_DOMAIN_DRIVER_API, call, &data);
}

#define FILL(type) \
    ((type *)place)->kind = kind, ((type *)place)->correlationId = correlation, \
    ((type *)place)->start = start, ((type *)place)->end = end

/* The GPU finishes some work. Gives the record's offset in its buffer, or -1 if there is none. */
long double_record(int number, CUpti_ActivityKind kind, uint32_t correlation, uint64_t start,
                   uint64_t end) {
    if (!enabled_kinds[kind]) return -1;
    require(number < QUEUES, "too many threads for the double");
    struct queue *queue = &queues[number];
    size_t size = record_size(kind), max_records;
    long offset = -1;
    pthread_mutex_lock(&mutex);
    if (number >= queues_used) queues_used = number + 1;
    if (queue->used + size > queue->size) {
        complete(queue);
        on_request(&queue->buffer, &queue->size, &max_records);
        require((uintptr_t)queue->buffer % 8 == 0, "a buffer is not aligned");
    }
    if (queue->buffer) {
        /* So that a field that is read at the wrong offset shows. */
        void *place = memset(queue->buffer + queue->used, 0xa5, size);
        if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) FILL(KERNEL);
        if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) FILL(GRAPH);
        if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) FILL(COPY);
        if (kind == CUPTI_ACTIVITY_KIND_MEMCPY2) FILL(PEER_COPY);
        if (kind == CUPTI_ACTIVITY_KIND_MEMSET) FILL(MEMSET);
        offset = queue->used;
        queue->used += size;
    } else {
        __atomic_add_fetch(&dropped, 1, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&mutex);
    return offset;
}

/* The calling thread launches kernels, which run one after another with a gap between them. */
void double_launch(long count, uint64_t nanoseconds) {
    static int threads;
    static __thread int number;
    if (!number) number = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
    while (count--) {
        uint32_t correlation = __atomic_add_fetch(&last_correlation, 1, __ATOMIC_RELAXED);
        uint64_t start = __atomic_fetch_add(&gpu_clock, nanoseconds + 1000, __ATOMIC_RELAXED);
        double_call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, correlation);
        double_record(number, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, correlation, start,
                      start + nanoseconds);
    }
}

/* The calling thread launches a graph of a copy and then two kernels, each of this length. The
 * release notes of CUDA 12.4 Update 1 list a crash of such a graph under graph-level tracing. */
void double_launch_graph(uint64_t nanoseconds) {
    uint32_t correlation = __atomic_add_fetch(&last_correlation, 1, __ATOMIC_RELAXED);
    uint64_t start = __atomic_fetch_add(&gpu_clock, 4 * nanoseconds, __ATOMIC_RELAXED);
    double_call(CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, correlation);
    if (enabled_kinds[CUPTI_ACTIVITY_KIND_GRAPH_TRACE]) {
        require(api_version() > CUDA_12_4, "a graph with a copy has crashed the program");
        double_record(0, CUPTI_ACTIVITY_KIND_GRAPH_TRACE, correlation, start, start + 3 * nanoseconds);
        return;
    }
    for (int node = 0; node < 3; node++, start += nanoseconds)
        double_record(0, node ? CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL : CUPTI_ACTIVITY_KIND_MEMCPY,
                      correlation, start, start + nanoseconds);
}
