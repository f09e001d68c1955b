/* Preloaded into the agent, this makes plain files behave as a Jetson's drivers do.
 *
 * A file beside PATH says how PATH behaves, and can be changed at any time:
 *   PATH.errno    holds a number; reads fail with that error
 *   PATH.hang     reads and ioctls block for as long as it exists
 *   PATH.slow     each read takes half a second
 *   PATH.oneshot  pread fails with ESPIPE, as on debugfs's single-number files
 *   PATH.calls    if it exists, each pread, ioctl and close is logged there with its time
 *   PATH.busy     opening fails with EBUSY
 *
 * A file or FIFO whose name has "ctxsw" in it accepts any ioctl. In a trace instance, the
 * switches of the job events, which only a Jetson has, lead to those of $JETSON_STAND_IN_EVENT.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

typedef char Path[PATH_MAX + 32];

/* Whether the control file of `fd` with this suffix exists. Its name is left in `control`. */
static int has_control(int fd, const char *suffix, Path control) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, control, PATH_MAX);
    strcpy(control + (length < 0 ? 0 : length), suffix);
    return control[0] == '/' && access(control, F_OK) == 0;
}

static void log_call(int fd, const char *call, unsigned long detail) {
    Path control;
    FILE *log = has_control(fd, ".calls", control) ? fopen(control, "a") : NULL;
    if (log) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        fprintf(log, "%ld.%09ld %s %lx\n", (long)now.tv_sec, now.tv_nsec, call, detail);
        fclose(log);
    }
}

static int fail(int error) {
    errno = error;
    return -1;
}

ssize_t pread64(int fd, void *buffer, size_t size, off64_t offset) {
    Path control;
    log_call(fd, "pread", offset);
    while (has_control(fd, ".hang", control))
        usleep(20000);
    if (has_control(fd, ".slow", control))
        usleep(500000);
    if (has_control(fd, ".oneshot", control))
        return fail(ESPIPE);
    FILE *file = has_control(fd, ".errno", control) ? fopen(control, "r") : NULL;
    if (file) {
        int error;
        int found = fscanf(file, "%d", &error);
        fclose(file);
        return fail(found == 1 ? error : EIO);
    }
    return REAL(pread64)(fd, buffer, size, offset);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);

    Path other;
    snprintf(other, sizeof other, "%s.busy", path);
    if (access(other, F_OK) == 0)
        return fail(EBUSY);
    const char *stand_in = getenv("JETSON_STAND_IN_EVENT"), *events = strstr(path, "/events/");
    if (stand_in && events && strstr(path, "/instances/") && strstr(events, "/job_")) {
        snprintf(other, sizeof other, "%.*s/events/%s/enable", (int)(events - path), path, stand_in);
        path = other;
    }
    return REAL(open64)(path, flags, mode);
}

int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);

    Path path;
    if (!has_control(fd, "", path) || !strstr(strrchr(path, '/'), "ctxsw"))
        return REAL(ioctl)(fd, request, argument);
    int hangs = has_control(fd, ".hang", path);
    log_call(fd, "ioctl", request);
    while (hangs && has_control(fd, ".hang", path))
        usleep(20000);
    return 0;
}

int close(int fd) {
    log_call(fd, "close", 0);
    return REAL(close)(fd);
}
