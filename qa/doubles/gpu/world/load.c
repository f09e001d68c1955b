/* Work that varies in time, and what the driver of an H100 makes of it.
 *
 * "load.GPU.N" is pid, kind, start, end, period and the busy time at the start of each period.
 * The loads of a GPU never overlap. A GPU that is not timed has the history of its fixed
 * utilisation in "steady.GPU.N": since when, and the percent.
 */
#include "world.h"

#include <math.h>

/* A window is stamped up to this long after its end. */
enum { LATENESS = 1200 };

struct load {
    unsigned pid, kind;
    long long start, end, period, busy;
};

static int find_load(int gpu, int n, struct load *load)
{
    const char *text = lookup("load.%d.%d", gpu, n);
    return text && sscanf(text, "%u %u %lld %lld %lld %lld", &load->pid, &load->kind, &load->start,
                          &load->end, &load->period, &load->busy) == 6;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

static int64_t work_until(const struct load *load, int64_t time)
{
    int64_t span = clamp(time, load->start, load->end) - load->start;
    return span / load->period * load->busy + clamp(span % load->period, 0, load->busy);
}

/* A pid of 0 stands for every process. */
static int64_t work(int gpu, int kinds, unsigned pid, int64_t from, int64_t until)
{
    struct load load;
    int64_t sum = 0;
    for (int n = 0; find_load(gpu, n, &load); n++)
        if (load.kind & kinds && (!pid || load.pid == pid))
            sum += work_until(&load, until) - work_until(&load, from);
    return sum;
}

int is_timed(int gpu)
{
    return !!lookup("timed.%d", gpu);
}

double busy_share(int gpu, int kinds, int64_t from, int64_t until)
{
    return (double)work(gpu, kinds, 0, from, until) / (until - from);
}

long double amount_at(const char *text, int gpu, int64_t time)
{
    char *rest;
    long double value = strtold(text, &rest);
    if (*rest == '+') {
        long double rate = strtold(rest + 1, &rest), since = strtold(rest + 1, &rest);
        value += rate * ((since > 1e15 ? stamp_of(time) : time) - since) / SECOND;
    }
    if (*rest == '*')
        value += strtold(rest + 1, &rest) * work(gpu, KERNELS | COPIES, 0, 0, time) / SECOND;
    if (*rest == '%')
        value += strtold(rest + 1, &rest) * busy_share(gpu, KERNELS | COPIES, time - SECOND, time);
    return value;
}

/* Each GPU has its own beat. */
static int64_t first_window_end(int gpu)
{
    return number(lookup("window.%d", gpu), 0) % WINDOW;
}

static unsigned scatter(int64_t index)
{
    uint64_t bits = index * 0x9e3779b97f4a7c15;
    return (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

int64_t last_window(int gpu, int64_t time)
{
    return (time - LATENESS - first_window_end(gpu)) / WINDOW;
}

static double steady_percent(int gpu, int64_t from, int64_t until)
{
    double mean = 0, level = 0, percent;
    long long since;
    const char *text;
    for (int n = 0; (text = lookup("steady.%d.%d", gpu, n)); n++, level = percent) {
        sscanf(text, "%lld %lf", &since, &percent);
        mean += (percent - level) * (until - clamp(since, from, until)) / (until - from);
    }
    return mean;
}

/* A steady load is a shade over its figure in one window, and under it in the next. */
static unsigned cut_down(double percent, int64_t index)
{
    return percent <= 1 || percent >= 100 ? lround(percent) : lround(percent) - index % 2;
}

struct window window(int gpu, int64_t index)
{
    int64_t until = first_window_end(gpu) + index * WINDOW, from = until - WINDOW, most = 0;
    struct window out = { .stamp = gpu_stamp_of(gpu, until + scatter(index) % LATENESS) };
    struct load load;

    if (!is_timed(gpu)) {
        out.percent = cut_down(steady_percent(gpu, from, until), index);
        out.memory_percent = cut_down(number(lookup("dcgm.1.%d.204", gpu), 0), index);
        return out;
    }
    out.share = busy_share(gpu, KERNELS | COPIES, from, until);
    /* As recorded: 15.08% reads 14, 70.27% reads 70, and a full window 99 three times in seven. */
    out.percent = out.share >= 1 ? 100 - (scatter(index) % 7 < 3) : fmax(0, 100 * out.share - 0.1);
    out.memory_percent = out.share * number(lookup("dcgm.1.%d.204", gpu), 0);
    for (int n = 0; find_load(gpu, n, &load); n++) {
        int64_t own = work(gpu, KERNELS | COPIES, load.pid, from, until);
        if (load.pid && own > most)
            most = own, out.pid = load.pid;
    }
    return out;
}
