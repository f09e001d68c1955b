/* Preloaded, it prints the monotonic time in nanoseconds of a program's first fcntl lock. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int fcntl(int fd, int command, ...)
{
    static int stamped;
    struct timespec now;
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    clock_gettime(CLOCK_MONOTONIC, &now);
    int result = syscall(SYS_fcntl, fd, command, argument);
    if (command == F_SETLK && !stamped++)
        dprintf(STDOUT_FILENO, "%lld\n", now.tv_sec * 1000000000LL + now.tv_nsec);
    return result;
}
