/*
 * The least that an agent written the usual way can cost: one group read for each CPU, and the
 * library's own pmdaFetch with hashed look-up. Usage: floor EVENTS. It serves floor.eN.
 */
#include <linux/perf_event.h>
#include <pcp/pmapi.h>
#include <pcp/pmda.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define DOMAIN 418
/* A group read gives its size, then the times enabled and running. */
#define HEADER 3

static int events, cpus, *leaders;
static uint64_t *counts;

static int value(pmdaMetric *metric, unsigned cpu, pmAtomValue *atom)
{
    atom->ull = counts[cpu * (HEADER + events) + HEADER + pmID_item(metric->m_desc.pmid)];
    return PMDA_FETCH_STATIC;
}

static int fetch(int count, pmID *pmids, pmResult **result, pmdaExt *ext)
{
    for (int cpu = 0; cpu < cpus; cpu++)
        if (read(leaders[cpu], counts + cpu * (HEADER + events), 8 * (HEADER + events)) < 0)
            return -errno;
    return pmdaFetch(count, pmids, result, ext);
}

static int look_up(const char *name, pmID *pmid, pmdaExt *ext)
{
    *pmid = pmID_build(ext->e_domain, 0, atoi(name + strlen("floor.e")));
    return 0;
}

int main(int argc, char **argv)
{
    static pmdaInterface dispatch;
    struct rlimit limit;
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .type = PERF_TYPE_SOFTWARE,
        .config = PERF_COUNT_SW_CONTEXT_SWITCHES,
        .read_format = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED |
                       PERF_FORMAT_TOTAL_TIME_RUNNING,
    };
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    events = argc > 1 ? atoi(argv[1]) : 1;
    cpus = sysconf(_SC_NPROCESSORS_ONLN);
    leaders = calloc(cpus, sizeof *leaders);
    counts = calloc(cpus * (HEADER + events), sizeof *counts);
    pmdaInstid *instances = calloc(cpus, sizeof *instances);
    pmdaMetric *metrics = calloc(events, sizeof *metrics);
    for (int cpu = 0; cpu < cpus; cpu++) {
        instances[cpu] = (pmdaInstid){cpu, "cpu"};
        for (int i = 0; i < events; i++) {
            int fd = syscall(SYS_perf_event_open, &attr, -1, cpu, i ? leaders[cpu] : -1, 0);
            if (fd < 0)
                return perror("perf_event_open"), 1;
            if (i == 0)
                leaders[cpu] = fd;
        }
    }
    for (int i = 0; i < events; i++)
        metrics[i].m_desc =
            (pmDesc){.pmid = PMDA_PMID(0, i), .type = PM_TYPE_U64, .sem = PM_SEM_COUNTER};
    pmdaIndom indom = {0, cpus, instances};
    pmdaDaemon(&dispatch, PMDA_INTERFACE_7, "floor", DOMAIN, NULL, NULL);
    dispatch.version.seven.fetch = fetch;
    dispatch.version.seven.pmid = look_up;
    pmdaSetFetchCallBack(&dispatch, value);
    pmdaSetFlags(&dispatch, PMDA_EXT_FLAG_HASHED);
    pmdaInit(&dispatch, &indom, 1, metrics, events);
    pmdaConnect(&dispatch);
    pmdaMain(&dispatch);
    return 0;
}
