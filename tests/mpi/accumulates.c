/* The arithmetic of accumulates, checked against C's own, and their atomicity and order. */
#include <complex.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "windows.h"

enum { ITEMS = 67 };
static window_t it;

/* Every rank applies `operand` to all items of rank 0 at once, which must then be as if they took turns.
 * In the expressions, `a` is an item and `b` an operand, `i` their place and `r` the operand's rank. */
#define TRY(ctype, type, op, start, operand, result, equal)                                                     \
    do {                                                                                                        \
        ctype *items = (ctype *)it.memory, own[ITEMS], fetched[ITEMS];                                          \
        for (int i = 0, r = rank; i < ITEMS; i++) items[i] = (start), own[i] = (operand);                       \
        MPI_Win_fence(0, it.win);                                                                               \
        if (rank % 2) MPI_Accumulate(own, ITEMS, type, 0, at(&it, 0, 0), ITEMS, type, op, it.win);              \
        else MPI_Get_accumulate(own, ITEMS, type, fetched, ITEMS, type, 0, at(&it, 0, 0), ITEMS, type, op, it.win); \
        MPI_Win_fence(0, it.win);                                                                               \
        MPI_Get_accumulate(NULL, 0, type, fetched, ITEMS, type, 0, at(&it, 0, 0), ITEMS, type, MPI_NO_OP, it.win); \
        MPI_Win_fence(0, it.win);                                                                               \
        for (int i = 0; i < ITEMS; i++) {                                                                       \
            ctype a = (start), b;                                                                               \
            for (int r = 0; r < ranks; r++) b = (operand), a = (result);                                        \
            b = fetched[i];                                                                                     \
            CHECK(equal);                                                                                       \
        }                                                                                                       \
    } while (0)

/* Bits all over the word, so that sums wrap and signs matter. */
static uint64_t bits(int i, int r) { return (i + r) % 5 ? 0x9e3779b97f4a7c15u * (i * 17 + r + 2) : 0; }

#define INTEGER(ctype, type, op, result) TRY(ctype, type, op, (ctype)bits(i, -1), (ctype)bits(i, r), (ctype)(result), a == b)
#define INTEGERS(ctype, type)                                   \
    INTEGER(ctype, type, MPI_SUM, (uint64_t)a + (uint64_t)b);   \
    INTEGER(ctype, type, MPI_PROD, (uint64_t)a * (uint64_t)b);  \
    INTEGER(ctype, type, MPI_MIN, a < b ? a : b);               \
    INTEGER(ctype, type, MPI_MAX, a > b ? a : b);               \
    INTEGER(ctype, type, MPI_BAND, a & b);                      \
    INTEGER(ctype, type, MPI_BOR, a | b);                       \
    INTEGER(ctype, type, MPI_BXOR, a ^ b);                      \
    INTEGER(ctype, type, MPI_LAND, a && b);                     \
    INTEGER(ctype, type, MPI_LOR, a || b);                      \
    INTEGER(ctype, type, MPI_LXOR, !a != !b)

/* Small whole numbers, whose sums and products are exact in any order. */
#define REALS(ctype, type)                                                 \
    TRY(ctype, type, MPI_SUM, i, i - r, a + b, a == b);                    \
    TRY(ctype, type, MPI_PROD, i, (i + r) % 3 - 2, a * b, a == b);         \
    TRY(ctype, type, MPI_MIN, i % 7, (i + r) % 9, a < b ? a : b, a == b);  \
    TRY(ctype, type, MPI_MAX, i % 7, (i + r) % 9, a > b ? a : b, a == b);  \
    TRY(ctype, type, MPI_REPLACE, 1, i + 0 * r, b, a == b)

#define COMPLEXES(ctype, type)                                \
    TRY(ctype, type, MPI_SUM, i, r + i * I, a + b, a == b);   \
    TRY(ctype, type, MPI_PROD, i + I, 1 + (r % 2) * I, a * b, a == b)

#define PAIR(type, op, better)                                                                  \
    TRY(pair_t, type, op, ((pair_t){i % 3, 99}), ((pair_t){(i + r) % 4, r}),                    \
        a.value better b.value || (a.value == b.value && a.place < b.place) ? a : b,            \
        a.value == b.value && a.place == b.place)
#define PAIRS(ctype, type)                                  \
    do {                                                    \
        typedef struct { ctype value; int place; } pair_t;  \
        MPI_Datatype derived;                               \
        MPI_Type_contiguous(1, type, &derived);             \
        MPI_Type_commit(&derived);                          \
        PAIR(type, MPI_MAXLOC, >);                          \
        PAIR(derived, MPI_MINLOC, <);                       \
        MPI_Type_free(&derived);                            \
    } while (0)

static void arithmetic_in(int flavor) {
    it = open_window(flavor, ITEMS * 32, 1);
    INTEGERS(int8_t, MPI_INT8_T);
    INTEGERS(unsigned char, MPI_UNSIGNED_CHAR);
    INTEGERS(short, MPI_SHORT);
    INTEGERS(uint16_t, MPI_UINT16_T);
    INTEGERS(int, MPI_INT);
    INTEGERS(unsigned, MPI_UNSIGNED);
    INTEGERS(long, MPI_LONG);
    INTEGERS(unsigned long, MPI_UNSIGNED_LONG);
    INTEGERS(long long, MPI_LONG_LONG);
    INTEGER(MPI_Aint, MPI_AINT, MPI_MIN, a < b ? a : b);
    INTEGER(MPI_Offset, MPI_OFFSET, MPI_MIN, a < b ? a : b);
    INTEGER(MPI_Count, MPI_COUNT, MPI_MIN, a < b ? a : b);
    INTEGER(bool, MPI_C_BOOL, MPI_LXOR, a != b);
    REALS(float, MPI_FLOAT);
    REALS(double, MPI_DOUBLE);
    REALS(long double, MPI_LONG_DOUBLE);
    COMPLEXES(float complex, MPI_C_FLOAT_COMPLEX);
    COMPLEXES(double complex, MPI_C_DOUBLE_COMPLEX);
    COMPLEXES(long double complex, MPI_C_LONG_DOUBLE_COMPLEX);
    PAIRS(int, MPI_2INT);
    PAIRS(short, MPI_SHORT_INT);
    PAIRS(long, MPI_LONG_INT);
    PAIRS(float, MPI_FLOAT_INT);
    PAIRS(double, MPI_DOUBLE_INT);
    PAIRS(long double, MPI_LONG_DOUBLE_INT);
    close_window(&it);
}

void window_arithmetic(void) { in_each_flavor(arithmetic_in); }

/* All ranks, the target too, count at once in three ways, and each also checks the order of its own. */
static void contention_in(int flavor) {
    enum { ROUNDS = 100, BURST = 3000 };
    typedef struct { long double slow; double complex both; int64_t swapped, own[]; } words_t;
    it = open_window(flavor, sizeof(words_t) + ranks * sizeof(int64_t), 1);
    MPI_Win_lock_all(0, it.win);
    for (int round = 0; round < ROUNDS; round++) {
        double complex both;
        int64_t guess, seen = 0;
        MPI_Accumulate(&(long double){1}, 1, MPI_LONG_DOUBLE, 0, at(&it, 0, 0), 1, MPI_LONG_DOUBLE, MPI_SUM, it.win);
        MPI_Win_flush_local(0, it.win);
        double complex step = 1 + I;
        MPI_Fetch_and_op(&step, &both, MPI_C_DOUBLE_COMPLEX, 0, at(&it, 0, offsetof(words_t, both)), MPI_SUM, it.win);
        do {
            int64_t more = (guess = seen) + 1;
            MPI_Compare_and_swap(&more, &guess, &seen, MPI_INT64_T, 0, at(&it, 0, offsetof(words_t, swapped)), it.win);
            MPI_Win_flush(0, it.win);
        } while (seen != guess);
        CHECK(creal(both) == cimag(both));
    }
    static int64_t values[BURST], olds[BURST];
    MPI_Aint own = at(&it, 0, offsetof(words_t, own) + rank * sizeof(int64_t));
    for (int i = 0; i < BURST; i++) {
        values[i] = i + 1;
        if (i % 3) MPI_Fetch_and_op(&values[i], &olds[i], MPI_INT64_T, 0, own, MPI_REPLACE, it.win);
        else MPI_Accumulate(&values[i], 1, MPI_INT64_T, 0, own, 1, MPI_INT64_T, MPI_REPLACE, it.win);
    }
    MPI_Win_unlock_all(it.win);
    for (int i = 0; i < BURST; i++) CHECK(i % 3 == 0 || olds[i] == i);
    MPI_Barrier(WORLD);
    words_t *words = (words_t *)it.memory;
    int total = ROUNDS * ranks;
    CHECK(rank || (words->slow == total && words->both == total * (1 + I) && words->swapped == total));
    close_window(&it);
}

void window_contention(void) { in_each_flavor(contention_in); }

/* Many calls that share a result, operands for only part of a buffer, and a type of Fortran's. */
static void loose_ends_in(int flavor) {
    enum { CALLS = 2000 };
    int one = 1, ignored, both[2] = {0, -1};
    MPI_Datatype integer;
    MPI_Type_create_f90_integer(9, &integer);
    it = open_window(flavor, sizeof both, 1);
    MPI_Aint there = at(&it, next, 0);
    MPI_Win_fence(0, it.win);
    for (int i = 0; i < CALLS; i++) MPI_Fetch_and_op(&one, &ignored, MPI_INT, next, there, MPI_SUM, it.win);
    MPI_Get_accumulate(&one, 1, MPI_INT, both, 2, MPI_INT, next, there, 2, MPI_INT, MPI_SUM, it.win);
    MPI_Accumulate(&one, 1, integer, next, there, 1, integer, MPI_SUM, it.win);
    MPI_Win_fence(0, it.win);
    CHECK(both[0] == CALLS && both[1] == 0 && *(int *)it.memory == CALLS + 2);
    close_window(&it);
}

void window_loose_ends(void) { in_each_flavor(loose_ends_in); }
