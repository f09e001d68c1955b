/* The script that the simulated NVML and DCGM follow.
 *
 * It is the file `world` beside the library: one "KEY VALUE" a line, written by
 * qa/harness/gpu.py and read again whenever it has been replaced. Calls that change something are
 * appended to the file `calls`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define FORMAT(n) __attribute__((format(printf, n, n + 1), unused))
#define FORMAT_INTO(buffer, last)                           \
    va_list arguments;                                      \
    va_start(arguments, last);                              \
    vsnprintf(buffer, sizeof buffer, last, arguments);      \
    va_end(arguments)

/* Each thread has its own copy, so that none pulls text from under another. */
static __thread char *world_text, **world_lines;
static __thread size_t world_size;
static __thread struct stat world_stat;

static const char *beside(const char *name)
{
    static __thread char path[4096];
    Dl_info self;
    dladdr((void *)beside, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/%s", folder, self.dli_fname, name);
    return path;
}

static int64_t now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static int by_key(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void load_world(void)
{
    struct stat now;
    int fd = open(beside("world"), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    fstat(fd, &now);
    if (now.st_ino != world_stat.st_ino || now.st_size != world_stat.st_size ||
        memcmp(&now.st_mtim, &world_stat.st_mtim, sizeof now.st_mtim)) {
        world_stat = now;
        world_text = realloc(world_text, now.st_size + 1);
        world_lines = realloc(world_lines, (now.st_size / 3 + 1) * sizeof *world_lines);
        world_text[read(fd, world_text, now.st_size) == now.st_size ? now.st_size : 0] = 0;
        world_size = 0;
        for (char *rest = world_text, *line; (line = strsep(&rest, "\n")) && *line;) {
            *strchr(line, ' ') = 0;
            world_lines[world_size++] = line;
        }
        qsort(world_lines, world_size, sizeof *world_lines, by_key);
    }
    close(fd);
}

/* A key's value, or NULL. */
FORMAT(1) static const char *lookup(const char *format, ...)
{
    char key[128], *wanted = key;
    FORMAT_INTO(key, format);
    char **line = bsearch(&wanted, world_lines, world_size, sizeof *world_lines, by_key);
    return line ? *line + strlen(*line) + 1 : NULL;
}

static long long number(const char *text, long long otherwise)
{
    return text ? strtoll(text, NULL, 0) : otherwise;
}

/* Takes the next number from a list; 0 at its end. */
static inline int next(const char **list, long long *value)
{
    char *end;
    if (!*list)
        return 0;
    *value = strtoll(*list, &end, 0);
    int found = end != *list;
    *list = end;
    return found;
}

/* A value is a number, or "START+RATE@TIME": one that has grown by RATE a second since TIME. */
static long double amount(const char *text)
{
    long double start = 0, rate = 0, since = 0;
    sscanf(text, "%Lf+%Lf@%Lf", &start, &rate, &since);
    return start + rate * (now_us() - since) / 1e6L;
}

FORMAT(1) static void record(const char *format, ...)
{
    char line[512];
    FORMAT_INTO(line, format);
    int fd = open(beside("calls"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(fd, "%s\n", line);
    close(fd);
}

/* Blocks while `key` is set. Gives 1 if that lasted for as many milliseconds as its value. */
static int frozen(const char *key)
{
    int64_t start = now_us();
    for (load_world(); lookup("%s", key); load_world()) {
        if (now_us() - start > 1000 * number(lookup("%s", key), 0))
            return 1;
        usleep(20000);
    }
    return 0;
}
