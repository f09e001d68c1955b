/* Reading values. A timed GPU is sampled on the beat of its watch, and the others at each read. */
#include "double.h"

#include <math.h>

/* What is added to a blank, where there is no value. */
enum absence { PRESENT = -1, UNKNOWN, UNSUPPORTED = 2 };
/* The fields up to the PCI address are known without the GPU's firmware. */
enum { LAST_IDENTITY = 57 };

static int is_timed_gpu(struct pair entity)
{
    return entity.group == GPU && is_timed(entity.id);
}

/* When the engine last took a sample; 0 if never. */
static int64_t last_sample(struct pair entity, struct watch watch, int64_t time)
{
    time = watch.until < time ? watch.until : time;
    return time > watch.from && is_timed_gpu(entity) ? time - (time - watch.from) % watch.period
                                                     : time;
}

static enum absence absence(struct pair entity, int field, const char *text, struct watch watch,
                            int64_t time)
{
    int is_gpus =
        entity.group == GPU || entity.group == GPU_INSTANCE || entity.group == COMPUTE_INSTANCE;
    if (is_gpus && (gpu_state(gpu_of(entity)) != STATE_OK || time >= gave_up_at()))
        return UNKNOWN;
    /* NVML's errors become blanks, and the engine goes on calling the GPU sound. */
    if (is_gpus && field > LAST_IDENTITY && lookup("broken.%d", gpu_of(entity)))
        return UNKNOWN;
    if (is_profiling(field) && !lookup("nvml.%d.gpm", gpu_of(entity)) &&
        !access(beside("paused"), F_OK))
        return UNKNOWN;
    /* It takes two samples to make a difference. */
    if (text && is_profiling(field) && is_timed_gpu(entity) &&
        (!watch.period || time - watch.period < watch.from))
        return UNKNOWN;
    return !text ? UNSUPPORTED : strcmp(text, "blank") ? PRESENT : UNKNOWN;
}

/* Utilisation is the driver's last window, and profiling covers the span since the last sample. */
static long double measure(struct pair entity, int field, const char *text, struct watch watch,
                           int64_t time)
{
    int gpu = gpu_of(entity);
    long double value = amount_at(text, gpu, time);
    if (is_profiling(field) && watch.period < GPM_FLOOR && lookup("nvml.%d.gpm", gpu))
        return field == DRAM_ACTIVE ? NAN : 0;
    if (!is_timed_gpu(entity))
        return value;
    if (field == UTILIZATION || field == MEMORY_UTILIZATION) {
        struct window last = window(gpu, last_window(gpu, time));
        return field == UTILIZATION ? last.percent : last.memory_percent;
    }
    if (is_profiling(field) && field <= PCIE_RX)
        return value *
               busy_share(gpu, field >= PCIE_TX ? COPIES : KERNELS, time - watch.period, time);
    return value;
}

/* An engine that has given up stores a blank over the last XID at the next beat of its watch. */
static void fill_xid(char *out, struct pair entity, struct watch watch, int64_t time)
{
    struct xid xid;
    AT(int64_t, out, VALUE) = BLANK;
    if (watch.period && time - (time - watch.from) % watch.period > gave_up_at())
        return;
    AT(int64_t, out, VALUE_STAMP) = 1;
    for (int n = 0; next_xid(entity, &n, &xid);) {
        AT(int64_t, out, VALUE_STAMP) = xid.stamp;
        AT(int64_t, out, VALUE) = xid.code;
    }
}

static void fill_value(char *out, struct pair entity, int field, struct watch watch, int64_t time)
{
    const char *text = lookup("dcgm.%u.%u.%d", entity.group, entity.id, field);
    char type = *(lookup("dcgm.type.%d", field) ?: "i");
    enum absence blank = absence(entity, field, text, watch, time);
    int is_old = text && !strncmp(text, "old:", 4);
    long long word;

    memset(out, 0, VALUE_SIZE);
    WORD(out, 0) = VALUE_VERSION;
    AT(struct pair, out, VALUE_ENTITY) = entity;
    AT(uint16_t, out, VALUE_FIELD) = field;
    AT(uint16_t, out, VALUE_TYPE) = type;
    AT(int, out, VALUE_STATUS) = !time ? NOT_WATCHED : text && *text == '!' ? atoi(text + 1) : OK;
    if (AT(int, out, VALUE_STATUS))
        return;
    AT(int64_t, out, VALUE_STAMP) = stamp_of(time) - is_old * 3600LL * SECOND;
    if (is_old)
        text += 4;
    if (field == XID)
        fill_xid(out, entity, watch, time);
    else if (type == 's')
        snprintf(out + VALUE, 256, "%s",
                 blank == PRESENT ? text
                 : blank          ? "<<<NOT_SUPPORTED>>>"
                                  : "<<<NULL>>>");
    else if (type == 'd')
        AT(double, out, VALUE) =
            blank == PRESENT ? measure(entity, field, text, watch, time) : BLANK_DOUBLE + blank;
    else if (type == 'b')
        for (unsigned *place = &WORD(out, VALUE); next(&text, &word);)
            *place++ = word;
    else
        AT(int64_t, out, VALUE) =
            blank == PRESENT ? (int64_t)measure(entity, field, text, watch, time) : BLANK + blank;
}

int dcgmEntitiesGetLatestValues(uintptr_t handle, struct pair *entities, unsigned entity_count,
                                uint16_t *fields, unsigned field_count, unsigned live, char *out)
{
    ENTER(entity_count && entity_count <= MAX_ENTITIES && field_count && field_count <= 128,
          BADPARAM);
    int64_t time = now();
    for (struct pair *entity = entities; entity < entities + entity_count; entity++)
        for (uint16_t *field = fields; field < fields + field_count; field++, out += VALUE_SIZE) {
            const char *text = lookup("dcgm.%u.%u.%d", entity->group, entity->id, *field);
            if (!is_known(*field) || lookup("dcgm.rejects.%d", *field) || (text && !*text))
                return GENERIC;
            if (live && *field == XID)
                return GENERIC;
            /* The engine of 4.6 dies of this. */
            if (live && is_profiling(*field))
                return NOT_CONNECTED;
            struct watch watch = watch_of(*entity, *field);
            fill_value(out, *entity, *field, watch,
                       live ? time : last_sample(*entity, watch, time));
        }
    return OK;
}

typedef int receiver(unsigned group, unsigned entity, void *values, int count, void *context);

static void deliver(const char *value, receiver *receive, void *context)
{
    int64_t past[PAST_SIZE / 8] = { 0 };
    struct pair entity = AT(struct pair, value, VALUE_ENTITY);
    memcpy((char *)past + PAST_FIELD, value + VALUE_FIELD,
           VALUE_STATUS + sizeof(int) - VALUE_FIELD);
    memcpy((char *)past + PAST_STAMP, value + VALUE_STAMP, VALUE_SIZE - VALUE_STAMP);
    receive(entity.group, entity.id, past, 1, context);
}

/* The history of XIDs begins with a blank. */
static void deliver_xids(struct pair entity, int64_t since, receiver *receive, void *context)
{
    _Alignas(8) char value[VALUE_SIZE];
    struct xid xid;
    fill_value(value, entity, XID, (struct watch){ 0 }, now());
    AT(int64_t, value, VALUE_STAMP) = stamp_of(now());
    AT(int64_t, value, VALUE) = BLANK;
    deliver(value, receive, context);
    for (int n = 0; next_xid(entity, &n, &xid);) {
        AT(int64_t, value, VALUE_STAMP) = xid.stamp;
        AT(int64_t, value, VALUE) = xid.code;
        if (xid.stamp >= since)
            deliver(value, receive, context);
    }
}

static void deliver_samples(struct pair entity, int field, int64_t since, int64_t until,
                            receiver *receive, void *context)
{
    _Alignas(8) char value[VALUE_SIZE];
    struct watch watch = watch_of(entity, field);
    if (!watch.until)
        return;
    int64_t dropped = until - watch.kept_for - watch.from;
    int64_t time = watch.from + (dropped > 0 ? (dropped / watch.period + 1) * watch.period : 0);
    for (; time <= until && time <= watch.until; time += watch.period)
        if (stamp_of(time) >= since) {
            fill_value(value, entity, field, watch, time);
            deliver(value, receive, context);
        }
}

int dcgmGetValuesSince_v2(uintptr_t handle, uintptr_t g, uintptr_t f, int64_t since,
                          int64_t *resume, receiver *receive, void *context)
{
    ENTER(groups[g].used && field_groups[f].count, BADPARAM);
    int64_t until = now();
    for (int e = 0; e < groups[g].count; e++)
        for (int n = 0; n < field_groups[f].count; n++)
            if (field_groups[f].ids[n] == XID)
                deliver_xids(groups[g].members[e], since, receive, context);
            else
                deliver_samples(groups[g].members[e], field_groups[f].ids[n], since, until, receive,
                                context);
    *resume = stamp_of(until) + 1;
    return OK;
}
