/* Requests: how they end, alone and in company. */
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static const int sizes[] = SIZES;

static int from_nobody(const MPI_Status *status) { return describes(status, MPI_PROC_NULL, MPI_ANY_TAG, 0); }

void null_peer(void) {
    int value = 7, found;
    MPI_Request requests[2];
    MPI_Status status, statuses[2];
    MPI_Message message;
    attach(4, sizeof value);
    for (int mode = 0; mode < MODES; mode++) {
        modes[mode].send(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
        modes[mode].isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[0]);
        MPI_Irecv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        CHECK(from_nobody(&statuses[1]) && requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);
        modes[mode].init(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[0]);
        MPI_Recv_init(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[1]);
        for (int round = 0; round < 2; round++) {
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
    }
    detach();
    MPI_Recv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(from_nobody(&status));
    MPI_Iprobe(MPI_PROC_NULL, 0, WORLD, &found, &status);
    CHECK(found && from_nobody(&status));
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, &status);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(&value, 1, MPI_INT, &message, &status);
    CHECK(from_nobody(&status) && message == MPI_MESSAGE_NULL && value == 7);

    /* A shift along a line, whose ends have one neighbour. */
    MPI_Sendrecv(&rank, 1, MPI_INT, next ? next : MPI_PROC_NULL, 0, &value, 1, MPI_INT,
                 rank ? previous : MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(rank ? value == previous : value == 7 && from_nobody(&status));
}

/* The middle receive of three is too short. The others end well, or are left pending. */
void error_in_status(void) {
    MPI_Comm_set_errhandler(WORLD, rank == 1 ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
    for (int i = 2; i < COUNT(sizes); i++) {
        int bytes = sizes[i];
        if (rank == 0) {
            if (i % 2) hear(1);
            for (int k = 0; k < 4; k++) send_pattern(1, k, bytes, k);
        }
        if (rank != 1) continue;
        unsigned char *data = blank(3 * bytes);
        MPI_Request requests[3];
        MPI_Status statuses[3];
        for (int k = 0; k < 3; k++)
            MPI_Irecv(data + k * bytes, bytes - (k == 1), MPI_BYTE, 0, k, WORLD, &requests[k]);
        if (i % 2) tell(0);
        memset(statuses, 1, sizeof statuses);
        CHECK(class_of(MPI_Waitall(3, requests, statuses)) == MPI_ERR_IN_STATUS);
        CHECK(class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE && data[2 * bytes - 1] == 0);
        CHECK(statuses[1].MPI_SOURCE == 0 && statuses[1].MPI_TAG == 1);
        for (int k = 0; k < 3; k += 2) {
            int code = statuses[k].MPI_ERROR;
            if (code == MPI_ERR_PENDING) code = MPI_Wait(&requests[k], &statuses[k]);
            CHECK(code == MPI_SUCCESS && requests[k] == MPI_REQUEST_NULL);
            CHECK(describes(&statuses[k], 0, k, bytes) && holds(data + k * bytes, bytes, k));
        }
        CHECK(class_of(MPI_Recv(data, 1, MPI_BYTE, 0, 3, WORLD, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
        free(data);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static int query_general(void *state, MPI_Status *status) {
    (void)state;
    status->MPI_SOURCE = 11;
    status->MPI_TAG = 12;
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_BYTE, 13);
}

static int free_general(void *state) {
    ++*(int *)state;
    return MPI_SUCCESS;
}

static int cancel_general(void *state, int complete) {
    (void)state, (void)complete;
    return MPI_SUCCESS;
}

/* A wait must drive, and free, requests that are not point-to-point. */
void mixed_requests(void) {
    for (int round = 0; round < 3 * COUNT(sizes); round++) {
        int bytes = sizes[round / 3], sum = -1, freed = 0;
        unsigned char *out = pattern(bytes, rank), *in = blank(bytes), *spread = pattern(bytes, rank);
        MPI_Request requests[6] = {MPI_REQUEST_NULL};
        MPI_Status statuses[6];
        MPI_Irecv(in, bytes, MPI_BYTE, previous, 0, WORLD, &requests[1]);
        MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[2]);
        MPI_Grequest_start(query_general, free_general, cancel_general, &freed, &requests[3]);
        MPI_Isend(out, bytes, MPI_BYTE, next, 0, WORLD, &requests[4]);
        MPI_Ibcast(spread, bytes, MPI_BYTE, 0, WORLD, &requests[5]);
        MPI_Grequest_complete(requests[3]);
        if (round % 3 == 0) {
            MPI_Waitall(6, requests, statuses);
            CHECK(describes(&statuses[1], previous, 0, bytes) && describes(&statuses[3], 11, 12, 13));
        } else if (round % 3 == 1) {
            MPI_Waitall(6, requests, MPI_STATUSES_IGNORE);
        } else {
            for (int index = 0; index != MPI_UNDEFINED;) MPI_Waitany(6, requests, &index, MPI_STATUS_IGNORE);
        }
        for (int i = 0; i < 6; i++) CHECK(requests[i] == MPI_REQUEST_NULL);
        CHECK(freed == 1 && sum == ranks * (ranks - 1) / 2 && holds(in, bytes, previous) && holds(spread, bytes, 0));
        free(out);
        free(in);
        free(spread);
    }
}

/* It makes progress, and leaves the request for a wait. */
void get_status(void) {
    for (int i = 0; i < COUNT(sizes); i++) {
        unsigned char *out = pattern(sizes[i], i), *in = blank(sizes[i]);
        MPI_Request send, receive;
        MPI_Status status;
        int done;
        MPI_Irecv(in, sizes[i], MPI_BYTE, previous, i, WORLD, &receive);
        MPI_Request_get_status(receive, &done, &status);
        CHECK(!done);
        await_next();
        MPI_Isend(out, sizes[i], MPI_BYTE, next, i, WORLD, &send);
        while (!done) MPI_Request_get_status(receive, &done, &status);
        CHECK(describes(&status, previous, i, sizes[i]) && holds(in, sizes[i], i));
        for (done = 0; !done;) MPI_Request_get_status(send, &done, MPI_STATUS_IGNORE);
        memset(&status, 1, sizeof status);
        MPI_Wait(&receive, &status);
        CHECK(describes(&status, previous, i, sizes[i]));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        free(out);
        free(in);
    }
}

/* A freed send still arrives, and a freed receive still takes its message. */
void freed_requests(void) {
    for (int round = 0; round < 4 * COUNT(sizes); round++) {
        int bytes = sizes[round / 4], mode = round % 2 ? SYNCHRONOUS : STANDARD, lasting = round & 2;
        unsigned char *out = pattern(bytes, round), *in = blank(bytes);
        MPI_Request request;
        MPI_Irecv(in, 0, MPI_BYTE, previous, 0, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Send(NULL, 0, MPI_BYTE, next, 0, WORLD);
        (lasting ? modes[mode].init : modes[mode].isend)(out, bytes, MPI_BYTE, next, 0, WORLD, &request);
        if (lasting) MPI_Start(&request);
        MPI_Request_free(&request);
        CHECK(request == MPI_REQUEST_NULL);
        await_next();
        expect_pattern(previous, 0, bytes, round);
        await_next();
        free(out);
        free(in);
    }
}

/* A request that once failed must not look failed when it is used again. */
void failure_forgotten(void) {
    int data[4] = {1, 2, 3, 4}, into[4] = {0}, index;
    MPI_Request requests[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 0; i < 2; i++) MPI_Send(data, 4, MPI_INT, next, 0, WORLD);
    MPI_Irecv(into, 1, MPI_INT, previous, 0, WORLD, &requests[0]);
    CHECK(class_of(MPI_Wait(&requests[0], MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
    MPI_Irecv(into, 4, MPI_INT, rank, 1, WORLD, &requests[0]);
    MPI_Irecv(&index, 1, MPI_INT, previous, 0, WORLD, &requests[1]);
    CHECK(class_of(MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
    CHECK(requests[0] != MPI_REQUEST_NULL);
    MPI_Send(data, 4, MPI_INT, rank, 1, WORLD);
    CHECK(MPI_Wait(&requests[0], MPI_STATUS_IGNORE) == MPI_SUCCESS && into[3] == 4);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}
