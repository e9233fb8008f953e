/* The steps that real jobs are made of, between two ranks. Each prints "step-NAME 0 MICROSECONDS".
 *
 * The number of the step goes into its data, and each checks what it has received. */
enum { LONG_VECTOR = (4 << 20) / sizeof(double) };

static double *const sent = (double *)memory, *const received = (double *)memory + 2 * LONG_VECTOR;
static double number;
static MPI_Datatype column;
static MPI_Win tile;

static void require(double value, double right) {
    if (value == right) return;
    fprintf(stderr, "a step received %g, and not %g\n", value, right);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void write_number(double *to, int count) {
    while (count--) *to++ = number;
}

/* A cube of 16 points each way has 26 neighbours: across its faces, its edges and its corners. */
static void halo(void) {
    enum { SIDE = 16, FACE = SIDE * SIDE, NEIGHBOURS = 26 };
    static MPI_Request requests[2][NEIGHBOURS];
    static MPI_Status statuses[2 * NEIGHBOURS];
    int points[NEIGHBOURS];
    for (int n = 0; n < NEIGHBOURS; n++) {
        points[n] = n < 6 ? FACE : n < 6 + 12 ? SIDE : 1;
        MPI_Irecv(received + n * FACE, points[n], MPI_DOUBLE, leads, n, MPI_COMM_WORLD, &requests[0][n]);
    }
    for (int n = 0; n < NEIGHBOURS; n++) {
        write_number(sent + n * FACE, points[n]);
        MPI_Isend(sent + n * FACE, points[n], MPI_DOUBLE, leads, n, MPI_COMM_WORLD, &requests[1][n]);
    }
    MPI_Waitall(2 * NEIGHBOURS, (MPI_Request *)requests, statuses);
    for (int n = 0; n < NEIGHBOURS; n++) require(received[n * FACE], number);
}

enum { ROWS = 4096, COLUMNS = 8 };

static void strided(void) {
    sent[(ROWS - 1) * COLUMNS] = number;
    MPI_Sendrecv(sent, 1, column, leads, 0, received, 1, column, leads, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    require(received[(ROWS - 1) * COLUMNS], number);
}

static void sum(int count) {
    sent[count - 1] = number;
    MPI_Allreduce(sent, received, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    require(received[count - 1], 2 * number);
}

static void dot(void) { sum(1); }

static void gradient(void) { sum(LONG_VECTOR); }

/* As an FFT does, it writes what it sends, and reads each cache line that it gets. */
static void transpose(void) {
    enum { BLOCK = (128 << 10) / sizeof(double) };
    write_number(sent, 2 * BLOCK);
    MPI_Alltoall(sent, BLOCK, MPI_DOUBLE, received, BLOCK, MPI_DOUBLE, MPI_COMM_WORLD);
    double error = 0;
    for (int at = 0; at < 2 * BLOCK; at += 8) error += received[at] - number;
    require(error, 0);
}

/* A graph search knows neither who sends next nor how much. */
static void frontier(void) {
    enum { LONGEST = 8 };
    static MPI_Request requests[WIDEST];
    static MPI_Status statuses[WIDEST];
    for (int n = 0; n < WIDEST; n++) {
        sent[n * LONGEST] = number;
        MPI_Isend(sent + n * LONGEST, n % LONGEST + 1, MPI_DOUBLE, leads, 0, MPI_COMM_WORLD, &requests[n]);
    }
    for (int n = 0; n < WIDEST; n++) {
        MPI_Status next;
        int count;
        MPI_Probe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &next);
        MPI_Get_count(&next, MPI_DOUBLE, &count);
        MPI_Recv(received, count, MPI_DOUBLE, next.MPI_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(*received, number);
    }
    MPI_Waitall(WIDEST, requests, statuses);
}

/* The rank leaves its core free for 3 ms, as one does that waits for an accelerator. */
static void overlap(void) {
    static MPI_Request requests[2];
    static MPI_Status statuses[2];
    sent[LONG_VECTOR - 1] = number;
    MPI_Irecv(received, LONG_VECTOR, MPI_DOUBLE, leads, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(sent, LONG_VECTOR, MPI_DOUBLE, leads, 0, MPI_COMM_WORLD, &requests[1]);
    nanosleep(&(struct timespec){0, 3000000}, NULL);
    MPI_Waitall(2, requests, statuses);
    require(received[LONG_VECTOR - 1], number);
}

enum { TILE_ROWS = 32, TILE_WIDTH = 16, PITCH = 64 };

/* A task of Global Arrays draws a ticket, adds to each row of a tile, and reads one of them. */
static void tiles(void) {
    static const double ones[TILE_WIDTH] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    MPI_Fetch_and_op(ones, received, MPI_DOUBLE, leads, 0, MPI_SUM, tile);
    MPI_Win_flush(leads, tile);
    require(*received, number - 1);
    for (int row = 1; row <= TILE_ROWS; row++)
        MPI_Accumulate(ones, TILE_WIDTH, MPI_DOUBLE, leads, row * PITCH, TILE_WIDTH, MPI_DOUBLE, MPI_SUM, tile);
    MPI_Win_flush(leads, tile);
    MPI_Get(received, TILE_WIDTH, MPI_DOUBLE, leads, TILE_ROWS * PITCH, TILE_WIDTH, MPI_DOUBLE, tile);
    MPI_Win_flush(leads, tile);
    require(received[TILE_WIDTH - 1], number);
}

static void (*step)(void);

static void next_step(struct shape unused) { (void)unused, number++, step(); }

#define TIME_STEP(name) \
    (step = name, number = 0, print_figure("step-" #name, 0, typical_round(next_step, (struct shape){0}, budget)))

static void time_steps(double budget) {
    memset(memory, 0, 3 * LONG_VECTOR * sizeof(double));
    MPI_Type_vector(ROWS, 1, COLUMNS, MPI_DOUBLE, &column);
    MPI_Type_commit(&column);
    TIME_STEP(halo), TIME_STEP(strided), TIME_STEP(dot), TIME_STEP(gradient);
    TIME_STEP(transpose), TIME_STEP(frontier), TIME_STEP(overlap);
    MPI_Type_free(&column);
}

static void time_tiles(double budget) {
    static double cells[(TILE_ROWS + 1) * PITCH];
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, MPI_COMM_WORLD, &tile);
    MPI_Win_lock_all(0, tile);
    TIME_STEP(tiles);
    MPI_Win_unlock_all(tile);
    MPI_Win_free(&tile);
}
