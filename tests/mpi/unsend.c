/* Cancelling a send: it succeeds if, and only if, nothing has matched the message. */
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static const int sizes[] = SIZES;
enum { VERDICT = 100 };

static MPI_Request begin(int mode, int lasting, const void *data, int bytes, int to, int tag) {
    MPI_Request request;
    (lasting ? modes[mode].init : modes[mode].isend)(data, bytes, MPI_BYTE, to, tag, WORLD, &request);
    if (lasting) MPI_Start(&request);
    return request;
}

/* As a job's first case, there is no link yet. */
void unsend_first(void) {
    if (rank == 0) {
        unsigned char *data = pattern(LARGEST, 0);
        MPI_Request small = begin(STANDARD, 0, data, 8, 1, 0), large = begin(STANDARD, 0, data, LARGEST, 1, 0);
        CHECK(cancels(&small) && cancels(&large));
        raise_flag("cancelled");
        send_pattern(1, 0, 100, 1);
        free(data);
    } else if (rank == 1) {
        await_flag("cancelled");
        expect_pattern(0, 0, 100, 1);
    }
}

/* The middle message of three is cancelled, at once or after the receiver has it queued. */
static void cancel_between(int mode, int lasting, int bytes, int to_self, int arrived) {
    int to = to_self ? rank : next, from = to_self ? rank : previous;
    unsigned char *before = pattern(100, 1), *data = pattern(bytes, 2), *after = pattern(20000, 3);
    attach(2, bytes);
    MPI_Request neighbours[2];
    neighbours[0] = begin(STANDARD, 0, before, 100, to, 0);
    MPI_Request request = begin(mode, lasting, data, bytes, to, 0);
    neighbours[1] = begin(STANDARD, 0, after, 20000, to, 0);
    if (arrived) {
        int done;
        tell(to);
        hear(from);
        MPI_Barrier(WORLD);
        /* A small send is complete by now, which must not stop its cancel. */
        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
    }
    CHECK(cancels(&request));
    fill(data, bytes, 4);
    MPI_Barrier(WORLD);
    expect_pattern(from, 0, 100, 1);
    expect_pattern(from, 0, 20000, 3);
    MPI_Waitall(2, neighbours, MPI_STATUSES_IGNORE);
    if (lasting) {
        MPI_Status status;
        int cancelled;
        MPI_Start(&request);
        expect_pattern(from, 0, bytes, 4);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled);
        MPI_Request_free(&request);
    }
    detach();
    CHECK(nothing_waits(WORLD));
    MPI_Barrier(WORLD);
    free(before);
    free(data);
    free(after);
}

/* A ready send is left out, since its receive is posted by definition. */
void unsend(void) {
    for (int mode = 0; mode < READY; mode++)
        for (int i = 0; i < COUNT(sizes); i++)
            for (int way = 0; way < 8; way++) cancel_between(mode, way & 1, sizes[i], way & 2, way & 4);
}

/* The receiver makes no MPI call until every cancel has ended. */
void unsend_away(void) {
    if (rank == 1) {
        tell(0);
        await_flag("cancelled");
        expect_pattern(0, 0, 100, 1);
    }
    if (rank != 0) return;
    unsigned char *data = pattern(LARGEST, 0);
    MPI_Datatype even = even_bytes(LARGEST / 2);
    MPI_Request requests[READY * COUNT(sizes) + 1];
    attach(COUNT(sizes), LARGEST);
    hear(1);
    MPI_Isend(data, 1, even, 1, 0, WORLD, &requests[0]);
    for (int i = 0; i < READY * COUNT(sizes); i++) requests[i + 1] = begin(i % READY, 0, data, sizes[i / READY], 1, 0);
    for (int i = 0; i < COUNT(requests); i++) CHECK(cancels(&requests[i * 7 % COUNT(requests)]));
    detach();
    raise_flag("cancelled");
    send_pattern(1, 0, 100, 1);
    MPI_Type_free(&even);
    free(data);
}

/* The receiver has matched or claimed the message, and takes a claimed one only after the cancel. */
void unsend_matched(void) {
    for (int round = 0; round < 4 * READY * COUNT(sizes); round++) {
        int claims = round & 1, to_self = round & 2, mode = round / 4 % READY, bytes = sizes[round / 4 / READY];
        int to = to_self ? rank : next, from = to_self ? rank : previous, cancelled;
        unsigned char *out = pattern(bytes, round), *in = blank(bytes);
        MPI_Request receive;
        MPI_Message message;
        MPI_Status status;
        attach(1, bytes);
        if (!claims) MPI_Irecv(in, bytes, MPI_BYTE, from, 0, WORLD, &receive);
        MPI_Request send = begin(mode, 0, out, bytes, to, 0);
        if (claims) MPI_Mprobe(from, 0, WORLD, &message, MPI_STATUS_IGNORE);
        tell(to);
        hear(from);
        MPI_Barrier(WORLD);
        MPI_Cancel(&send);
        MPI_Barrier(WORLD);
        if (claims) MPI_Imrecv(in, bytes, MPI_BYTE, &message, &receive);
        MPI_Wait(&send, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled);
        memset(out, 0, bytes);
        MPI_Wait(&receive, &status);
        CHECK(describes(&status, from, 0, bytes) && holds(in, bytes, round));
        detach();
        free(out);
        free(in);
    }
}

static void dawdle(int turns) {
    for (int found; turns > 0; turns--) MPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, WORLD, &found, MPI_STATUS_IGNORE);
}

/* Either the cancel succeeds and the receive gets nothing, or it fails and the receive gets all. */
static void race(int tag, int rounds) {
    for (int round = 0; round < rounds && rank < 2; round++) {
        int bytes = sizes[round % (COUNT(sizes) - 1)], cancelled;
        unsigned char *data = rank == 0 ? pattern(bytes, round) : blank(bytes);
        MPI_Request request;
        MPI_Sendrecv(NULL, 0, MPI_BYTE, 1 - rank, VERDICT + tag, NULL, 0, MPI_BYTE, 1 - rank, VERDICT + tag, WORLD,
                     MPI_STATUS_IGNORE);
        if (rank == 0) {
            request = begin(round % 2, 0, data, bytes, 1, tag);
            dawdle(round % 7);
            cancelled = cancels(&request);
            memset(data, 0, bytes);
            MPI_Send(&cancelled, 1, MPI_INT, 1, VERDICT + tag, WORLD);
        } else {
            dawdle(round * 13 % 50);
            MPI_Irecv(data, bytes, MPI_BYTE, 0, tag, WORLD, &request);
            MPI_Recv(&cancelled, 1, MPI_INT, 0, VERDICT + tag, WORLD, MPI_STATUS_IGNORE);
            if (cancelled) {
                CHECK(cancels(&request) && is_blank(data, bytes));
            } else {
                MPI_Status status;
                MPI_Wait(&request, &status);
                CHECK(describes(&status, 0, tag, bytes) && holds(data, bytes, round));
            }
        }
        free(data);
    }
}

void unsend_race(void) { race(0, 2000); }

static void race_briefly(int thread) { race(thread, 50); }
void unsend_threads(void) { in_threads(race_briefly); }

/* The receiver has freed the communicator, and so never matches the message. */
void unsend_freed(void) {
    unsigned char *data = pattern(LARGEST, 0);
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        if (rank == 0) {
            MPI_Request request;
            MPI_Isend(data, sizes[i], MPI_BYTE, 1, 0, comm, &request);
            hear(1);
            CHECK(cancels(&request));
        }
        if (rank == 1) MPI_Probe(0, 0, comm, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
        if (rank == 1) tell(0);
    }
    free(data);
}
