/* Rank 1 dies. The survivor cannot finalize, so it prints what it saw and exits. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static void die(void) {
    puts("dying");
    fflush(stdout);
    raise(SIGKILL);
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
        die();
    }
}

static int names_the_dead(int code) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    if (code != MPI_SUCCESS && strstr(text, "rank 1") && strstr(text, "is down")) return 1;
    fprintf(stderr, "the call gave: %s\n", text);
    return 0;
}

static _Noreturn void later_calls_fail(void) {
    unsigned char *data = blank(LARGEST);
    MPI_Message message;
    MPI_Request request;
    CHECK(names_the_dead(MPI_Recv(data, 8, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE)));
    CHECK(names_the_dead(MPI_Recv(data, 8, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE)));
    CHECK(names_the_dead(MPI_Send(data, 8, MPI_BYTE, 1, 0, WORLD)));
    CHECK(names_the_dead(MPI_Send(data, LARGEST, MPI_BYTE, 1, 0, WORLD)));
    CHECK(names_the_dead(MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE)));
    CHECK(names_the_dead(MPI_Mprobe(1, 0, WORLD, &message, MPI_STATUS_IGNORE)));
    /* A communicator without the dead rank still works. */
    MPI_Irecv(data, 8, MPI_BYTE, MPI_ANY_SOURCE, 0, MPI_COMM_SELF, &request);
    MPI_Send("survivor", 8, MPI_BYTE, 0, 0, MPI_COMM_SELF);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS && !memcmp(data, "survivor", 8));
    puts("every call named the dead rank");
    exit(1);
}

/* Calls that are under way at the death, and then new ones. */
void dead_peer(void) {
    if (rank == 1) {
        hear(0);
        die();
    }
    if (rank != 0) return;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    unsigned char *out = blank(LARGEST), in[2];
    MPI_Request requests[4];
    MPI_Issend(out, 8, MPI_BYTE, 1, 0, WORLD, &requests[0]);
    MPI_Isend(out, LARGEST, MPI_BYTE, 1, 0, WORLD, &requests[1]);
    MPI_Irecv(&in[0], 1, MPI_BYTE, 1, 0, WORLD, &requests[2]);
    MPI_Irecv(&in[1], 1, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, &requests[3]);
    tell(1);
    CHECK(names_the_dead(MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE)));
    for (int i = 0; i < COUNT(requests); i++) CHECK(names_the_dead(MPI_Wait(&requests[i], MPI_STATUS_IGNORE)));
    later_calls_fail();
}

/* As a job's first case, the two have never spoken, so no link breaks. */
void dead_stranger(void) {
    if (rank == 1) {
        await_flag("started");
        die();
    }
    if (rank != 0) return;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    raise_flag("started");
    later_calls_fail();
}

/* Rank 1 dies while it holds rank 0's lock. */
void dead_target(void) {
    static int cell;
    MPI_Win win;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1 - rank, 0, win);
    if (rank == 1) {
        tell(0);
        hear(0);
        die();
    }
    hear(1);
    tell(1);
    CHECK(names_the_dead(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win)));
    MPI_Put(&rank, 1, MPI_INT, 1, 0, 1, MPI_INT, win);
    CHECK(names_the_dead(MPI_Win_flush(1, win)));
    MPI_Get(&cell, 1, MPI_INT, 1, 0, 1, MPI_INT, win);
    CHECK(names_the_dead(MPI_Win_unlock(1, win)));
    CHECK(names_the_dead(MPI_Win_free(&win)));
    puts("every call named the dead rank");
    exit(1);
}

/* The survivors wait in a collective of each kind. Most have no part in it with the dead rank. */
void dead_in_collective(void) {
    int sum = 0, error = MPI_SUCCESS;
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank != 1) MPI_Ibarrier(WORLD, &request);
    for (int round = 0; !error; round++) {
        if (round == 50 && rank == 1) die();
        error = MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        CHECK(round >= 49 || !error);
    }
    CHECK(names_the_dead(error));
    CHECK(names_the_dead(MPI_Wait(&request, MPI_STATUS_IGNORE)));
    CHECK(names_the_dead(MPI_Bcast(&sum, 1, MPI_INT, 0, WORLD)));
    puts("every call named the dead rank");
    fflush(stdout);
    /* One that left sooner would be a second death. */
    if (rank != 0) tell(0);
    for (int other = 2; rank == 0 && other < ranks; other++) hear(other);
    for (int other = 2; rank == 0 && other < ranks; other++) tell(other);
    if (rank != 0) hear(0);
    exit(1);
}
