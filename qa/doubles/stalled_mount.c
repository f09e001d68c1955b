/* Preloaded, it plays a stalled mount: opening a file or a directory blocks while PATH.stall
 * exists. The file PATH.blocked shows that a call has blocked. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static void wait_while_stalled(const char *path)
{
    char stall[PATH_MAX], blocked[PATH_MAX];

    snprintf(stall, sizeof stall, "%s.stall", path);
    snprintf(blocked, sizeof blocked, "%s.blocked", path);
    if (access(stall, F_OK) == 0)
        close(creat(blocked, 0644));
    while (access(stall, F_OK) == 0)
        usleep(20000);
}

DIR *opendir(const char *path)
{
    DIR *(*real)(const char *) = (DIR *(*)(const char *))dlsym(RTLD_NEXT, "opendir");

    wait_while_stalled(path);
    return real(path);
}

int open64(const char *path, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    wait_while_stalled(path);
    return openat64(AT_FDCWD, path, flags, mode);
}
