/* What a message is matched by: its tag, its communicator and its source. */
#include <stdlib.h>

#include "cases.h"

static const int sizes[] = SIZES;

/* Each bit of a tag tells messages apart, and comes back in a status. */
void tags(void) {
    int *bound, found, used[64] = {0}, count = 1;
    MPI_Request requests[COUNT(used)];
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &found);
    CHECK(found && *bound >= 32767);
#ifdef OPEN_MPI
    /* A program may rely on the range of ob1. */
    CHECK(*bound == 0x7fffffff);
#endif
    for (long tag = 1; tag < *bound; tag *= 2) used[count++] = tag;
    used[count++] = *bound - 1;
    used[count++] = *bound;
    for (int wild = 0; wild < 2; wild++) {
        for (int i = 0; i < count; i++) MPI_Isend(&used[i], 1, MPI_INT, next, used[i], WORLD, &requests[i]);
        for (int i = 0; i < count; i++) {
            int tag = used[wild ? i : count - 1 - i], value;
            MPI_Status status;
            MPI_Recv(&value, 1, MPI_INT, previous, wild ? MPI_ANY_TAG : tag, WORLD, &status);
            CHECK(value == tag && describes(&status, previous, tag, sizeof value));
        }
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    }
}

/* Collectives travel as messages with tags of their own, which no wildcard may see. */
void wildcard_collectives(void) {
    int value = -1, sum, done = 0;
    MPI_Request wildcard, collective;
    MPI_Status status;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &collective);
    while (!done) {
        MPI_Message message;
        int found;
        MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &message, &status);
        CHECK(!found);
        MPI_Test(&collective, &done, MPI_STATUS_IGNORE);
    }
    /* The root's message waits at the others while they probe. */
    MPI_Comm side;
    MPI_Comm_dup(WORLD, &side);
    if (rank == 0) MPI_Ibcast(&sum, 1, MPI_INT, 0, WORLD, &collective);
    MPI_Barrier(side);
    CHECK(nothing_waits(WORLD));
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &wildcard);
    if (rank != 0) MPI_Ibcast(&sum, 1, MPI_INT, 0, WORLD, &collective);
    MPI_Wait(&collective, MPI_STATUS_IGNORE);
    MPI_Comm_free(&side);
    collectives();
    MPI_Test(&wildcard, &done, &status);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, next, 4, WORLD);
    MPI_Wait(&wildcard, &status);
    CHECK(value == previous && describes(&status, previous, 4, sizeof value));
}

/* Each holds a message at once. Most are of one rank, which cost no round trips to make. */
void many_communicators(void) {
#ifdef OPEN_MPI
    enum { MANY = 60000 };
#else
    enum { MANY = 1000 };
#endif
    enum { WIDE_EVERY = 16, BATCH = 1000 };
    static MPI_Comm comms[MANY];
    static MPI_Request requests[MANY];
    static int numbers[MANY];
    for (int i = 0; i < MANY; i++) MPI_Comm_dup(i % WIDE_EVERY ? MPI_COMM_SELF : WORLD, &comms[i]);
    for (int i = 0; i < MANY; i++) {
        numbers[i] = i;
        MPI_Isend(&numbers[i], 1, MPI_INT, i % WIDE_EVERY ? 0 : next, 0, comms[i], &requests[i]);
    }
    /* Out of order, so that two that share a context show; in batches, to keep searches short. */
    for (int step = 0; step < MANY; step++) {
        int i = step < BATCH ? MANY - 1 - step : step - BATCH, value;
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], &status);
        CHECK(value == i && describes(&status, i % WIDE_EVERY ? 0 : previous, 0, sizeof value));
    }
    MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MANY; i++) MPI_Comm_free(&comms[i]);
}

/* A new communicator takes the number of a freed one, but not the message that it left. */
void stale(void) {
    for (int round = 0; round < 4; round++) {
        MPI_Comm comm;
        int value = -1;
        MPI_Comm_dup(WORLD, &comm);
        if (rank == 0) MPI_Send(&value, 1, MPI_INT, 1, 0, comm);
        if (rank == 1) MPI_Probe(0, 0, comm, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);

        MPI_Comm_dup(WORLD, &comm);
        if (rank == 0) MPI_Send(&round, 1, MPI_INT, 1, 0, comm);
        if (rank == 1) {
            MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
            CHECK(value == round && nothing_waits(comm));
        }
        MPI_Comm_free(&comm);
    }
}

/* Its requests still end, and a communicator made meanwhile does not meet them. */
void freed_communicator(void) {
    for (int round = 0; round < 2 * COUNT(sizes); round++) {
        int bytes = sizes[round / 2], value;
        unsigned char *out = pattern(bytes, rank), *in = blank(bytes);
        MPI_Comm comm;
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Comm_split(WORLD, 0, -rank, &comm);
        MPI_Irecv(in, bytes, MPI_BYTE, MPI_ANY_SOURCE, 0, comm, &requests[0]);
        modes[round % 2].isend(out, bytes, MPI_BYTE, ranks - 1 - next, 0, comm, &requests[1]);
        MPI_Comm_free(&comm);
        MPI_Comm_dup(WORLD, &comm);
        MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &value, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, MPI_STATUS_IGNORE);
        MPI_Waitall(2, requests, statuses);
        CHECK(value == previous && describes(&statuses[0], ranks - 1 - previous, 0, bytes) && holds(in, bytes, previous));
        MPI_Comm_free(&comm);
        free(out);
        free(in);
    }
}

void greet_all(MPI_Comm comm) {
    static const int lengths[] = {4, 300001};
    int me, peers, inter;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_test_inter(comm, &inter);
    (inter ? MPI_Comm_remote_size : MPI_Comm_size)(comm, &peers);
    for (int tag = 0; tag < 3 * COUNT(lengths); tag++) {
        int bytes = lengths[tag / 3], seen = 0;
        unsigned char *out = pattern(bytes, me), *in = blank(bytes);
        MPI_Request *requests = (MPI_Request *)blank(peers * sizeof *requests);
        for (int to = 0; to < peers; to++) MPI_Isend(out, bytes, MPI_BYTE, to, tag, comm, &requests[to]);
        for (int i = 0; i < peers; i++) {
            MPI_Status probed = {.MPI_SOURCE = MPI_ANY_SOURCE}, status;
            MPI_Message message;
            if (tag % 3 == 1) MPI_Probe(MPI_ANY_SOURCE, tag, comm, &probed);
            if (tag % 3 == 2) {
                MPI_Mprobe(MPI_ANY_SOURCE, tag, comm, &message, &probed);
                MPI_Mrecv(in, bytes, MPI_BYTE, &message, &status);
            } else {
                MPI_Recv(in, bytes, MPI_BYTE, probed.MPI_SOURCE, tag, comm, &status);
            }
            CHECK(status.MPI_SOURCE >= 0 && status.MPI_SOURCE < peers && holds(in, bytes, status.MPI_SOURCE));
            CHECK(tag % 3 == 0 || describes(&probed, status.MPI_SOURCE, tag, bytes));
            seen |= 1 << status.MPI_SOURCE;
        }
        CHECK(seen == (1 << peers) - 1);
        MPI_Waitall(peers, requests, MPI_STATUSES_IGNORE);
        free(requests);
        free(out);
        free(in);
    }
}

/* A status gives the sender's rank in the communicator, or in its remote group. */
void sources(void) {
    MPI_Comm rotated, half, between, merged;
    MPI_Comm_split(WORLD, 0, next, &rotated);
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    int other_leader = (ranks - 1) % 2 == rank % 2 ? ranks - 2 : ranks - 1;
    MPI_Intercomm_create(half, 0, WORLD, other_leader, 0, &between);
    MPI_Intercomm_merge(between, rank % 2 == 0, &merged);
    MPI_Comm comms[] = {rotated, half, between, merged};
    for (int i = 0; i < COUNT(comms); i++) {
        greet_all(comms[i]);
        MPI_Comm_free(&comms[i]);
    }
    greet_all(MPI_COMM_SELF);
}

/* For a job on one host. */
void shared_host(void) {
    MPI_Comm host;
    int size;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &size);
    CHECK(size == ranks);
    greet_all(host);
    MPI_Comm_free(&host);
}

/* With nothing posted, a message may be probed and received while it is still in shared memory. A
 * wildcard receive must take the one that the probe showed, though other ranks go on sending. */
void probed_stream(void) {
    enum { MESSAGES = 20000, TAGS = 5, LONGEST = 3000 };
    if (rank != 0) {
        for (int i = 0; i < MESSAGES; i++) send_pattern(0, i % TAGS, i % 100 ? i % 60 : LONGEST, i + rank);
        return;
    }
    unsigned char *data = blank(LONGEST);
    int *counts = (int *)blank(ranks * sizeof(int));
    for (int turn = 0; turn < MESSAGES * (ranks - 1); turn++) {
        MPI_Status probed, status;
        if (turn % 2) MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &probed);
        else for (int found = 0; !found;) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &probed);
        int from = probed.MPI_SOURCE, i = counts[from]++, bytes = i % 100 ? i % 60 : LONGEST;
        CHECK(describes(&probed, from, i % TAGS, bytes));
        MPI_Recv(data, LONGEST, MPI_BYTE, turn % 3 ? MPI_ANY_SOURCE : from, MPI_ANY_TAG, WORLD, &status);
        CHECK(describes(&status, from, i % TAGS, bytes) && holds(data, bytes, i + from));
    }
    free(counts);
    free(data);
}
