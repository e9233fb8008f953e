/* MPI programs that hang, each in its own way, and some that do not. Each rank notes its process id in
 * the file `pids` just before it gets stuck. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 20 };
#define WORLD MPI_COMM_WORLD

static int rank, size;
static char data[LARGE] = "a secret payload";

static void ready(void) {
    FILE *file = fopen("pids", "a");
    fprintf(file, "%d\n", getpid());
    fclose(file);
}

static void receive(int from, int tag, MPI_Comm comm) { MPI_Recv(data, LARGE, MPI_BYTE, from, tag, comm, MPI_STATUS_IGNORE); }

static void compute(double seconds) {
    for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end;) continue;
}

/* The receive from any source must not hide which request rank 2 waits for. */
static void cycle(void) {
    MPI_Request requests[2];
    ready();
    if (rank == 0) receive(1, 7, WORLD);
    if (rank == 1) MPI_Send(data, LARGE, MPI_BYTE, 2, 8, WORLD);
    if (rank != 2) return;
    MPI_Irecv(data, 1, MPI_BYTE, MPI_ANY_SOURCE, 100, MPI_COMM_SELF, &requests[0]);
    MPI_Issend(data, 1, MPI_BYTE, 0, 9, WORLD, &requests[1]);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
}

/* Rank 0 sends one message to each of the others, and finalizes. */
static void near_misses(void) {
    MPI_Comm other;
    MPI_Comm_split(WORLD, 0, -rank, &other);
    MPI_Comm_set_name(other, "halo\033[2J<b>");
    for (int to = 1; to < size && rank == 0; to++) MPI_Send(data, 16, MPI_BYTE, to, 42, WORLD);
    ready();
    if (rank == 1) MPI_Probe(0, 43, WORLD, MPI_STATUS_IGNORE);
    if (rank == 2) receive(size - 1, 42, other);
    if (rank == 3) receive(1, 42, WORLD);
}

static void absent(void) {
    MPI_Barrier(WORLD);
    ready();
    if (rank == 2) receive(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, data, 2, MPI_INT, MPI_SUM, WORLD);
}

/* Each waits for the other to be the root. */
static void mismatch(void) {
    MPI_Barrier(WORLD);
    ready();
    MPI_Bcast(data, 4, MPI_BYTE, 1 - rank, WORLD);
}

static void lock(void) {
    MPI_Win window;
    MPI_Win_create(data, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_name(window, "grid");
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 2, 0, window);
    MPI_Barrier(WORLD);
    ready();
    if (rank == 0) MPI_Win_lock(MPI_LOCK_SHARED, 2, 0, window);
    MPI_Barrier(WORLD);
}

static void last_rank_does(void (*instead)(void)) {
    MPI_Barrier(WORLD);
    ready();
    if (rank == size - 1) instead();
    MPI_Barrier(WORLD);
}

static void work(void) { compute(60); }
static void stop(void) { raise(SIGSTOP); }
static void computing(void) { last_rank_does(work); }
static void stopped(void) { last_rank_does(stop); }

/* The last rank sleeps until it is killed, and has no link that could show its death. */
static void gone(void) {
    ready();
    if (rank == size - 1) pause();
    receive(MPI_ANY_SOURCE, 0, WORLD);
}

/* Two ranks talk until the file `done` appears, and then each waits for the other. After an error they sleep. */
static void outage(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int goes_on = 1, round = 0; goes_on; round++, usleep(10000)) {
        int ours = access("done", F_OK), theirs;
        if (MPI_Sendrecv(&ours, 1, MPI_INT, 1 - rank, 0, &theirs, 1, MPI_INT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE)) pause();
        goes_on = ours && theirs;
        if (round == 0) ready();
    }
    receive(1 - rank, 7, WORLD);
}

/* Rank 1 is late for a message to rank 0, and then for a barrier. Rank 0's receive from rank 2 holds up nothing. */
static void lopsided(void) {
    MPI_Request request;
    if (rank == 0) MPI_Irecv(data, 1, MPI_BYTE, 2, 9, WORLD, &request);
    for (int round = 0; round < 300; round++) {
        if (rank == 1) usleep(100000), MPI_Send(data, 1, MPI_BYTE, 0, 0, WORLD), usleep(100000);
        if (rank == 0) receive(1, 0, WORLD);
        MPI_Barrier(WORLD);
        if (round == 0) ready();
    }
}

/* Messages go round the ring until the file `done` appears. Rank 0 computes between them. */
static void moving(void) {
    ready();
    for (int goes_on = 1, round = 0; goes_on; round++) {
        int len = round % 2 ? 24 : LARGE;
        if (rank == 0) compute(0.02), goes_on = access("done", F_OK);
        MPI_Sendrecv_replace(data, len, MPI_BYTE, (rank + 1) % size, 0, (rank + size - 1) % size, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, WORLD);
    }
}

/* Each has posted a receive from the other, and tests it between pieces of work. */
static void overlapping(void) {
    MPI_Request request;
    MPI_Irecv(data, 1, MPI_BYTE, 1 - rank, 0, WORLD, &request);
    ready();
    for (int step = 0, done; step < 200000; step++) compute(300e-6), MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
#define CASE(name) if (!strcmp(words[1], #name)) name()
    CASE(cycle); CASE(near_misses); CASE(absent); CASE(mismatch); CASE(lock);
    CASE(computing); CASE(stopped); CASE(moving); CASE(overlapping);
    CASE(gone); CASE(outage); CASE(lopsided);
    return MPI_Finalize();
}
