/* One-sided calls that MPICH passes too. Windows come from MPI_Win_create, because on one host those of
 * MPI_Win_allocate are mapped into every rank and use no transport. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static const int sizes[] = SIZES;
enum { OFFSET = 5, ROUNDS = 50, ELEMENTS = 1000 };

static MPI_Win expose(void *memory, size_t bytes, int unit) {
    MPI_Win window;
    MPI_Win_create(memory, bytes, unit, MPI_INFO_NULL, WORLD, &window);
    return window;
}

void fence(void) {
    unsigned char *exposed = blank(OFFSET + LARGEST);
    MPI_Win window = expose(exposed, OFFSET + LARGEST, 1);
    for (int i = 0; i < COUNT(sizes); i++) {
        int bytes = sizes[i];
        unsigned char *out = pattern(bytes, rank + i), *in = blank(bytes);
        MPI_Win_fence(0, window);
        MPI_Put(out, bytes, MPI_BYTE, next, OFFSET, bytes, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(exposed + OFFSET, bytes, previous + i) && !exposed[OFFSET - 1] && !exposed[OFFSET + bytes]);
        MPI_Get(in, bytes, MPI_BYTE, next, OFFSET, bytes, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(in, bytes, rank + i));
        free(out);
        free(in);
    }
    MPI_Win_free(&window);
    free(exposed);
}

/* After a flush the data must be at the target, which learns of it by another route. */
static void put_flush_and_tell(MPI_Win window, MPI_Aint there, const unsigned char *here, int bytes, int seed) {
    unsigned char *out = pattern(bytes, rank + seed);
    MPI_Win_lock_all(0, window);
    MPI_Put(out, bytes, MPI_BYTE, next, there, bytes, MPI_BYTE, window);
    MPI_Win_flush(next, window);
    MPI_Barrier(WORLD);
    MPI_Win_sync(window);
    CHECK(holds(here, bytes, previous + seed));
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);
    free(out);
}

void lock(void) {
    unsigned char *exposed = blank(LARGEST);
    MPI_Win window = expose(exposed, LARGEST, 1);
    /* An increment made of a get and a put loses counts unless the lock excludes. */
    for (int round = 0; round < ROUNDS; round++) {
        int64_t value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || *(int64_t *)exposed == ROUNDS * ranks);
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT(sizes); i++) put_flush_and_tell(window, 0, exposed, sizes[i], i);
    MPI_Win_free(&window);
    free(exposed);
}

static void accumulate(int under_fence) {
    double *sums = (double *)blank(ELEMENTS * sizeof *sums), terms[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++) terms[i] = i + 0.5;
    MPI_Win window = expose(sums, ELEMENTS * sizeof *sums, sizeof *sums);
    under_fence ? MPI_Win_fence(0, window) : MPI_Win_lock_all(0, window);
    for (int target = 0; target < ranks; target++) {
        MPI_Accumulate(terms, ELEMENTS, MPI_DOUBLE, target, 0, ELEMENTS, MPI_DOUBLE, MPI_SUM, window);
        MPI_Accumulate(terms, 1, MPI_DOUBLE, target, 0, 1, MPI_DOUBLE, MPI_SUM, window);
    }
    under_fence ? MPI_Win_fence(0, window) : MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    for (int i = 0; i < ELEMENTS; i++) CHECK(sums[i] == terms[i] * ranks * (i ? 1 : 2));
    free(sums);
}

/* Every ticket that rank 0's counter hands out must go to exactly one rank. */
static void take_tickets(int under_fence) {
    int64_t *counter = (int64_t *)blank(sizeof *counter), one = 1, tickets[ROUNDS];
    MPI_Win window = expose(counter, sizeof *counter, sizeof *counter);
    under_fence ? MPI_Win_fence(0, window) : MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    for (int i = 0; i < ROUNDS; i++) MPI_Fetch_and_op(&one, &tickets[i], MPI_INT64_T, 0, 0, MPI_SUM, window);
    under_fence ? MPI_Win_fence(0, window) : MPI_Win_unlock(0, window);
    MPI_Win_free(&window);

    int *taken = (int *)blank(ROUNDS * ranks * sizeof *taken);
    for (int i = 0; i < ROUNDS; i++) {
        CHECK(tickets[i] >= (i ? tickets[i - 1] : 0) && tickets[i] < ROUNDS * ranks);
        taken[tickets[i]]++;
    }
    MPI_Allreduce(MPI_IN_PLACE, taken, ROUNDS * ranks, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < ROUNDS * ranks; i++) CHECK(taken[i] == 1);
    free(taken);
    free(counter);
}

static void elect_one(void) {
    int32_t *winner = (int32_t *)blank(sizeof *winner), nobody = 0, me = rank + 1, before;
    MPI_Win window = expose(winner, sizeof *winner, sizeof *winner);
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    MPI_Compare_and_swap(&me, &nobody, &before, MPI_INT32_T, 1, 0, window);
    MPI_Win_unlock(1, window);
    MPI_Win_free(&window);
    MPI_Bcast(winner, 1, MPI_INT32_T, 1, WORLD);
    CHECK(*winner != nobody && before == (*winner == me ? nobody : *winner));
    free(winner);
}

/* MPI's own local reduction gives the expected bytes. */
static void apply_each_operation(void) {
    enum { FEW = 3, ROOM = 64 };
    const MPI_Op operations[] = {MPI_MAX, MPI_MIN, MPI_SUM,  MPI_PROD, MPI_BAND,
                                 MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR,  MPI_LXOR};
    const MPI_Datatype types[] = {MPI_UINT8_T, MPI_INT16_T, MPI_INT32_T, MPI_INT64_T};
    unsigned char *exposed = blank(ROOM);
    MPI_Win window = expose(exposed, ROOM, 1);
    for (int i = 0; i < COUNT(operations) * COUNT(types); i++) {
        MPI_Op operation = operations[i / COUNT(types)];
        MPI_Datatype type = types[i % COUNT(types)];
        int64_t operands[FEW], expected[ROOM / 8], before;
        int size = 1 << i % COUNT(types);
        fill(exposed, ROOM, i);
        fill((unsigned char *)expected, ROOM, i);
        fill((unsigned char *)operands, sizeof operands, 100 + i);
        MPI_Win_fence(0, window);
        MPI_Fetch_and_op(operands, &before, type, next, 0, operation, window);
        MPI_Accumulate(operands, FEW, type, next, size, FEW, type, operation, window);
        MPI_Win_fence(0, window);
        MPI_Reduce_local(operands, expected, 1, type, operation);
        MPI_Reduce_local(operands, (char *)expected + size, FEW, type, operation);
        CHECK(holds((unsigned char *)&before, size, i) && !memcmp(exposed, expected, ROOM));
    }
    MPI_Win_free(&window);
    free(exposed);
}

void atomics(void) {
    for (int under_fence = 0; under_fence < 2; under_fence++) {
        accumulate(under_fence);
        take_tickets(under_fence);
    }
    elect_one();
    apply_each_operation();
}

/* The other kinds of window must still work under the settings that select spinwire. */
void windows(void) {
    enum { BYTES = 70000 };
    unsigned char *memory;
    MPI_Win window;
    MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    put_flush_and_tell(window, 0, memory, BYTES, 1);
    MPI_Win_free(&window);

    MPI_Comm host;
    MPI_Aint size;
    int unit;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Win_allocate_shared(BYTES, 1, MPI_INFO_NULL, host, &memory, &window);
    fill(memory, BYTES, 3);
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, 0, &size, &unit, &memory);
    CHECK(holds(memory, BYTES, 3));
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

void dynamic(void) {
    enum { BYTES = 70000 };
    MPI_Win window;
    MPI_Aint here, there;
    unsigned char *memory = blank(BYTES);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, memory, BYTES);
    MPI_Get_address(memory, &here);
    MPI_Sendrecv(&here, 1, MPI_AINT, previous, 0, &there, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    put_flush_and_tell(window, there, memory, BYTES, 2);
    MPI_Win_detach(window, memory);
    MPI_Win_free(&window);
    free(memory);
}
