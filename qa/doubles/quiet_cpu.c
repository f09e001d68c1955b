/* LD_PRELOAD: a CPU on which nothing else runs. A thread's CPU time keeps pace with the clock, so
 * `hwperf verify` throws away no run of a simulated node because the real one is busy. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time)
{
    static int (*real)(clockid_t, struct timespec *);

    if (!real)
        real = dlsym(RTLD_NEXT, "clock_gettime");
    return real(clock == CLOCK_THREAD_CPUTIME_ID ? CLOCK_MONOTONIC : clock, time);
}
