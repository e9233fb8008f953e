/* Latency, message rate, put rate and the steps of jobs, between two MPI ranks. timing.h describes the arguments. */
#include <mpi.h>

#include "timing.h"

#include "steps.h"

enum { DATA, REPLY };

static MPI_Win exposed;

static long leaders(long number) {
    MPI_Bcast(&number, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    return number;
}

/* Rank 0 leads, so `leads` is also the other rank. */
static void pass(int sending, void *data, size_t size, int tag) {
    if (sending)
        MPI_Send(data, size, MPI_BYTE, leads, tag, MPI_COMM_WORLD);
    else
        MPI_Recv(data, size, MPI_BYTE, leads, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ping_pong(struct shape shape) {
    pass(leads, memory, shape.size, DATA);
    pass(!leads, memory, shape.size, DATA);
}

static void stream(struct shape shape) {
    static MPI_Request requests[WIDEST];
    static MPI_Status statuses[WIDEST];
    char *message = memory, reply = 0;
    for (MPI_Request *request = requests; request < requests + shape.window; request++, message += shape.size) {
        if (leads)
            MPI_Isend(message, shape.size, MPI_BYTE, leads, DATA, MPI_COMM_WORLD, request);
        else
            MPI_Irecv(message, shape.size, MPI_BYTE, leads, DATA, MPI_COMM_WORLD, request);
    }
    MPI_Waitall(shape.window, requests, statuses);
    pass(!leads, &reply, 1, REPLY);
}

static void puts_then_fence(struct shape shape) {
    for (size_t at = 0; leads && at < shape.window * shape.size; at += shape.size)
        MPI_Put(memory + at, shape.size, MPI_BYTE, 1, at, shape.size, MPI_BYTE, exposed);
    MPI_Win_fence(0, exposed);
}

static void time_puts(double budget) {
    struct shape shape = {8, WIDEST};
    MPI_Win_create(memory + 4096, shape.size * shape.window, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed);
    MPI_Win_fence(0, exposed);
    print_figure("put-rate", shape.size, shape.window / typical_round(puts_then_fence, shape, budget));
    MPI_Win_free(&exposed);
}

int main(int argc, char **argv) {
    int rank;
    if (argc < 2) return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    leads = rank == 0;
    memset(memory, 1, sizeof memory);
    sweep(argv + 1, ping_pong, stream);
    double budget = budget_of(argv[1]);
    if (!getenv("NO_STEPS")) time_steps(budget);
    if (!getenv("NO_PUTS")) time_puts(budget), time_tiles(budget);
    MPI_Finalize();
}
