/* load CPU_SECONDS [MIB]: does that much work, and prints the kernel's account of it as JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <time.h>

static double seconds(struct timeval time)
{
    return time.tv_sec + time.tv_usec / 1e6;
}

static double now(void)
{
    struct timeval time;

    gettimeofday(&time, NULL);
    return seconds(time);
}

int main(int argc, char **argv)
{
    size_t size = (size_t)(argc > 2 ? atoi(argv[2]) : 0) << 20;
    volatile char *memory = malloc(size + 1);
    double start = now();
    struct utsname node;
    struct rusage usage;

    if (argc < 2 || !memory)
        return 2;
    for (size_t at = 0; at < size; at += 4096)
        memory[at] = 1;
    while (clock() < atof(argv[1]) * CLOCKS_PER_SEC)
        for (volatile int spin = 0; spin < 100000; spin++)
            ;
    uname(&node);
    getrusage(RUSAGE_SELF, &usage);
    printf("{\"node\": \"%s\", \"start\": %.3f, \"end\": %.3f, \"cpu_seconds\": %.3f, \"peak_bytes\": %ld}\n",
           node.nodename, start, now(), seconds(usage.ru_utime) + seconds(usage.ru_stime),
           usage.ru_maxrss * 1024);
    return 0;
}
