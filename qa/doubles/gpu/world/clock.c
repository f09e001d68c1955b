/* Work goes by the monotonic clock, and is stamped by the wall clock, which may step. */
#include "world.h"

#include <pthread.h>
#include <time.h>

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec / 1000;
}

int64_t now(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

int64_t stamp_of(int64_t time)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int64_t offset, old_offset, stepped_at, checked_at;
    int64_t before, wall;

    pthread_mutex_lock(&lock);
    do {
        before = now();
        wall = read_clock(CLOCK_REALTIME);
    } while (now() - before > 100);
    if (llabs(wall - before - offset) > 1000) {
        old_offset = offset ?: wall - before;
        offset = wall - before;
        stepped_at = checked_at;
    }
    checked_at = before;
    time += time <= stepped_at ? old_offset : offset;
    pthread_mutex_unlock(&lock);
    return time;
}

/* The driver sets a GPU's timer from the wall clock when it starts (kernel_gsp.c), and on GB10 never
 * (timer_gb10b.c). "clock.GPU" is its offset, and its drift in millionths since a time.
 * "clock.GPU.step" is a step and its time, as after a resume. */
int64_t gpu_stamp_of(int gpu, int64_t time)
{
    long long offset = 0, drift = 0, since = 0, step = 0, stepped_at = 0;
    sscanf(lookup("clock.%d", gpu), "%lld %lld %lld", &offset, &drift, &since);
    sscanf(lookup("clock.%d.step", gpu) ?: "", "%lld %lld", &step, &stepped_at);
    return time + offset + (time - since) * drift / SECOND + (time > stepped_at ? step : 0);
}
