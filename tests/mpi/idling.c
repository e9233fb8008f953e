/* What a rank's threads do while there is nothing to do. The job's script judges what these print. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cases.h"

static __thread long yields;

/* The libraries call this in place of the C library's. MPICH's own loop yields whatever carries it. */
int sched_yield(void) {
    /* MPICH's call is looked up only once. A lookup takes microseconds, and would pass for work between polls. */
    static __thread void *in_mpi;
    void *from = __builtin_return_address(0);
    Dl_info caller;
    if (from != in_mpi && dladdr(from, &caller) && strstr(caller.dli_fname, "libmpi.so")) in_mpi = from;
    yields += from != in_mpi;
    return syscall(SYS_sched_yield);
}

static long sleeps(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/* A thread may block once or twice for other reasons, such as the guard. */
void long_wait(void) {
    if (rank == 1) usleep(300000), tell(0);
    if (rank != 0) return;
    long before = sleeps();
    yields = 0;
    hear(1);
    printf("the wait %s\n", yields ? "yields" : sleeps() - before > 20 ? "sleeps" : "spins");
}

static int is_poller(const char *thread) {
    char path[300], name[32] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", thread);
    FILE *file = fopen(path, "r");
    int is_it = file && fgets(name, sizeof name, file) && !strcmp(name, "spinwire-poller\n");
    if (file) fclose(file);
    return is_it;
}

void pollers(void) {
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *thread; (thread = readdir(threads));) {
        cpu_set_t cpus;
        if (!is_poller(thread->d_name)) continue;
        CHECK(!sched_getaffinity(atoi(thread->d_name), sizeof cpus, &cpus) && CPU_COUNT(&cpus) == 1);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
            if (CPU_ISSET(cpu, &cpus)) printf("rank %d has a poller on CPU %d\n", rank, cpu);
    }
    closedir(threads);
    fflush(stdout);
}
