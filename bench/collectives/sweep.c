/* sweep SECONDS SIZE,... COLLECTIVE...: prints "COLLECTIVE SIZE MICROSECONDS" for each of both.
 *
 * A size is the bytes of the vector, or of all of a rank's blocks. Calls follow each other in batches,
 * and the figure is the median batch. A batch ends with a barrier, or a root that starts last would find
 * the others' work done, and that work would be in nobody's time. Each batch checks the last element of
 * its last call. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define DOUBLES(buffer) buffer, block, MPI_DOUBLE
enum { BATCHES = 7, MOST_RANKS = 4096 };

static int rank, ranks, count, block, counts[MOST_RANKS], places[MOST_RANKS];
static double *out, *in;

static void barrier(void) { MPI_Barrier(WORLD); }
static void bcast(void) { MPI_Bcast(rank ? in : out, count, MPI_DOUBLE, 0, WORLD); }
static void reduce(void) { MPI_Reduce(out, in, count, MPI_DOUBLE, MPI_SUM, 0, WORLD); }
static void allreduce(void) { MPI_Allreduce(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD); }
static void gather(void) { MPI_Gather(DOUBLES(out), DOUBLES(in), 0, WORLD); }
static void scatter(void) { MPI_Scatter(DOUBLES(out), DOUBLES(in), 0, WORLD); }
static void allgather(void) { MPI_Allgather(DOUBLES(out), DOUBLES(in), WORLD); }
static void reduce_scatter(void) { MPI_Reduce_scatter_block(out, in, block, MPI_DOUBLE, MPI_SUM, WORLD); }
static void alltoall(void) { MPI_Alltoall(DOUBLES(out), DOUBLES(in), WORLD); }
static void gatherv(void) { MPI_Gatherv(DOUBLES(out), in, counts, places, MPI_DOUBLE, 0, WORLD); }
static void scatterv(void) { MPI_Scatterv(out, counts, places, MPI_DOUBLE, DOUBLES(in), 0, WORLD); }
static void allgatherv(void) { MPI_Allgatherv(DOUBLES(out), in, counts, places, MPI_DOUBLE, WORLD); }
static void alltoallv(void) { MPI_Alltoallv(out, counts, places, MPI_DOUBLE, in, counts, places, MPI_DOUBLE, WORLD); }

static void iallreduce(void) {
    MPI_Request request;
    MPI_Iallreduce(out, in, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Which ranks get a result, how long it is, and whether it is a sum. */
static const struct test {
    const char *name;
    void (*call)(void);
    enum { NONE, ROOT, OTHERS, ALL } on;
    enum { VECTOR, BLOCK, BLOCKS } result;
    int sums;
} tests[] = {
#define TEST(name, ...) {#name, name, __VA_ARGS__}
    TEST(barrier, NONE, VECTOR, 0),   TEST(bcast, OTHERS, VECTOR, 0),      TEST(reduce, ROOT, VECTOR, 1),
    TEST(allreduce, ALL, VECTOR, 1),  TEST(iallreduce, ALL, VECTOR, 1),    TEST(gather, ROOT, BLOCKS, 0),
    TEST(scatter, ALL, BLOCK, 0),     TEST(allgather, ALL, BLOCKS, 0),     TEST(reduce_scatter, ALL, BLOCK, 1),
    TEST(alltoall, ALL, BLOCKS, 0),   TEST(gatherv, ROOT, BLOCKS, 0),      TEST(scatterv, ALL, BLOCK, 0),
    TEST(allgatherv, ALL, BLOCKS, 0), TEST(alltoallv, ALL, BLOCKS, 0),
};

/* The seconds of one call. */
static double batch(const struct test *test, int calls) {
    double *last = in + (test->result == VECTOR ? count : test->result == BLOCK ? block : block * ranks) - 1;
    *last = 0;
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) test->call();
    MPI_Barrier(WORLD);
    double seconds = (MPI_Wtime() - start) / calls;
    if ((test->on == ALL || test->on == (rank ? OTHERS : ROOT)) && *last != (test->sums ? ranks : 1)) {
        fprintf(stderr, "%s gave rank %d a wrong answer\n", test->name, rank);
        MPI_Abort(WORLD, 1);
    }
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(const struct test *test, long size, double seconds) {
    count = (size + 7) / 8, block = (count + ranks - 1) / ranks;
    out = malloc(sizeof *out * block * ranks), in = malloc(sizeof *in * block * ranks);
    for (int i = 0; i < block * ranks; i++) out[i] = 1, in[i] = 2;
    for (int i = 0; i < ranks; i++) counts[i] = block, places[i] = i * block;
    int calls = 1;
    /* One long batch may only have been interrupted. */
    for (int long_enough = 0; long_enough < 3;)
        if (batch(test, calls) * calls < seconds / BATCHES / 2) calls *= 2, long_enough = 0;
        else long_enough++;
    double samples[BATCHES];
    for (int i = 0; i < BATCHES; i++) samples[i] = batch(test, calls);
    free(out), free(in);
    qsort(samples, BATCHES, sizeof *samples, ascending);
    return samples[BATCHES / 2];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc < 4 || ranks > MOST_RANKS) MPI_Abort(WORLD, 2);
    for (char **name = argv + 3; *name; name++)
        for (const struct test *test = tests; test < tests + sizeof tests / sizeof *tests; test++)
            for (char *sizes = argv[2]; *sizes && !strcmp(*name, test->name); sizes += *sizes == ',') {
                long size = strtol(sizes, &sizes, 10);
                double seconds = median(test, size, atof(argv[1]));
                if (!rank) printf("%s %ld %f\n", *name, size, seconds * 1e6);
                if (test->on == NONE) break;
            }
    MPI_Finalize();
}
