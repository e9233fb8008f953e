/* What is still under way when a rank calls MPI_Finalize, which follows each of these at once. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cases.h"

static const int sizes[] = SIZES;

static void receive_late(void) {
    await_flag("finalizing");
    usleep(200000);
    for (int i = COUNT(sizes) - 1; i >= 0; i--) expect_pattern(0, i, sizes[i], i);
}

void freed_at_exit(void) {
    if (rank == 1) receive_late();
    if (rank != 0) return;
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Request request;
        /* Nothing tells when the buffer may be freed. */
        MPI_Isend(pattern(sizes[i], i), sizes[i], MPI_BYTE, 1, i, WORLD, &request);
        MPI_Request_free(&request);
    }
    raise_flag("finalizing");
}

/* MPI_Finalize stands in for the detach. */
void buffered_at_exit(void) {
    if (rank == 1) receive_late();
    if (rank != 0) return;
    attach(COUNT(sizes), LARGEST);
    for (int i = 0; i < COUNT(sizes); i++) {
        unsigned char *data = pattern(sizes[i], i);
        MPI_Bsend(data, sizes[i], MPI_BYTE, 1, i, WORLD);
        explicit_bzero(data, sizes[i]);
        free(data);
    }
    raise_flag("finalizing");
}

/* A rank that finalizes has not died, so receives that it could have matched stay pending. */
void pending_at_exit(void) {
    if (rank == 1) {
        hear(0);
        raise_flag("finalizing");
    }
    if (rank != 0) return;
    int values[2], index, done;
    MPI_Request requests[2];
    MPI_Irecv(&values[0], 1, MPI_INT, 1, 0, WORLD, &requests[0]);
    MPI_Irecv(&values[1], 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &requests[1]);
    tell(1);
    await_flag("finalizing");
    for (int turn = 0; turn < 200; turn++) {
        MPI_Testany(2, requests, &index, &done, MPI_STATUS_IGNORE);
        CHECK(!done && nothing_waits(WORLD));
        usleep(1000);
    }
    CHECK(cancels(&requests[0]) && cancels(&requests[1]));
}
