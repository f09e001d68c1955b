/* The GPUs that the simulated NVML and DCGM both read.
 *
 * They follow the file `world` beside the library: one "KEY VALUE" a line, written by
 * qa/harness/gpu.py and read again whenever it has been replaced. Times are microseconds of
 * CLOCK_MONOTONIC, and stamps are microseconds since 1970.
 */
#pragma once
#include <fcntl.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

#define FORMAT(n) __attribute__((format(printf, n, n + 1)))
#define FORMAT_INTO(buffer, last)                      \
    va_list arguments;                                 \
    va_start(arguments, last);                         \
    vsnprintf(buffer, sizeof buffer, last, arguments); \
    va_end(arguments)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { SECOND = 1000000, MOST_GPUS = 32 };

/* script.c */
const char *beside(const char *name);
void load_world(void);
/* A key's value, or NULL. */
FORMAT(1) const char *lookup(const char *format, ...);
long long number(const char *text, long long otherwise);
/* Takes the next number from a list; 0 at its end. */
int next(const char **list, long long *value);
/* Appends a line to the file `calls`. */
FORMAT(1) void record(const char *format, ...);
/* Blocks while `key` is set. Gives 1 if that lasted for as many milliseconds as its value. */
int frozen(const char *key);
/* Opens or closes dev/nvidiaGPU, which is locked while open so that the tests can see it. */
void hold_device(int gpu, int is_held);

/* clock.c */
int64_t now(void);
/* What the wall clock showed at a time. A stamp once given survives a step of that clock. */
int64_t stamp_of(int64_t time);
/* What a GPU's own timer showed at a time. It stamps the ring and the processes' samples. */
int64_t gpu_stamp_of(int gpu, int64_t time);

/* load.c */
enum { KERNELS = 1, COPIES = 2, WINDOW = 200000, RING = 71, GPM_FLOOR = 100000 };
/* Whether the GPU follows loads in time, and not fixed readings. */
int is_timed(int gpu);
/* The share of a span in which the GPU ran work of these kinds. */
double busy_share(int gpu, int kinds, int64_t from, int64_t until);
/* A value is "START[+RATE@SINCE][*A][%B]". It grows by RATE a second since that time or stamp, and
 * by A for each second that the GPU is busy; B is added in proportion to the last second's load. */
long double amount_at(const char *text, int gpu, int64_t time);

/* The driver measures utilisation in windows, which are numbered. */
struct window {
    int64_t stamp;
    unsigned percent, memory_percent;
    /* The one process that is named for all the work in it, or 0. */
    unsigned pid;
    double share;
};
int64_t last_window(int gpu, int64_t time);
struct window window(int gpu, int64_t index);

/* xid.c: "xid.N" is GPU, code and stamp, and may go on with a route and a time. */
enum route { EVERYWHERE = '*', EVENT = 'e', UNAVAILABLE = 'u', RECOVERY = 'r', ENGINE = 'd',
             KERNEL_LOG = 'k' };
struct xid {
    int gpu, code;
    enum route route;
    int64_t stamp, time;
};
int find_xid(int n, struct xid *xid);

/* tally.c */
struct call {
    struct tally *tally;
    const char *symbol;
    int64_t cpu_at_start, cost;
};
/* Counts a call in the file `counts`. Its cost is "cost.SYMBOL", or else "cost". */
struct call begin_call(const char *symbol, int gpu);
/* Burns what is left of the cost as CPU time, and sleeps for "block.SYMBOL". */
void end_call(struct call *call);

#pragma GCC visibility pop
