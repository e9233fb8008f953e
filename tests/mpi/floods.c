/* More unexpected messages than the engine's default caps allow. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cases.h"

/* The barrier's messages are behind more unexpected ones than the engine's default caps allow,
 * both in number and in bytes. */
void flood(void) {
    enum { MESSAGES = 100000, BYTES = 200 };
    unsigned char *data = blank(MESSAGES * BYTES);
    MPI_Request *requests = (MPI_Request *)blank(MESSAGES * sizeof *requests);
    for (int i = 0; i < MESSAGES; i++) {
        fill(data + i * BYTES, BYTES, rank + i);
        MPI_Isend(data + i * BYTES, BYTES, MPI_BYTE, next, i % 100, WORLD, &requests[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++) expect_pattern(previous, i % 100, BYTES, previous + i);
    for (int i = 0; i < MESSAGES; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free(requests);
    free(data);
}

enum { FLOOD = 300000, SMALL = 16, KIB = 1024, LATE = 1 };

static void pour(int to, int bytes) {
    unsigned char data[KIB];
    for (int i = 0; i < FLOOD; i++) {
        fill(data, SMALL, i);
        if (i == 0) fill(data + SMALL, bytes - SMALL, 0);
        MPI_Send(data, bytes, MPI_BYTE, to, 0, WORLD);
    }
}

static void drain(int from, int bytes) {
    unsigned char data[KIB];
    MPI_Status status;
    for (int i = 0; i < FLOOD; i++) {
        MPI_Recv(data, bytes, MPI_BYTE, from, 0, WORLD, &status);
        CHECK(describes(&status, from, 0, bytes) && holds(data, SMALL, i) && holds(data + SMALL, bytes - SMALL, 0));
    }
}

static long peak_kib(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_SELF, &usage));
    return usage.ru_maxrss;
}

/* It must be a job's first case, since an earlier peak would hide the growth. */
void flood_memory(void) {
    MPI_Barrier(WORLD);
    long before = peak_kib();
    if (rank == 0) pour(1, KIB);
    if (rank == 1) {
        sleep(1);
        drain(0, KIB);
    }
    long grown = peak_kib() - before;
    printf("rank %d grew by %ld KiB\n", rank, grown);
    fflush(stdout);
    CHECK(grown * KIB <= 64000000);
}

/* The standard lets the next three deadlock, but plain MPIs finish them and programs rely on it. */
void flood_late_tag(void) {
    if (rank == 0) {
        pour(1, SMALL);
        send_pattern(1, LATE, 100, 0);
    } else if (rank == 1) {
        expect_pattern(0, LATE, 100, 0);
        drain(0, SMALL);
    }
}

/* Rank 1 has no receive that names the flooder while it waits. */
void flood_third_rank(void) {
    CHECK(ranks >= 3);
    if (rank == 0) {
        pour(1, SMALL);
        tell(2);
    } else if (rank == 1) {
        hear(2);
        drain(0, SMALL);
    } else if (rank == 2) {
        hear(0);
        tell(1);
    }
}

void flood_mutual(void) {
    if (rank > 1) return;
    pour(1 - rank, SMALL);
    drain(1 - rank, SMALL);
}

/* Within a host, longer messages wait at their sender even when the receiver needs a later one. */
void flood_offered(void) {
    enum { MESSAGES = 20000, BYTES = 16000 };
    static MPI_Request requests[MESSAGES];
    unsigned char *data = pattern(BYTES, 0);
    long before = peak_kib();
    if (rank == 0) {
        for (int i = 0; i < MESSAGES; i++) MPI_Isend(data, BYTES, MPI_BYTE, 1, 0, WORLD, &requests[i]);
        tell(1);
        MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    } else if (rank == 1) {
        hear(0);
        for (int i = 0; i < MESSAGES; i++) expect_pattern(0, 0, BYTES, 0);
    }
    CHECK((peak_kib() - before) * KIB <= 64000000);
    free(data);
}

/* Each rank sends much to every other. It must be a job's first case. */
void spread(void) {
    enum { BYTES = 64 << 10 };
    unsigned char *out = pattern((size_t)BYTES * ranks, 0), *in = pattern((size_t)BYTES * ranks, 0);
    long before = peak_kib();
    for (int round = 0; round < 40; round++) {
        for (int to = 0; to < ranks; to++) fill(out + to * BYTES, BYTES, round + rank + 3 * to);
        MPI_Alltoall(out, BYTES, MPI_BYTE, in, BYTES, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++) CHECK(holds(in + from * BYTES, BYTES, round + from + 3 * rank));
    }
    /* One large ring takes 2 MiB. */
    CHECK(peak_kib() - before < 2000);
    free(out);
    free(in);
}
