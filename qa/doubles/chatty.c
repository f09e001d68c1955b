/* Preloaded, it is a library that prints on stdout from inside the agent. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int inotify_add_watch(int fd, const char *path, unsigned mask)
{
    if (strcmp(program_invocation_short_name, "pmdahwperf") == 0) {
        puts("chatter through stdio");
        fflush(stdout);
        dprintf(STDOUT_FILENO, "chatter through the descriptor\n");
    }
    return syscall(SYS_inotify_add_watch, fd, path, mask);
}
