/* Persistent and partitioned requests. */
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static const int sizes[] = SIZES;

/* Each start must read the buffer anew, and begin at the start of the type. */
static void restart(int mode, int bytes, int gaps_out, int gaps_in) {
    unsigned char *out = blank(2 * bytes), *in = blank(2 * bytes);
    MPI_Datatype even = even_bytes(bytes);
    MPI_Request send, receive;
    MPI_Status status;
    modes[mode].init(out, gaps_out ? 1 : bytes, gaps_out ? even : MPI_BYTE, next, 5, WORLD, &send);
    MPI_Recv_init(in, gaps_in ? 1 : bytes, gaps_in ? even : MPI_BYTE, previous, 5, WORLD, &receive);
    MPI_Type_free(&even);
    attach(3, bytes);
    for (int round = 0; round < 3; round++) {
        int unexpected = round == 1 && mode != READY;
        (gaps_out ? fill_even : fill)(out, bytes, round + rank);
        if (!unexpected) MPI_Start(&receive);
        await_next();
        MPI_Start(&send);
        if (unexpected) {
            MPI_Probe(previous, 5, WORLD, MPI_STATUS_IGNORE);
            MPI_Start(&receive);
        }
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Wait(&receive, &status);
        CHECK(describes(&status, previous, 5, bytes) && (gaps_in ? holds_even : holds)(in, bytes, round + previous));
    }
    MPI_Request_free(&send);
    MPI_Request_free(&receive);
    detach();
    free(out);
    free(in);
}

/* A wildcard stays one after a match, and neither a length nor a cancel outlasts its start. */
static void restart_wildcard(void) {
    unsigned char *in = blank(LARGEST);
    MPI_Request receive;
    MPI_Status status;
    int cancelled;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Recv_init(in, LARGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &receive);
    for (int i = 0; i < COUNT(sizes); i++) {
        int bytes = sizes[i * 7 % COUNT(sizes)], to = i % 2 ? rank : next, from = i % 2 ? rank : previous;
        unsigned char *out = pattern(bytes, i);
        MPI_Start(&receive);
        CHECK(cancels(&receive));
        MPI_Start(&receive);
        MPI_Barrier(WORLD);
        MPI_Send(out, bytes, MPI_BYTE, to, i, comm);
        MPI_Wait(&receive, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled && describes(&status, from, i, bytes) && holds(in, bytes, i));
        free(out);
    }
    MPI_Request_free(&receive);
    MPI_Comm_free(&comm);
    free(in);
}

void persistent(void) {
    for (int mode = 0; mode < MODES; mode++)
        for (int i = 0; i < COUNT(sizes); i++)
            for (int gaps = 0; gaps < 4; gaps++)
                if (sizes[i] < LARGEST || gaps == mode) restart(mode, sizes[i], gaps & 1, gaps >> 1);
    restart_wildcard();
}

/* One request has several messages in the buffer at once, and is freed before any is received. */
void persistent_buffered(void) {
    enum { STARTS = 3 };
    for (int i = 0; i < COUNT(sizes); i++) {
        unsigned char *data = blank(sizes[i]);
        MPI_Request request;
        attach(STARTS, sizes[i]);
        MPI_Bsend_init(data, sizes[i], MPI_BYTE, next, 0, WORLD, &request);
        for (int start = 0; start < STARTS; start++) {
            fill(data, sizes[i], start);
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        MPI_Request_free(&request);
        memset(data, 0, sizes[i]);
        await_next();
        for (int start = 0; start < STARTS; start++) expect_pattern(previous, 0, sizes[i], start);
        detach();
        free(data);
    }
}

void start_all(void) {
    enum { N = COUNT(sizes) };
    unsigned char *out[N], *in[N];
    MPI_Request requests[2 * N];
    MPI_Status statuses[2 * N];
    for (int i = 0; i < N; i++) {
        out[i] = blank(sizes[i]), in[i] = blank(sizes[i]);
        modes[i % READY].init(out[i], sizes[i], MPI_BYTE, next, i, WORLD, &requests[2 * i]);
        MPI_Recv_init(in[i], sizes[i], MPI_BYTE, previous, i, WORLD, &requests[2 * i + 1]);
    }
    for (int round = 0; round < 4; round++) {
        attach(N, LARGEST);
        for (int i = 0; i < N; i++) fill(out[i], sizes[i], round * N + i);
        MPI_Startall(2 * N, requests);
        MPI_Waitall(2 * N, requests, round % 2 ? MPI_STATUSES_IGNORE : statuses);
        for (int i = 0; i < N; i++) {
            CHECK(holds(in[i], sizes[i], round * N + i));
            CHECK(round % 2 || describes(&statuses[2 * i + 1], previous, i, sizes[i]));
        }
        detach();
    }
    for (int i = 0; i < 2 * N; i++) MPI_Request_free(&requests[i]);
    for (int i = 0; i < N; i++) free(out[i]), free(in[i]);
}

static int is_empty(const MPI_Status *status) { return describes(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0); }

static void expect_inactive(MPI_Request requests[3]) {
    MPI_Status statuses[3];
    int done, index, indices[3];
    memset(statuses, 1, sizeof statuses);
    MPI_Waitall(3, requests, statuses);
    for (int i = 0; i < 3; i++) CHECK(is_empty(&statuses[i]));
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 3; i++) {
        memset(statuses, 1, sizeof statuses);
        MPI_Wait(&requests[i], &statuses[0]);
        MPI_Test(&requests[i], &done, &statuses[1]);
        CHECK(done && is_empty(&statuses[0]) && is_empty(&statuses[1]));
    }
    MPI_Testall(3, requests, &done, statuses);
    CHECK(done);
    MPI_Waitany(3, requests, &index, statuses);
    CHECK(index == MPI_UNDEFINED);
    MPI_Testany(3, requests, &index, &done, statuses);
    CHECK(done && index == MPI_UNDEFINED);
    MPI_Waitsome(3, requests, &done, indices, statuses);
    CHECK(done == MPI_UNDEFINED);
    MPI_Testsome(3, requests, &done, indices, statuses);
    CHECK(done == MPI_UNDEFINED && requests[0] != MPI_REQUEST_NULL && requests[2] != MPI_REQUEST_NULL);
}

/* Before its first start and after each end, a request counts as absent. */
void inactive(void) {
    int out = rank, in, index, ended;
    MPI_Request requests[3] = {[1] = MPI_REQUEST_NULL};
    MPI_Status statuses[3];
    MPI_Send_init(&out, 1, MPI_INT, next, 0, WORLD, &requests[0]);
    MPI_Recv_init(&in, 1, MPI_INT, previous, 0, WORLD, &requests[2]);
    expect_inactive(requests);
    for (int way = 0; way < 3; way++) {
        int indices[3];
        in = -1;
        MPI_Start(&requests[2]);
        await_next();
        MPI_Start(&requests[0]);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        if (way == 0) {
            MPI_Waitany(3, requests, &index, &statuses[0]);
            CHECK(index == 2);
        } else if (way == 1) {
            MPI_Waitsome(3, requests, &ended, indices, statuses);
            CHECK(ended == 1 && indices[0] == 2);
        } else {
            MPI_Waitall(3, requests, statuses);
        }
        CHECK(in == previous && describes(&statuses[way == 2 ? 2 : 0], previous, 0, sizeof in));
        expect_inactive(requests);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[2]);
}

#ifdef HAS_MPI_4
void partitioned(void) {
    enum { PARTS = 8 };
    static const int lengths[] = {1, 257, 8193, 300001};
    for (int i = 0; i < COUNT(lengths) && rank < 2; i++) {
        int length = lengths[i];
        unsigned char *data = blank(PARTS * length);
        MPI_Request request;
        if (rank == 0) MPI_Psend_init(data, PARTS, length, MPI_BYTE, 1, i, WORLD, MPI_INFO_NULL, &request);
        if (rank == 1) MPI_Precv_init(data, PARTS, length, MPI_BYTE, 0, i, WORLD, MPI_INFO_NULL, &request);
        for (int round = 0; round < 3; round++) {
            MPI_Start(&request);
            for (int step = 0; step < PARTS; step++) {
                int part = (3 * step + round) % PARTS;
                if (rank == 0) {
                    fill(data + part * length, length, round * PARTS + part);
                    MPI_Pready(part, request);
                } else {
                    for (int arrived = 0; !arrived;) MPI_Parrived(request, part, &arrived);
                    CHECK(holds(data + part * length, length, round * PARTS + part));
                }
            }
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        MPI_Request_free(&request);
        free(data);
    }
}
#endif
