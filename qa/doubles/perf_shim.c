/*
 * A simulated kernel behind perf_event_open, read, ioctl and close, for LD_PRELOAD.
 *
 * Events count at steady rates. It imitates what the agent must cope with: groups too large for
 * a PMU, multiplexing, pinned rivals, Intel's slots leader, CPU hotplug and failing opens.
 * qa/harness/pmu.py steers it through the file named by HWPERF_PERF_SHIM. While a file of that
 * name plus .stall-open, .stall-close or .stall-disable exists, opening a group's member, closing,
 * or disabling a group on CPU 0 does not return.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { RULES = 512, TYPES = 256, CPUS = 4096, FDS = 1 << 17 };

/* The layout that read_group() writes. PERF_FORMAT_ID may be added to it. */
enum { READ_FORMAT = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING };

/* qa/harness/pmu.py declares these too. */
struct rule { int64_t type, config, cpu, error, cost, gauge, head_start, fixed_only, work_us; double rate, step; };
struct pmu { int64_t counters, core, needs_slots; };
struct cpu { int64_t offline, generation, pinned; };
struct control {
    int64_t opens, reads, open_now, on_now, overbooked, rule_count;
    int64_t reads_of[TYPES];
    struct rule rules[RULES];
    struct pmu pmus[TYPES];
    struct cpu cpus[CPUS];
};

struct event {
    int64_t type, config, id, cpu_time;
    const struct rule *rule;
    long double count;
    struct event *leader, *next_member;
    /* Of a leader: */
    struct event *next_group;
    int cpu, on;
    int64_t generation, cost, fixed_only, updated, enabled, running;
};

static struct control *control;
static struct event *events[FDS], *groups[CPUS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

#define REAL(name) ({ static __typeof__(name) *real; real ? real : (real = dlsym(RTLD_NEXT, #name)); })
int ioctl(int fd, unsigned long request, ...);

__attribute__((constructor)) static void attach(void)
{
    const char *path = getenv("HWPERF_PERF_SHIM");
    int fd = path ? open(path, O_RDWR) : -1;
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (control == MAP_FAILED)
        abort();
    close(fd);
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* The last rule that matches wins. -1 matches anything. */
static const struct rule *rule_for(int64_t type, int64_t config, int cpu)
{
    static const struct rule otherwise = { .cost = 1, .rate = 1e6 };
    for (int64_t i = control->rule_count; i-- > 0;) {
        const struct rule *rule = &control->rules[i];
        if ((rule->type == type || rule->type == -1) && (rule->config == config || rule->config == -1)
            && (rule->cpu == cpu || rule->cpu == -1))
            return rule;
    }
    return &otherwise;
}

static int is_dead(const struct event *group)
{
    return group->generation != control->cpus[group->cpu].generation;
}

static int share_counters(const struct event *a, const struct event *b)
{
    return a->type == b->type || (control->pmus[a->type].core && control->pmus[b->type].core);
}

/* The part of the time that a group is on the hardware. */
static double share_of(const struct event *group)
{
    const struct pmu *pmu = &control->pmus[group->type];
    int64_t room = pmu->counters - (pmu->core ? control->cpus[group->cpu].pinned : 0);
    int64_t wanted = 0, rivals = 0, fixed_only = 0;
    if (pmu->counters == 0)
        return 1;
    if (group->cost > room)
        return 0;
    for (const struct event *other = groups[group->cpu]; other; other = other->next_group)
        if (other->on && !is_dead(other) && share_counters(group, other) && other->cost <= room) {
            wanted += other->cost;
            fixed_only += other->fixed_only;
            rivals++;
        }
    return wanted <= room && fixed_only <= 1 ? 1 : 1.0 / rivals;
}

static void advance(struct event *group)
{
    int64_t time = now(), passed = time - group->updated;
    group->updated = time;
    if (!group->on || is_dead(group))
        return;
    int64_t ran = passed * share_of(group);
    group->enabled += passed;
    group->running += ran;
    for (struct event *member = group; member; member = member->next_member)
        member->count += (long double)member->rule->rate * ran / 1e9L;
}

static void advance_cpu(int cpu)
{
    for (struct event *group = groups[cpu]; group; group = group->next_group)
        advance(group);
}

static long open_event(const struct perf_event_attr *attr, int cpu, int leader_fd)
{
    struct event *leader = leader_fd >= 0 ? events[leader_fd] : NULL;
    control->opens++;
    if (cpu < 0 || cpu >= CPUS || attr->type >= TYPES || (leader && leader->cpu != cpu))
        return -EINVAL;
    if ((attr->read_format & ~PERF_FORMAT_ID) != READ_FORMAT)
        abort();
    if (control->cpus[cpu].offline)
        return -ENODEV;
    const struct rule *rule = rule_for(attr->type, attr->config, cpu);
    const struct pmu *pmu = &control->pmus[attr->type];
    int is_metric = pmu->needs_slots && (attr->config & 0xf8ff) == 0x8000;
    int64_t cost = is_metric || !pmu->counters ? 0 : rule->cost;
    if (rule->error)
        return -rule->error;
    if (is_metric && !(leader && leader->config == 0x400))
        return -EINVAL;
    if (leader && pmu->counters && leader->cost + cost > pmu->counters)
        return -EINVAL;

    int fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    struct event *event = calloc(1, sizeof *event);
    if (fd >= FDS || !event)
        abort();
    *event = (struct event){ .type = attr->type, .config = attr->config, .rule = rule, .cpu = cpu,
                             .id = attr->read_format & PERF_FORMAT_ID ? control->opens : 0,
                             .count = rule->head_start,
                             .leader = leader ? leader : event };
    if (leader) {
        struct event *last = leader;
        while (last->next_member)
            last = last->next_member;
        last->next_member = event;
    } else {
        event->on = !attr->disabled;
        event->updated = now();
        event->generation = control->cpus[cpu].generation;
        event->next_group = groups[cpu];
        groups[cpu] = event;
        control->on_now += event->on;
    }
    event->leader->cost += cost;
    event->leader->fixed_only += rule->fixed_only;
    events[fd] = event;
    control->open_now++;
    return fd;
}

/* Gives each member its step, if the reader has done that much work since it last read. */
static void count_work(struct event *group)
{
    for (struct event *member = group; member; member = member->next_member) {
        struct timespec time;
        if (!member->rule->step || !group->on)
            continue;
        /* The true time, even under quiet_cpu.c. */
        REAL(syscall)(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &time);
        int64_t used = time.tv_sec * 1000000LL + time.tv_nsec / 1000;
        if (used - member->cpu_time >= member->rule->work_us)
            member->count += member->rule->step;
        member->cpu_time = used;
    }
}

static ssize_t read_group(struct event *group, uint64_t *words, size_t size)
{
    size_t count = 0, width = group->id ? 2 : 1;
    control->reads++;
    control->reads_of[group->type]++;
    advance(group);
    count_work(group);
    /* Hotplug leaves a group with only its leader. */
    for (struct event *member = group; member; member = is_dead(group) ? NULL : member->next_member) {
        uint64_t *slot = words + 3 + width * count++;
        if ((3 + width * count) * sizeof *words > size)
            return -ENOSPC;
        slot[0] = member->rule->gauge ? (uint64_t)(int64_t)member->rule->rate : (uint64_t)member->count;
        if (group->id)
            slot[1] = member->id;
    }
    words[0] = count;
    words[1] = group->enabled;
    words[2] = group->running;
    return (3 + width * count) * sizeof *words;
}

static void close_event(struct event *event)
{
    struct event **link;
    if (event->leader == event) {
        /* The real kernel would let the orphans count on their own, lock or no lock. */
        if (event->next_member)
            abort();
        advance_cpu(event->cpu);
        for (link = &groups[event->cpu]; *link != event; link = &(*link)->next_group)
            ;
        *link = event->next_group;
        control->on_now -= event->on;
    } else {
        for (link = &event->leader->next_member; *link != event; link = &(*link)->next_member)
            ;
        *link = event->next_member;
        event->leader->cost -= control->pmus[event->type].counters ? event->rule->cost : 0;
        event->leader->fixed_only -= event->rule->fixed_only;
    }
    control->open_now--;
    free(event);
}

static int is_ours(int fd)
{
    return fd >= 0 && fd < FDS && events[fd];
}

/* Unlocks, and turns a negative error number into C's convention. */
static long finish(long result)
{
    pthread_mutex_unlock(&mutex);
    if (result < 0)
        errno = -result;
    return result < 0 ? -1 : result;
}

/* Waits while the control file's name with this suffix exists, and says so with one more file. */
static void stall(const char *suffix)
{
    char path[PATH_MAX], sign[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s.%s", getenv("HWPERF_PERF_SHIM"), suffix);
    if (access(path, F_OK) != 0)
        return;
    snprintf(sign, sizeof sign, "%s.waiting", path);
    mknod(sign, S_IFREG | 0644, 0);
    while (access(path, F_OK) == 0)
        usleep(5000);
    unlink(sign);
}

long syscall(long number, ...)
{
    long a[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++)
        a[i] = va_arg(list, long);
    va_end(list);
    if (number != SYS_perf_event_open)
        return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    pthread_mutex_lock(&mutex);
    long fd = finish(open_event((const struct perf_event_attr *)a[0], (int)a[2], (int)a[3]));
    if (fd >= 0 && events[fd]->leader != events[fd])
        stall("stall-open");
    return fd;
}

ssize_t read(int fd, void *buffer, size_t size)
{
    if (!is_ours(fd))
        return REAL(read)(fd, buffer, size);
    pthread_mutex_lock(&mutex);
    return finish(read_group(events[fd]->leader, buffer, size));
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list list;
    va_start(list, request);
    void *argument = va_arg(list, void *);
    va_end(list);
    if (!is_ours(fd))
        return REAL(ioctl)(fd, request, argument);
    if (request == PERF_EVENT_IOC_DISABLE && events[fd]->cpu == 0)
        stall("stall-disable");
    pthread_mutex_lock(&mutex);
    struct event *group = events[fd];
    int on = request == PERF_EVENT_IOC_ENABLE;
    if (group->leader != group || (!on && request != PERF_EVENT_IOC_DISABLE))
        return finish(-ENOTTY);
    advance_cpu(group->cpu);
    control->on_now += on - group->on;
    group->on = on;
    control->overbooked += on && share_of(group) < 1;
    return finish(0);
}

int close(int fd)
{
    if (is_ours(fd)) {
        stall("stall-close");
        pthread_mutex_lock(&mutex);
        close_event(events[fd]);
        events[fd] = NULL;
        finish(0);
    }
    return REAL(close)(fd);
}
