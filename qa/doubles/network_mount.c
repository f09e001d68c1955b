/* Preloaded, it makes whatever lies in the directory $NETWORK_MOUNT seem to be on NFS. */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int fstatfs(int fd, struct statfs *status)
{
    const char *mount = getenv("NETWORK_MOUNT");
    char link[64], path[PATH_MAX] = "";
    int result = syscall(SYS_fstatfs, fd, status);

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (result == 0 && mount && readlink(link, path, sizeof path - 1) > 0 &&
        strncmp(path, mount, strlen(mount)) == 0)
        status->f_type = NFS_SUPER_MAGIC;
    return result;
}

int fstatfs64(int fd, struct statfs64 *status)
{
    return fstatfs(fd, (struct statfs *)status);
}
