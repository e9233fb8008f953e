/* Collectives, at sizes that make the MPIs change algorithm. */
#include <stdlib.h>

#include "cases.h"

static void move_blocks(MPI_Comm comm, int bytes) {
    int me, size;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    unsigned char *out = blank(size * bytes), *in = blank(size * bytes);
    for (int to = 0; to < size; to++) fill(out + to * bytes, bytes, me * size + to);

    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, comm);
    for (int from = 0; from < size; from++) CHECK(holds(in + from * bytes, bytes, from * size + me));
    MPI_Allgather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, comm);
    for (int from = 0; from < size; from++) CHECK(holds(in + from * bytes, bytes, from * size));
    MPI_Scatter(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, size - 1, comm);
    CHECK(holds(in, bytes, (size - 1) * size + me));
    MPI_Gather(out + me * bytes, bytes, MPI_BYTE, in, bytes, MPI_BYTE, 0, comm);
    for (int from = 0; me == 0 && from < size; from++) CHECK(holds(in + from * bytes, bytes, from * size + from));
    MPI_Bcast(out, bytes, MPI_BYTE, size - 1, comm);
    CHECK(holds(out, bytes, (size - 1) * size));
    free(out);
    free(in);
}

static void reduce(int count) {
    long *out = (long *)blank(count * sizeof *out), *in = (long *)blank(count * sizeof *in);
    for (int i = 0; i < count; i++) out[i] = (rank + 1L) * (i + 1);

    MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, WORLD);
    for (int i = 0; i < count; i++) CHECK(in[i] == ranks * (ranks + 1L) / 2 * (i + 1));
    MPI_Request request;
    MPI_Iallreduce(out, in, count, MPI_LONG, MPI_MAX, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) CHECK(in[i] == ranks * (i + 1L));
    MPI_Scan(out, in, count, MPI_LONG, MPI_SUM, WORLD);
    for (int i = 0; i < count; i++) CHECK(in[i] == (rank + 1L) * (rank + 2) / 2 * (i + 1));
    MPI_Reduce(out, in, count, MPI_LONG, MPI_MIN, 1, WORLD);
    for (int i = 0; rank == 1 && i < count; i++) CHECK(in[i] == i + 1);
    free(out);
    free(in);
}

void collectives(void) {
    static const int counts[] = {1, 100, 5000, 200000};
    for (int i = 0; i < COUNT(counts); i++) {
        move_blocks(WORLD, counts[i]);
        reduce(counts[i]);
    }
}

/* A wildcard receive takes nothing from another communicator, and sources are its own ranks. */
void communicators(void) {
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    unsigned char *stray = pattern(64, 1), *out = pattern(64, 2), in[64];
    MPI_Request request;
    MPI_Status status;
    MPI_Isend(stray, 64, MPI_BYTE, next, 0, WORLD, &request);
    MPI_Sendrecv(out, 64, MPI_BYTE, ranks - 1 - next, 0, in, 64, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &status);
    CHECK(describes(&status, ranks - 1 - previous, 0, 64) && holds(in, 64, 2));
    expect_pattern(previous, 0, 64, 1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    move_blocks(reversed, 3000);
    MPI_Comm_free(&reversed);
    free(stray);
    free(out);
}
