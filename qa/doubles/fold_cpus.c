/* Preloaded, it opens the perf events of a larger machine on the CPUs that this one has. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

long syscall(long number, ...)
{
    static long (*real)(long, ...);
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        a[i] = va_arg(arguments, long);
    va_end(arguments);
    if (!real)
        real = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_perf_event_open)
        a[2] = (int)a[2] % sysconf(_SC_NPROCESSORS_ONLN);
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
