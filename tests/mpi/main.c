/* Runs the cases named on the command line, in order. Rank 0 prints "ok CASE" for each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

int rank, ranks, next, previous;

#define CASE(function) {#function, function}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(probe),       CASE(matched_probe), CASE(cancel),  CASE(synchronous), CASE(truncation), CASE(ordering),
    CASE(datatypes),   CASE(fence),         CASE(lock),    CASE(atomics),     CASE(windows),    CASE(collectives),
    CASE(communicators), CASE(threads),     CASE(flood),   CASE(computing),   CASE(crowded),    CASE(killed),
    CASE(dynamic),
};

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "FAILED on rank %d, %s:%d: %s\n", rank, file, line, what);
    _Exit(1);
}

unsigned char *blank(size_t bytes) {
    unsigned char *data = calloc(bytes + 1, 1);
    CHECK(data);
    return data;
}

/* It has no short period, so a fragment in the wrong place shows. */
static unsigned char byte_at(size_t position, int seed) {
    return ((unsigned)position * 2654435761u + (unsigned)(seed + 1) * 2246822519u) >> 24;
}

void fill(unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) data[at] = byte_at(at, seed);
}

unsigned char *pattern(size_t bytes, int seed) {
    unsigned char *data = blank(bytes);
    fill(data, bytes, seed);
    return data;
}

int holds(const unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) {
        if (data[at] == byte_at(at, seed)) continue;
        fprintf(stderr, "byte %zu of %zu is %d, not %d (seed %d)\n", at, bytes, data[at], byte_at(at, seed), seed);
        return 0;
    }
    return 1;
}

int describes(const MPI_Status *status, int source, int tag, int bytes) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    if (status->MPI_SOURCE == source && status->MPI_TAG == tag && count == bytes) return 1;
    fprintf(stderr, "source, tag and length are %d, %d, %d, not %d, %d, %d\n", status->MPI_SOURCE, status->MPI_TAG,
            count, source, tag, bytes);
    return 0;
}

void send_pattern(int to, int tag, int bytes, int seed) {
    unsigned char *data = pattern(bytes, seed);
    MPI_Send(data, bytes, MPI_BYTE, to, tag, WORLD);
    /* The buffer is ours again, so this must not reach the receiver. */
    explicit_bzero(data, bytes);
    free(data);
}

void expect_pattern(int from, int tag, int bytes, int seed) {
    unsigned char *data = blank(bytes + 1);
    MPI_Status status;
    MPI_Recv(data, bytes + 1, MPI_BYTE, from, tag, WORLD, &status);
    CHECK(describes(&status, from, tag, bytes) && holds(data, bytes, seed) && data[bytes] == 0);
    free(data);
}

int main(int argc, char **argv) {
    int wanted = MPI_THREAD_SINGLE, granted;
    for (int i = 1; i < argc; i++)
        if (!strcmp(argv[i], "threads")) wanted = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, wanted, &granted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(granted >= wanted && ranks >= 2);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;

    for (int i = 1; i < argc; i++) {
        int found = 0;
        while (found < COUNT(cases) && strcmp(cases[found].name, argv[i])) found++;
        CHECK(found < COUNT(cases));
        cases[found].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("ok %s\n", argv[i]);
        fflush(stdout);
    }
    MPI_Finalize();
}
