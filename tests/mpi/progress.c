/* Jobs that hang on a library that is short of locks, room or progress. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cases.h"

enum { THREADS = 4 };

static void *exchange(void *argument) {
    static const int sizes[] = {8, 1000, 20000, 300001};
    int tag = *(int *)argument;
    for (int round = 0; round < 40; round++) {
        int bytes = sizes[(round + tag) % COUNT(sizes)], seed = round * THREADS + tag;
        unsigned char *out = pattern(bytes, seed + rank);
        MPI_Request request;
        MPI_Isend(out, bytes, MPI_BYTE, next, tag, WORLD, &request);
        expect_pattern(previous, tag, bytes, seed + previous);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out);
    }
    return NULL;
}

void threads(void) {
    pthread_t started[THREADS];
    int tags[THREADS];
    for (int i = 0; i < THREADS; i++) {
        tags[i] = i;
        CHECK(!pthread_create(&started[i], NULL, exchange, &tags[i]));
    }
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(started[i], NULL));
}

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

/* Rank 0 sends, and makes no further MPI call until rank 1 shows through a file that it has
 * received. As a job's first case, this leaves the handshake to the library too. */
void computing(void) {
    static const int bursts[] = {1, 1, 50};
    for (int i = 0; i < COUNT(bursts) && rank < 2; i++) {
        char receipt[32];
        snprintf(receipt, sizeof receipt, "receipt-%d", i);
        for (int k = 0; k < bursts[i]; k++) rank == 0 ? send_pattern(1, 0, 32, k) : expect_pattern(0, 0, 32, k);
        if (rank == 0) {
            while (unlink(receipt)) usleep(1000);
        } else {
            CHECK(!symlink("received", receipt));
        }
    }
}

/* For more ranks than cores. Each step needs every rank, so ranks that spin through their time
 * slices need minutes for it. */
void crowded(void) {
    for (long step = 0; step < 3000; step++) {
        long mine = step + rank, theirs, sum;
        MPI_Sendrecv(&mine, 1, MPI_LONG, next, 0, &theirs, 1, MPI_LONG, previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(&theirs, &sum, 1, MPI_LONG, MPI_SUM, WORLD);
        CHECK(theirs == step + previous && sum == ranks * step + ranks * (ranks - 1) / 2);
    }
}

/* Rank 1 dies with a message from rank 0 unmatched. Rank 0's send must fail, not hang. */
void killed(void) {
    if (rank == 0) {
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        unsigned char *data = pattern(LARGEST, 0);
        send_pattern(1, 0, LARGEST, 1);
        CHECK(MPI_Send(data, LARGEST, MPI_BYTE, 1, 1, WORLD) != MPI_SUCCESS);
        puts("the send failed");
        exit(1);
    }
    if (rank == 1) {
        expect_pattern(0, 0, LARGEST, 1);
        MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
        puts("dying");
        fflush(stdout);
        raise(SIGKILL);
    }
}
