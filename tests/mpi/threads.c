/* MPI_THREAD_MULTIPLE. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cases.h"

static const int sizes[] = {8, 1000, 20000, 300001};

static void exchange(int tag) {
    for (int round = 0; round < 40; round++) {
        int bytes = sizes[(round + tag) % COUNT(sizes)], seed = round * THREADS + tag;
        unsigned char *out = pattern(bytes, seed + rank);
        MPI_Request request;
        MPI_Isend(out, bytes, MPI_BYTE, next, tag, WORLD, &request);
        if (round % 3 == 0) {
            MPI_Status status;
            MPI_Probe(previous, tag, WORLD, &status);
            CHECK(describes(&status, previous, tag, bytes));
        }
        expect_pattern(previous, tag, bytes, seed + previous);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out);
    }
}

void threads(void) { in_threads(exchange); }

enum { EACH = 50 };
static atomic_int taken[THREADS * EACH];

static void compete(int thread) {
    unsigned char *out[EACH];
    MPI_Request requests[EACH];
    for (int i = 0; i < EACH; i++) {
        int tag = thread * EACH + i, bytes = sizes[tag % COUNT(sizes)];
        out[i] = pattern(bytes, tag);
        modes[i % 3 == 0].isend(out[i], bytes, MPI_BYTE, next, tag, WORLD, &requests[i]);
    }
    for (int i = 0; i < EACH; i++) {
        MPI_Message message;
        MPI_Status status;
        if (thread % 2) MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        for (int found = thread % 2; !found;) MPI_Improbe(previous, MPI_ANY_TAG, WORLD, &found, &message, &status);
        int tag = status.MPI_TAG, bytes = sizes[tag % COUNT(sizes)];
        unsigned char *in = blank(bytes);
        MPI_Mrecv(in, bytes, MPI_BYTE, &message, &status);
        CHECK(describes(&status, previous, tag, bytes) && holds(in, bytes, tag) && taken[tag]++ == 0);
        free(in);
    }
    MPI_Waitall(EACH, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < EACH; i++) free(out[i]);
}

/* Threads claim from one queue, and each message goes to exactly one. */
void thread_probes(void) { in_threads(compete); }

static MPI_Comm own[THREADS];

static void wait_for_many(int thread) {
    enum { N = COUNT(sizes) };
    for (int round = 0; round < 10; round++) {
        unsigned char *out[N], *in[N];
        MPI_Request requests[2 * N + 1];
        int sum;
        for (int i = 0; i < N; i++) {
            MPI_Datatype even = even_bytes(sizes[i]);
            out[i] = pattern(sizes[i], thread + round), in[i] = blank(2 * sizes[i]);
            MPI_Irecv(in[i], 1, even, previous, thread, WORLD, &requests[i]);
            MPI_Isend(out[i], sizes[i], MPI_BYTE, next, thread, WORLD, &requests[N + i]);
            MPI_Type_free(&even);
        }
        MPI_Iallreduce(&thread, &sum, 1, MPI_INT, MPI_SUM, own[thread], &requests[2 * N]);
        if (round % 2) MPI_Waitall(COUNT(requests), requests, MPI_STATUSES_IGNORE);
        for (int index = 0; index != MPI_UNDEFINED;) MPI_Waitany(COUNT(requests), requests, &index, MPI_STATUS_IGNORE);
        CHECK(sum == thread * ranks);
        for (int i = 0; i < N; i++) {
            CHECK(holds_even(in[i], sizes[i], thread + round));
            free(out[i]), free(in[i]);
        }
    }
}

static void wake_each_other(int thread) {
    for (int round = 0; round < 20; round++) {
        int value = round;
        if (thread % 2) MPI_Ssend(&value, 1, MPI_INT, rank, thread / 2, WORLD);
        else MPI_Recv(&value, 1, MPI_INT, rank, thread / 2, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == round);
    }
}

/* Any thread may end another's request, and a blocked call must leave the others running. */
void thread_requests(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &own[i]);
    in_threads(wait_for_many);
    in_threads(wake_each_other);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&own[i]);
}

static void race_cancels(int tag) {
    for (int round = 0; round < 40; round++) {
        int bytes = sizes[(round + tag) % COUNT(sizes)];
        unsigned char *out = pattern(bytes, round), *in = blank(bytes);
        MPI_Request send, receive;
        MPI_Irecv(in, bytes, MPI_BYTE, previous, UNUSED_TAG, WORLD, &receive);
        CHECK(cancels(&receive));
        MPI_Irecv(in, bytes, MPI_BYTE, previous, tag, WORLD, &receive);
        MPI_Isend(out, bytes, MPI_BYTE, next, tag, WORLD, &send);
        if (cancels(&receive)) {
            expect_pattern(previous, tag, bytes, round);
            CHECK(is_blank(in, bytes));
        } else {
            CHECK(holds(in, bytes, round));
        }
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        free(out);
        free(in);
    }
}

void thread_cancels(void) { in_threads(race_cancels); }
