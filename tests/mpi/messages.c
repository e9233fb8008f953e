/* Point-to-point semantics, between ranks 0 and 1 unless a case uses the ring. */
#include <stdlib.h>

#include "cases.h"

static const int sizes[] = SIZES;

/* Rank 0 has every size in flight at once, tagged with its index. */
static void send_every_size(void) {
    unsigned char *data[COUNT(sizes)];
    MPI_Request requests[COUNT(sizes)];
    for (int i = 0; i < COUNT(sizes); i++) {
        data[i] = pattern(sizes[i], i);
        MPI_Isend(data[i], sizes[i], MPI_BYTE, 1, i, WORLD, &requests[i]);
    }
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        free(data[i]);
    }
}

void probe(void) {
    if (rank == 0) send_every_size();
    if (rank != 1) return;
    MPI_Status status;
    int found;
    /* A probe sees past earlier messages, and takes nothing. */
    for (int i = COUNT(sizes) - 1; i >= 0; i--) {
        MPI_Probe(0, i, WORLD, &status);
        CHECK(describes(&status, 0, i, sizes[i]));
    }
    MPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, WORLD, &found, &status);
    CHECK(!found);
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        CHECK(found && describes(&status, 0, i, sizes[i]));
        expect_pattern(0, i, sizes[i], i);
    }
}

void matched_probe(void) {
    if (rank == 0) send_every_size();
    if (rank != 1) return;
    MPI_Message messages[COUNT(sizes)], none;
    MPI_Status status;
    int found;
    for (int i = 0; i < COUNT(sizes); i++) {
        MPI_Mprobe(i % 2 ? MPI_ANY_SOURCE : 0, MPI_ANY_TAG, WORLD, &messages[i], &status);
        CHECK(describes(&status, 0, i, sizes[i]));
    }
    MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &none, &status);
    CHECK(!found);
    for (int i = COUNT(sizes) - 1; i >= 0; i--) {
        unsigned char *data = blank(sizes[i]);
        MPI_Mrecv(data, sizes[i], MPI_BYTE, &messages[i], &status);
        CHECK(describes(&status, 0, i, sizes[i]) && holds(data, sizes[i], i));
        free(data);
    }
}

/* Receives only: unsend.c cancels sends. */
void cancel(void) {
    for (int round = 0; round < 4 * COUNT(sizes) && rank < 2; round++) {
        int bytes = sizes[round % COUNT(sizes)], races = round >= COUNT(sizes);
        if (rank == 0) {
            expect_pattern(1, GO, 0, 0);
            send_pattern(1, 0, bytes, round);
            continue;
        }
        unsigned char *data = blank(bytes);
        MPI_Request request;
        MPI_Irecv(data, bytes, MPI_BYTE, round % 2 ? MPI_ANY_SOURCE : 0, 0, WORLD, &request);
        if (!races) CHECK(cancels(&request));
        send_pattern(0, GO, 0, 0);
        for (int turn = 0, found; races && turn < round * round; turn++)
            MPI_Iprobe(0, UNUSED_TAG, WORLD, &found, MPI_STATUS_IGNORE);
        /* Either the receive has the whole message, or it has nothing and the next one does. */
        if (races && !cancels(&request)) {
            CHECK(holds(data, bytes, round));
        } else {
            expect_pattern(0, 0, bytes, round);
            for (int at = 0; at < bytes; at++) CHECK(data[at] == 0);
        }
        free(data);
    }
}

void synchronous(void) {
    for (int i = 0; i < COUNT(sizes) && rank < 2; i++) {
        if (rank == 1) {
            MPI_Probe(0, i, WORLD, MPI_STATUS_IGNORE);
            send_pattern(0, GO, 0, 0);
            expect_pattern(0, GO, 0, 0);
            expect_pattern(0, i, sizes[i], i);
            continue;
        }
        unsigned char *data = pattern(sizes[i], i);
        MPI_Request request;
        int done;
        MPI_Issend(data, sizes[i], MPI_BYTE, 1, i, WORLD, &request);
        /* The message has arrived, but nothing has matched it. */
        expect_pattern(1, GO, 0, 0);
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        send_pattern(1, GO, 0, 0);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(data);
    }
}

static void expect_truncation(int bytes, int seed, int posted_first) {
    int room = bytes / 2, class;
    unsigned char *data = blank(bytes);
    MPI_Request request;
    if (posted_first) MPI_Irecv(data, room, MPI_BYTE, 0, 0, WORLD, &request);
    send_pattern(0, GO, 0, 0);
    if (!posted_first) {
        MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(data, room, MPI_BYTE, 0, 0, WORLD, &request);
    }
    MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_TRUNCATE && holds(data, room, seed));
    for (int at = room; at < bytes; at++) CHECK(data[at] == 0);
    free(data);
}

void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, rank == 1 ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
    for (int i = 2; i < 2 * COUNT(sizes); i++) {
        int bytes = sizes[i / 2];
        if (rank == 0) {
            expect_pattern(1, GO, 0, 0);
            send_pattern(1, 0, bytes, i);
            send_pattern(1, 0, 100, -i);
        } else if (rank == 1) {
            expect_truncation(bytes, i, i % 2);
            expect_pattern(0, 0, 100, -i);
        }
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Small messages must not overtake large ones, to a neighbour or to oneself. */
void ordering(void) {
    enum { MESSAGES = 3 * COUNT(sizes) };
    for (int to_self = 0; to_self < 2; to_self++) {
        int to = to_self ? rank : next, from = to_self ? rank : previous;
        unsigned char *data[MESSAGES];
        MPI_Request requests[MESSAGES];
        for (int i = 0; i < MESSAGES; i++) {
            int bytes = sizes[i * 7 % COUNT(sizes)];
            data[i] = pattern(bytes, rank * MESSAGES + i);
            MPI_Isend(data[i], bytes, MPI_BYTE, to, 0, WORLD, &requests[i]);
        }
        for (int i = 0; i < MESSAGES; i++) expect_pattern(from, 0, sizes[i * 7 % COUNT(sizes)], from * MESSAGES + i);
        for (int i = 0; i < MESSAGES; i++) {
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            free(data[i]);
        }
    }
}

/* Strided on both sides. MPICH passes a few long blocks as a vector, and packs the rest. */
void datatypes(void) {
    static const int shapes[][2] = {{2, 10}, {3, 100000}, {4, 20000}, {5000, 3}};
    for (int i = 0; i < COUNT(shapes); i++) {
        int blocks = shapes[i][0], length = shapes[i][1], stride = length + 5;
        unsigned char *out = blank(blocks * stride), *in = blank(blocks * stride);
        for (int block = 0; block < blocks; block++) fill(out + block * stride, stride, rank + block);
        MPI_Datatype strided;
        MPI_Type_vector(blocks, length, stride, MPI_BYTE, &strided);
        MPI_Type_commit(&strided);
        MPI_Sendrecv(out, 1, strided, next, 0, in, 1, strided, previous, 0, WORLD, MPI_STATUS_IGNORE);
        for (int block = 0; block < blocks; block++)
            CHECK(holds(in + block * stride, length, previous + block) && in[block * stride + length] == 0);
        MPI_Type_free(&strided);
        free(out);
        free(in);
    }
}
