/* Reads GPU and DLA load from inside an application.
 *
 *     cc load.c -o load -lpcp && ./load [SAMPLES [HOST]]
 *
 * A fetch waits for pmcd, so in a real program give it a thread that has no deadline.
 */
#include <pcp/pmapi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_DEVICES = 8 };

struct load {
    const char *metric;
    unsigned count;
    char *names[MAX_DEVICES];
    pmAtomValue percent[MAX_DEVICES];
    int status[MAX_DEVICES];
};

static int watch(pmFG group, struct load *load) {
    return pmExtendFetchGroup_indom(group, load->metric, "instant", NULL, load->names,
                                    load->percent, PM_TYPE_DOUBLE, load->status, MAX_DEVICES,
                                    &load->count, NULL);
}

/* A device whose load is unknown is left out. It is never given as 0. */
static void print(const struct load *load) {
    for (unsigned i = 0; i < load->count; i++)
        if (load->status[i] >= 0 && load->names[i])
            printf("%s %.1f%%\n", load->names[i], load->percent[i].d);
}

int main(int argc, char **argv) {
    int samples = argc > 1 ? atoi(argv[1]) : 1;
    const char *host = argc > 2 ? argv[2] : "local:";
    struct load gpu = {.metric = "hwperf.jetson.gpu.load"};
    struct load dla = {.metric = "hwperf.jetson.dla.load"};
    pmFG group;

    int status = pmCreateFetchGroup(&group, PM_CONTEXT_HOST, host);
    if (status >= 0)
        status = watch(group, &gpu);
    if (status >= 0)
        status = watch(group, &dla);
    for (int sample = 0; sample < samples && status >= 0; sample++) {
        if (sample > 0)
            sleep(1);
        if ((status = pmFetchGroup(group)) >= 0) {
            print(&gpu);
            print(&dla);
        }
    }
    if (status < 0) {
        fprintf(stderr, "load: %s: %s\n", host, pmErrStr(status));
        return 1;
    }
    pmDestroyFetchGroup(group);
    return 0;
}
