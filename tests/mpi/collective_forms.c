/* Every collective in every form: blocking or not, in place or not, with blocks that vary, and with
 * datatypes that differ between ranks. */
#include <complex.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

enum { MOST_RANKS = 32, UNTOUCHED = -7 };

/* The form of the calls that follow. */
static struct {
    MPI_Comm comm;
    int me, size, root, count, blocks, in_place, varies, gaps;
} form;

static MPI_Request request;
#define CALL(blocking, nonblocking, ...) \
    (form.blocks ? MPI_##blocking(__VA_ARGS__, form.comm) \
                 : (MPI_##nonblocking(__VA_ARGS__, form.comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE)))

/* Blocks of ints. Those that vary lie backwards and apart, on both sides of the address that MPI gets. */
typedef struct {
    int *memory, *start, len, stride, counts[MOST_RANKS], places[MOST_RANKS];
    MPI_Datatype type;
} side_t;

static int value(int from, int to, int at) { return ((from * MOST_RANKS + to) << 16) + at + form.count; }
static int count_of(int seed) { return form.varies ? seed % 3 * form.count : form.count; }

static side_t make_side(int blocks, int first_seed, int has_gaps) {
    side_t side = {.stride = has_gaps ? 2 : 1};
    int room = form.varies && blocks > 1 ? 2 * form.count + 1 : count_of(first_seed);
    int before = form.varies ? blocks / 2 * room : 0;
    for (int i = 0; i < blocks; i++) {
        side.counts[i] = count_of(first_seed + i);
        side.places[i] = (form.varies ? blocks - 1 - i : i) * room - before;
    }
    side.len = blocks * room * side.stride;
    side.memory = malloc((side.len + 1) * sizeof(int));
    for (int i = 0; i < side.len; i++) side.memory[i] = UNTOUCHED;
    side.start = side.memory + before * side.stride;
    MPI_Type_create_resized(MPI_INT, 0, side.stride * sizeof(int), &side.type);
    MPI_Type_commit(&side.type);
    return side;
}

static int *element(side_t *side, int block, int at) { return side->start + (side->places[block] + at) * side->stride; }

static void put(side_t *side, int block, int from, int to) {
    for (int at = 0; at < side->counts[block]; at++) *element(side, block, at) = value(from, to, at);
}

/* Checks a block, and wipes it. */
static void take(side_t *side, int block, int from, int to) {
    for (int at = 0; at < side->counts[block]; at++) {
        CHECK(*element(side, block, at) == value(from, to, at));
        *element(side, block, at) = UNTOUCHED;
    }
}

/* All its blocks have been taken, so whatever else it holds was written out of place. */
static void free_side(side_t *side) {
    for (int i = 0; i < side->len; i++) CHECK(side->memory[i] == UNTOUCHED);
    MPI_Type_free(&side->type);
    free(side->memory);
}

static int gaps_in(int side) { return form.gaps && (form.me + side) % 3; }

#define ONE(side) side.start, side.counts[0], side.type
#define VARIED(side) side.start, side.counts, side.places, side.type
/* What a rank gives for arguments that it does not use. */
#define UNLESS(unused, stand_in, side) (unused) ? stand_in : side.start, (unused) ? -1 : side.counts[0], (unused) ? MPI_DATATYPE_NULL : side.type

static void broadcast(void) {
    side_t side = make_side(1, 1, gaps_in(0));
    if (form.me == form.root) put(&side, 0, form.root, 0);
    CALL(Bcast, Ibcast, ONE(side), form.root);
    take(&side, 0, form.root, 0);
    free_side(&side);
}

static void gather(int everywhere) {
    int receives = everywhere || form.me == form.root, in_place = form.in_place && receives;
    side_t own = make_side(1, form.me, gaps_in(0)), all = make_side(form.size, 0, gaps_in(1));
    put(in_place ? &all : &own, in_place ? form.me : 0, form.me, 0);
#define SENT UNLESS(in_place, MPI_IN_PLACE, own)
    if (everywhere && form.varies) CALL(Allgatherv, Iallgatherv, SENT, VARIED(all));
    else if (everywhere) CALL(Allgather, Iallgather, SENT, ONE(all));
    else if (form.varies && receives) CALL(Gatherv, Igatherv, SENT, VARIED(all), form.root);
    else if (form.varies) CALL(Gatherv, Igatherv, SENT, NULL, NULL, NULL, MPI_DATATYPE_NULL, form.root);
    else CALL(Gather, Igather, SENT, UNLESS(!receives, NULL, all), form.root);
    if (!in_place) take(&own, 0, form.me, 0);
    for (int from = 0; receives && from < form.size; from++) take(&all, from, from, 0);
    free_side(&own), free_side(&all);
}

static void scatter(void) {
    int sends = form.me == form.root, in_place = form.in_place && sends;
    side_t all = make_side(form.size, 0, gaps_in(0)), own = make_side(1, form.me, gaps_in(1));
    for (int to = 0; sends && to < form.size; to++) put(&all, to, form.root, to);
#define RECEIVED UNLESS(in_place, MPI_IN_PLACE, own)
    if (form.varies && sends) CALL(Scatterv, Iscatterv, VARIED(all), RECEIVED, form.root);
    else if (form.varies) CALL(Scatterv, Iscatterv, NULL, NULL, NULL, MPI_DATATYPE_NULL, RECEIVED, form.root);
    else CALL(Scatter, Iscatter, UNLESS(!sends, NULL, all), RECEIVED, form.root);
    if (!in_place) take(&own, 0, form.root, form.me);
    for (int to = 0; sends && to < form.size; to++) take(&all, to, form.root, to);
    free_side(&own), free_side(&all);
}

static void all_to_all(void) {
    side_t out = make_side(form.size, form.me, gaps_in(0)), in = make_side(form.size, form.me, gaps_in(1));
    for (int to = 0; to < form.size; to++) put(form.in_place ? &in : &out, to, form.me, to);
    if (!form.varies) CALL(Alltoall, Ialltoall, UNLESS(form.in_place, MPI_IN_PLACE, out), ONE(in));
    else if (form.in_place) CALL(Alltoallv, Ialltoallv, MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, VARIED(in));
    else CALL(Alltoallv, Ialltoallv, VARIED(out), VARIED(in));
    for (int other = 0; other < form.size; other++) {
        take(&in, other, other, form.me);
        if (!form.in_place) take(&out, other, form.me, other);
    }
    free_side(&out), free_side(&in);
}

static void add(void *from, void *to, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (int i = 0; i < *count; i++) ((int *)to)[i] += ((int *)from)[i];
}

/* With `gaps` it uses an operation of its own, which is left to the module beneath. */
static void reductions(void) {
    enum { REDUCE, ALLREDUCE, REDUCE_SCATTER };
    MPI_Op op = MPI_SUM;
    if (form.gaps) MPI_Op_create(add, 1, &op);
    int counts[MOST_RANKS], total = 0, first = 0;
    for (int i = 0; i < form.size; total += counts[i++]) counts[i] = count_of(i + 1), first = i == form.me ? total : first;
    for (int kind = REDUCE; kind <= REDUCE_SCATTER; kind++) {
        int receives = kind != REDUCE || form.me == form.root, in_place = form.in_place && receives;
        int *out = (int *)blank(total * sizeof *out), *in = (int *)blank(total * sizeof *in);
        for (int at = 0; at < total; at++) (in_place ? in : out)[at] = value(form.me, 0, at);
        void *from = in_place ? MPI_IN_PLACE : out;
        if (kind == REDUCE) CALL(Reduce, Ireduce, from, receives ? in : NULL, total, MPI_INT, op, form.root);
        else if (kind == ALLREDUCE) CALL(Allreduce, Iallreduce, from, in, total, MPI_INT, op);
        else if (form.varies) CALL(Reduce_scatter, Ireduce_scatter, from, in, counts, MPI_INT, op);
        else CALL(Reduce_scatter_block, Ireduce_scatter_block, from, in, form.count, MPI_INT, op);
        for (int at = 0; receives && at < (kind == REDUCE_SCATTER ? counts[form.me] : total); at++) {
            int place = at + (kind == REDUCE_SCATTER ? first : 0);
            CHECK(in[at] == form.size * value(0, 0, place) + (value(1, 0, 0) - value(0, 0, 0)) * form.size * (form.size - 1) / 2);
        }
        free(out), free(in);
    }
    if (form.gaps) MPI_Op_free(&op);
}

static void every_form(MPI_Comm comm, int count) {
    form.comm = comm, form.count = count;
    MPI_Comm_rank(comm, &form.me);
    MPI_Comm_size(comm, &form.size);
    CHECK(form.size <= MOST_RANKS);
    for (int bits = 0; bits < 16; bits++) {
        form.blocks = bits & 1, form.in_place = bits & 2, form.varies = bits & 4, form.gaps = bits & 8;
        form.root = (bits / 2 + count) % form.size;
        broadcast(), gather(0), gather(1), scatter(), all_to_all(), reductions();
    }
}

void collective_forms(void) {
    static const int counts[] = {3, 0, 1, 700, 30000};
    MPI_Comm part;
    MPI_Comm_split(WORLD, rank == 1, -rank, &part);
    for (int i = 0; i < COUNT(counts); i++) every_form(WORLD, counts[i]);
    every_form(part, 5);
    MPI_Comm_free(&part);
}

/* Open MPI itself drops the call on the ranks that give a count of zero, and not on the others. */
void empty_collectives(void) {
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    int none[1], count = rank % 2, sum = 1;
    MPI_Datatype type = count ? empty : MPI_INT;
    MPI_Bcast(none, count, type, 0, WORLD);
    MPI_Allgather(&sum, count, type, none, count, type, WORLD);
    MPI_Alltoall(&sum, count, type, none, count, type, WORLD);
    MPI_Gather(&sum, count, type, none, count, type, 1, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(sum == ranks);
    MPI_Type_free(&empty);
}

#define REDUCES(c_type, type, op, own, expected) do {             \
        c_type got = own;                                         \
        MPI_Allreduce(MPI_IN_PLACE, &got, 1, type, op, WORLD);    \
        CHECK(got == (c_type)(expected));                         \
    } while (0)

void reduction_types(void) {
    REDUCES(signed char, MPI_SIGNED_CHAR, MPI_MIN, -rank, 1 - ranks);
    REDUCES(unsigned short, MPI_UNSIGNED_SHORT, MPI_MAX, -rank, -1);
    REDUCES(unsigned long, MPI_UNSIGNED_LONG, MPI_MAX, -rank, -1);
    REDUCES(long, MPI_LONG, MPI_MAX, -rank, 0);
    REDUCES(int, MPI_INT, MPI_PROD, 2, 1 << ranks);
    REDUCES(int, MPI_INT, MPI_LXOR, 4, ranks % 2);
    REDUCES(int, MPI_INT, MPI_LAND, 1 << rank, 1);
    REDUCES(unsigned, MPI_UNSIGNED, MPI_BAND, ~(1u << rank), ~0u << ranks);
    REDUCES(unsigned, MPI_UNSIGNED, MPI_BXOR, 3u << rank, 1 + (1u << ranks));
    REDUCES(unsigned char, MPI_BYTE, MPI_BOR, rank ? 1 : 6, 7);
    REDUCES(_Bool, MPI_C_BOOL, MPI_LOR, rank == 1, 1);
    REDUCES(float, MPI_FLOAT, MPI_MIN, 0.5 - rank, 1.5 - ranks);
    REDUCES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_SUM, 1 + 2 * I, ranks * (1 + 2 * I));
    /* These are left to the module beneath. */
    REDUCES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, rank < 2 ? I : 1, -1);
    REDUCES(long double, MPI_LONG_DOUBLE, MPI_SUM, 1, ranks);
    struct { double value; int rank; } best = {rank == 1, rank};
    MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    CHECK(best.value == 1 && best.rank == 1);
}

/* Many are open on two communicators, which the ranks start in different orders and free at once. They
 * end while their ranks are in other calls. */
void open_collectives(void) {
    enum { EACH = 40, LONGEST = 20000 };
    MPI_Comm comms[2], later;
    MPI_Request requests[2][EACH], duplicate;
    MPI_Datatype evens = even_bytes(LONGEST);
    unsigned char *spread[2];
    long *sums[2][EACH];
    for (int i = 0; i < 2; i++) MPI_Comm_dup(WORLD, &comms[i]);
    MPI_Comm_idup(WORLD, &later, &duplicate);
    for (int i = 0; i < 2; i++) {
        int which = (i + rank) % 2;
        for (int k = 1; k < EACH; k++) {
            int count = k % 2 ? 1 : LONGEST;
            sums[which][k] = (long *)blank(count * sizeof(long));
            sums[which][k][0] = which * EACH + k;
            MPI_Iallreduce(MPI_IN_PLACE, sums[which][k], count, MPI_LONG, MPI_SUM, comms[which], &requests[which][k]);
        }
        spread[which] = blank(2 * LONGEST);
        if (rank == which) fill_even(spread[which], LONGEST, which);
        MPI_Ibcast(spread[which], 1, evens, which, comms[which], &requests[which][0]);
    }
    MPI_Type_free(&evens);
    for (int i = 0; i < 2; i++) MPI_Comm_free(&comms[i]);
    MPI_Barrier(WORLD);
    if (rank == 0) hear(1);
    for (int which = 0; which < 2; which++) {
        for (int k = EACH; k--;) MPI_Wait(&requests[which][k], MPI_STATUS_IGNORE);
        for (int k = 1; k < EACH; free(sums[which][k++])) CHECK(sums[which][k][0] == ranks * (which * EACH + k));
        CHECK(holds_even(spread[which], LONGEST, which));
        free(spread[which]);
    }
    if (rank == 1) tell(0);
    MPI_Wait(&duplicate, MPI_STATUS_IGNORE);
    MPI_Barrier(later);
    MPI_Comm_free(&later);
}

static MPI_Comm own_comms[THREADS];

static void reduce_on_own(int thread) {
    for (int round = 0; round < 60; round++) {
        int count = round % 10 ? 1 : 30000, *sum = (int *)blank(count * sizeof *sum);
        MPI_Request request;
        sum[count - 1] = thread + round;
        if (round % 3) MPI_Allreduce(MPI_IN_PLACE, sum, count, MPI_INT, MPI_SUM, own_comms[thread]);
        else MPI_Iallreduce(MPI_IN_PLACE, sum, count, MPI_INT, MPI_SUM, own_comms[thread], &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum[count - 1] == ranks * (thread + round));
        free(sum);
    }
}

void thread_collectives(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &own_comms[i]);
    in_threads(reduce_on_own);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&own_comms[i]);
}

/* A root's table that cannot be written, and counts that are gone before their call has ended. */
void untouched_arguments(void) {
    static const int table[MOST_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    int own = -1, counts[MOST_RANKS], places[MOST_RANKS], all[2 * MOST_RANKS];
    MPI_Scatter(table, 1, MPI_INT, rank ? &own : MPI_IN_PLACE, 1, MPI_INT, 0, WORLD);
    CHECK(own == (rank ? table[rank] : -1));
    MPI_Datatype spaced;
    MPI_Request request;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    for (int i = 0; i < ranks; i++) counts[i] = 1, places[i] = i;
    MPI_Iallgatherv(&rank, 1, MPI_INT, all, counts, places, spaced, WORLD, &request);
    memset(counts, 0, sizeof counts);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < ranks; i++) CHECK(all[2 * i] == i);
    MPI_Type_free(&spaced);
}

/* The second communicator has the first's index and ranks, and must not hear of its failure. */
void failure_freed(void) {
    for (int is_wrong = 1; is_wrong >= 0; is_wrong--) {
        MPI_Comm comm;
        int ones[2] = {1, 1};
        MPI_Comm_dup(WORLD, &comm);
        MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
        int error = MPI_Allreduce(MPI_IN_PLACE, ones, 1 + (is_wrong && rank), MPI_INT, MPI_SUM, comm);
        CHECK(is_wrong ? error : !error && ones[0] == ranks);
        MPI_Comm_free(&comm);
    }
}
