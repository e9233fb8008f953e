/* A job that checks its own answers while tests/mpi/break-links cuts its connections. */
#include <stdlib.h>
#include <unistd.h>

#include "cases.h"

/* Every message has the same tag and its own pattern, so one that is lost or repeated shows. */
static void pass_messages(int round) {
    static const int sizes[] = SIZES;
    unsigned char *sent[COUNT(sizes)];
    MPI_Request sends[COUNT(sizes)];
    MPI_Status statuses[COUNT(sizes)];
    for (int i = 0; i < COUNT(sizes); i++) {
        sent[i] = pattern(sizes[i], round + i);
        MPI_Isend(sent[i], sizes[i], MPI_BYTE, next, 1, WORLD, &sends[i]);
    }
    for (int i = 0; i < COUNT(sizes); i++) expect_pattern(previous, 1, sizes[i], round + i);
    MPI_Waitall(COUNT(sizes), sends, statuses);
    for (int i = 0; i < COUNT(sizes); i++) free(sent[i]);
}

/* The old value shows that each earlier addition was applied once. */
static void count_up(MPI_Win window, int round) {
    enum { ADDITIONS = 20 };
    const long one = 1;
    long old;
    for (int i = 1; i < ADDITIONS; i++) MPI_Accumulate(&one, 1, MPI_LONG, next, 0, 1, MPI_LONG, MPI_SUM, window);
    MPI_Fetch_and_op(&one, &old, MPI_LONG, next, 0, MPI_SUM, window);
    MPI_Win_flush(next, window);
    CHECK(old == (round + 1L) * ADDITIONS - 1);
}

void broken_links(void) {
    long counter = 0;
    MPI_Win window;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int round = 0, is_over = 0; !is_over; round++) {
        pass_messages(round);
        count_up(window, round);
        int mine[2] = {round, rank == 0 && access("mended", F_OK) == 0}, sums[2];
        MPI_Allreduce(mine, sums, 2, MPI_INT, MPI_SUM, WORLD);
        CHECK(sums[0] == ranks * round);
        is_over = sums[1];
        if (round == 0 && rank == 0) raise_flag("running");
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}
