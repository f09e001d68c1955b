/* Prints "JOB CGROUP_INODE MICROSECONDS" whenever the CPU time of a Slurm job's cgroup has grown.
 * That time includes srun and slurmstepd, which take seconds under emulation. */
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_JOBS 10000

static long long printed[MAX_JOBS];

static void print_if_changed(const char *path)
{
    FILE *file = fopen(path, "r");
    struct stat status;
    long long used;
    unsigned job;

    if (!file)
        return;
    if (sscanf(strstr(path, "/job_"), "/job_%u", &job) == 1 && job < MAX_JOBS &&
        fstat(fileno(file), &status) == 0 && fscanf(file, "usage_usec %lld", &used) == 1 &&
        used != printed[job]) {
        printed[job] = used;
        printf("%u %llu %lld\n", job, (unsigned long long)status.st_ino, used);
    }
    fclose(file);
}

int main(void)
{
    for (;; usleep(200000)) {
        glob_t files;

        if (glob("/sys/fs/cgroup/system.slice/*slurmstepd.scope/job_*/cpu.stat", 0, NULL, &files))
            continue;
        for (size_t at = 0; at < files.gl_pathc; at++)
            print_if_changed(files.gl_pathv[at]);
        globfree(&files);
        fflush(stdout);
    }
}
