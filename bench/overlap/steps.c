/* Two steps in which two ranks do two things at once. Rank 0 prints "NAME VALUE" lines.
 *
 *   compute   how much of a 4 MiB exchange rank 0 hides behind real work, while rank 1 mostly sleeps
 *   beside    the latency of small messages beside a stream of large ones to the same rank */
#define _GNU_SOURCE
#include <dirent.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { BYTES = 4 << 20, WINDOW = 8, ROUNDS = 21, STREAMED = 256, MOST_PINGS = 1 << 20 };
enum { BULK, PING };

static int rank;
static char out[WINDOW][BYTES], in[WINDOW][BYTES];

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median(double *samples, int count) {
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count / 2];
}

static void check(int is_right) {
    if (!is_right) fputs("a message had the wrong bytes\n", stderr), MPI_Abort(WORLD, 1);
}

/* Every thread but the caller goes to the sleeper's CPU, so each stack's progress thread has the same. */
static void move_other_threads(void) {
    int cpu = sched_getcpu();
    MPI_Bcast(&cpu, 1, MPI_INT, 1, WORLD);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));) {
        int thread = atoi(entry->d_name);
        if (thread && thread != getpid()) sched_setaffinity(thread, sizeof cpus, &cpus);
    }
    closedir(threads);
}

static void work(long steps) {
    static volatile double result;
    double value = result;
    for (long i = 0; i < steps; i++) value = value * 0.999 + 1;
    result = value;
}

/* Rank 1 posts first, so rank 0's time does not depend on when that wakes. */
static double step(int exchanges, long steps, char mark) {
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    out[0][BYTES - 1] = mark;
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, PING, WORLD, MPI_STATUS_IGNORE);
    double began = MPI_Wtime();
    if (exchanges) MPI_Irecv(in[0], BYTES, MPI_BYTE, !rank, BULK, WORLD, &requests[0]);
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, PING, WORLD);
    if (exchanges) MPI_Isend(out[0], BYTES, MPI_BYTE, !rank, BULK, WORLD, &requests[1]);
    if (rank == 0) work(steps);
    for (int done = 0; rank == 1 && (MPI_Testall(2, requests, &done, statuses), !done);) usleep(20);
    MPI_Waitall(2, requests, statuses);
    double took = MPI_Wtime() - began;
    check(!exchanges || in[0][BYTES - 1] == mark);
    if (rank == 0) MPI_Send(NULL, 0, MPI_BYTE, 1, PING, WORLD);
    for (int done = rank == 0; !done; usleep(20)) MPI_Iprobe(0, PING, WORLD, &done, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_BYTE, 0, PING, WORLD, MPI_STATUS_IGNORE);
    return took;
}

/* The work takes three times as long as the exchange alone. */
static void compute(void) {
    double alone[ROUNDS], added[ROUNDS], began = MPI_Wtime();
    work(1 << 20);
    double steps_per_second = (1 << 20) / (MPI_Wtime() - began);
    move_other_threads();
    for (int round = 0; round < ROUNDS; round++) alone[round] = step(1, 0, round);
    double exchange = median(alone, ROUNDS);
    long steps = 3 * exchange * steps_per_second;
    for (int round = 0; round < ROUNDS; round++) added[round] = step(1, steps, ~round) - step(0, steps, 0);
    if (rank == 0) printf("exchange,us %.0f\nhidden,%% %.1f\n", 1e6 * exchange, 100 * (1 - median(added, ROUNDS) / exchange));
}

/* Keeps the window full. Returns whether the stream is over. */
static int keep_streaming(MPI_Request *requests, int *started, int *ended) {
    for (int done = 1; done && *ended < STREAMED; *ended += done) {
        for (; *started < STREAMED && *started < *ended + WINDOW; ++*started) {
            int slot = *started % WINDOW;
            out[slot][0] = *started;
            if (rank == 0) MPI_Isend(out[slot], BYTES, MPI_BYTE, 1, BULK, WORLD, &requests[slot]);
            else MPI_Irecv(in[slot], BYTES, MPI_BYTE, 0, BULK, WORLD, &requests[slot]);
        }
        MPI_Test(&requests[*ended % WINDOW], &done, MPI_STATUS_IGNORE);
        check(!done || rank == 0 || in[*ended % WINDOW][0] == (char)*ended);
    }
    return *ended == STREAMED;
}

/* A ping says whether it is the last. The mean counts, since a stall lets few pings through. */
static void beside(void) {
    MPI_Request requests[WINDOW], ping;
    int started = 0, ended = 0, pings = 0, is_last = 0;
    MPI_Barrier(WORLD);
    double began = MPI_Wtime();
    for (int heard; !is_last && pings < MOST_PINGS; pings++) {
        MPI_Irecv(&heard, 1, MPI_INT, !rank, PING, WORLD, &ping);
        if (rank == 0) is_last = keep_streaming(requests, &started, &ended), MPI_Send(&is_last, 1, MPI_INT, 1, PING, WORLD);
        for (int done = 0; !done; MPI_Test(&ping, &done, MPI_STATUS_IGNORE)) keep_streaming(requests, &started, &ended);
        if (rank == 1) is_last = heard, MPI_Send(&heard, 1, MPI_INT, 0, PING, WORLD);
    }
    while (!keep_streaming(requests, &started, &ended)) continue;
    double took = MPI_Wtime() - began;
    if (rank == 0) printf("round-trip,us %.1f\nstream,GB/s %.2f\n", 1e6 * took / pings, 1e-9 * STREAMED * BYTES / took);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    memset(out, 1, sizeof out);
    memset(in, 1, sizeof in);
    for (char **name = argv + 1; *name; name++) strcmp(*name, "beside") ? compute() : beside();
    return MPI_Finalize();
}
