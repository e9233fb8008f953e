/* Jobs that hang on a library that is short of progress. */
#include <stdlib.h>

#include "cases.h"

/* Rank 0 sends, and makes no further MPI call until rank 1 shows that it has received. */
static void burst(int messages, int bytes) {
    for (int i = 0; i < messages && rank < 2; i++)
        rank == 0 ? send_pattern(1, 0, bytes, i) : expect_pattern(0, 0, bytes, i);
    if (rank == 0) await_flag("received");
    if (rank == 1) raise_flag("received");
}

/* As a job's first case, this leaves the handshake to the library too. */
void computing(void) {
    burst(1, 32);
    burst(1, 32);
    burst(50, 32);
}

/* The root's last broadcasts are held back, to leave together. */
void computing_root(void) {
    for (int i = 0; i < 100; i++) {
        int value = rank == 0 ? i : -1;
        MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
        CHECK(value == i);
    }
    if (rank == 0) await_flag("received");
    if (rank == 1) raise_flag("received");
}

/* The receiver is away at first, so that they are more than a ring or a socket holds. */
void computing_burst(void) {
    enum { MESSAGES = 10000, BYTES = 1000 };
    burst(MESSAGES, BYTES);
    if (rank == 1) {
        await_flag("sent");
        for (int i = 0; i < MESSAGES; i++) expect_pattern(0, 0, BYTES, i);
        raise_flag("received");
    }
    if (rank != 0) return;
    unsigned char *data = blank(MESSAGES * BYTES);
    static MPI_Request requests[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        fill(data + i * BYTES, BYTES, i);
        MPI_Isend(data + i * BYTES, BYTES, MPI_BYTE, 1, 0, WORLD, &requests[i]);
    }
    raise_flag("sent");
    await_flag("received");
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    free(data);
}

/* The receive is posted only after the sender's last call. */
void computing_large(void) {
    enum { BYTES = 4 * LARGEST };
    attach(1, BYTES);
    for (int round = 0; round < 2 * READY; round++) {
        int gaps = round % 2;
        if (rank == 1) {
            await_flag("sent");
            expect_pattern(0, 0, BYTES, round);
            raise_flag("received");
        }
        if (rank != 0) continue;
        unsigned char *data = blank(2 * BYTES);
        MPI_Datatype even = even_bytes(BYTES);
        MPI_Request request;
        (gaps ? fill_even : fill)(data, BYTES, round);
        modes[round / 2].isend(data, gaps ? 1 : BYTES, gaps ? even : MPI_BYTE, 1, 0, WORLD, &request);
        raise_flag("sent");
        await_flag("received");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Type_free(&even);
        free(data);
        detach();
        attach(1, BYTES);
    }
    detach();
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
