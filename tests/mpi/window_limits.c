/* How many windows and regions there may be, and what a wrong call does. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "windows.h"

/* More than a process may have descriptors by default. */
void many_windows(void) {
    enum { WINDOWS = 1100 };
    static MPI_Win windows[WINDOWS];
    static int cells[WINDOWS], values[WINDOWS];
    for (int i = 0; i < WINDOWS; i++) MPI_Win_create(&cells[i], sizeof(int), 1, MPI_INFO_NULL, WORLD, &windows[i]);
    for (int i = 0; i < WINDOWS; i++) {
        values[i] = i + rank;
        MPI_Win_lock(MPI_LOCK_SHARED, next, MPI_MODE_NOCHECK, windows[i]);
        MPI_Put(&values[i], 1, MPI_INT, next, 0, 1, MPI_INT, windows[i]);
    }
    for (int i = 0; i < WINDOWS; i++) MPI_Win_unlock(next, windows[i]);
    for (int i = 0; i < WINDOWS; i++) MPI_Win_free(&windows[i]);
    for (int i = 0; i < WINDOWS; i++) CHECK(cells[i] == i + previous);
}

/* Rank 0 reads regions that stay, while their owner attaches and detaches those between them. */
void many_regions(void) {
    enum { REGIONS = 4000 };
    static int64_t cells[REGIONS][4];
    MPI_Win win;
    MPI_Aint first;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    for (int i = 0; i < REGIONS; i++) cells[i][0] = i, MPI_Win_attach(win, cells[i], 8);
    MPI_Get_address(cells, &first);
    MPI_Bcast(&first, 1, MPI_AINT, 1, WORLD);
    for (int done = rank != 1; !done; MPI_Iprobe(0, GO, WORLD, &done, MPI_STATUS_IGNORE)) {
        for (int i = 0; i < 16; i++) MPI_Win_attach(win, &cells[i][2], 8);
        for (int i = 0; i < 16; i++) MPI_Win_detach(win, &cells[i][2]);
    }
    if (rank == 1) hear(0);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        for (int i = 0; i < REGIONS; i++) {
            MPI_Get(&cells[i][1], 1, MPI_INT64_T, 1, first + i * sizeof *cells, 1, MPI_INT64_T, win);
            if (i % 16 == 0) MPI_Win_flush(1, win);
        }
        MPI_Win_unlock(1, win);
        for (int i = 0; i < REGIONS; i++) CHECK(cells[i][1] == i);
        tell(1);
    }
    MPI_Win_free(&win);
}

static int either(int call, int flush) { return class_of(call ? call : flush); }

/* A wrong access changes nothing, and the window goes on working. */
static void errors_in(int flavor) {
    window_t it = open_window(flavor, 16, 1);
    int64_t words[2] = {1, 1}, old;
    /* Past the last rank's memory, even a shared window has none. */
    int last = ranks - 1, is_strict = flavor == CREATED || flavor == DYNAMIC;
    MPI_Aint there = at(&it, last, 0);
    MPI_Win_set_errhandler(it.win, MPI_ERRORS_RETURN);
    CHECK(!is_strict || class_of(MPI_Put(words, 8, MPI_BYTE, last, there, 8, MPI_BYTE, it.win)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_unlock(last, it.win)) == MPI_ERR_RMA_SYNC);
    CHECK(class_of(MPI_Win_complete(it.win)) == MPI_ERR_RMA_SYNC && class_of(MPI_Win_wait(it.win)) == MPI_ERR_RMA_SYNC);
    CHECK(flavor == DYNAMIC || class_of(MPI_Win_attach(it.win, words, 8)) == MPI_ERR_RMA_FLAVOR);
    CHECK(!MPI_Win_lock(MPI_LOCK_SHARED, last, 0, it.win));
    CHECK(class_of(MPI_Win_lock(MPI_LOCK_SHARED, last, 0, it.win)) == MPI_ERR_RMA_SYNC);
    CHECK(!is_strict || class_of(MPI_Win_fence(0, it.win)) == MPI_ERR_RMA_SYNC);
    int error = MPI_Put(words, 16, MPI_BYTE, last, there + 8, 16, MPI_BYTE, it.win);
    CHECK(either(error, MPI_Win_flush(last, it.win)) == MPI_ERR_RMA_RANGE);
    error = MPI_Get(words, 16, MPI_BYTE, last, there + 8, 16, MPI_BYTE, it.win);
    CHECK(either(error, MPI_Win_flush(last, it.win)) == MPI_ERR_RMA_RANGE);
    error = MPI_Fetch_and_op(words, &old, MPI_INT64_T, last, there + 16, MPI_SUM, it.win);
    CHECK(either(error, MPI_Win_flush(last, it.win)) == MPI_ERR_RMA_RANGE);
    CHECK(!MPI_Get(words, 16, MPI_BYTE, last, there, 16, MPI_BYTE, it.win) && !MPI_Win_unlock(last, it.win));
    CHECK(!words[0] && !words[1]);
    close_window(&it);
}

void window_errors(void) { in_each_flavor(errors_in); }

static int count_copy(MPI_Comm comm, int key, void *copies, void *in, void *out, int *copied) {
    (void)comm, (void)key, (void)in, (void)out;
    ++*(int *)copies;
    return *copied = 0;
}

/* Ranks with no memory, contiguous shared memory, and memory that is unmapped before its window is freed. */
void window_lives(void) {
    int key, copies = 0, unit, members, member;
    MPI_Comm host;
    MPI_Win win;
    MPI_Aint size;
    char *own, *first, *part;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &members);
    MPI_Comm_rank(host, &member);
    MPI_Comm_create_keyval(count_copy, MPI_COMM_NULL_DELETE_FN, &key, &copies);
    MPI_Comm_set_attr(host, key, NULL);
    MPI_Win_allocate_shared(3 * member, 1 + member, MPI_INFO_NULL, host, &own, &win);
    MPI_Comm_free(&host);
    MPI_Comm_free_keyval(&key);
    MPI_Win_shared_query(win, MPI_PROC_NULL, &size, &unit, &first);
    CHECK(!copies && size == (members > 1 ? 3 : 0));
    for (int other = 1; other < members; other++, first += size) {
        MPI_Win_shared_query(win, other, &size, &unit, &part);
        CHECK(size == 3 * other && unit == 1 + other && part == first && (other != member || part == own));
    }
    /* These break the rules, but programs do it: no epoch, a get across ranks, and a fence under a lock. */
    memset(own, member, 3 * member);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_unlock_all(win);
    char across[4] = {0};
    if (members > 2) MPI_Get(across, 4, MPI_CHAR, 1, 0, 4, MPI_CHAR, win);
    MPI_Win_flush_all(win);
    CHECK(members <= 2 || !memcmp(across, "\1\1\1\2", 4));
    MPI_Win_free(&win);

    size = rank ? LARGEST : 0;
    own = rank ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : NULL;
    MPI_Win_create(own, size, 1, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    MPI_Put("x", !!next, MPI_CHAR, next, 0, !!next, MPI_CHAR, win);
    MPI_Put("x", 1, MPI_CHAR, MPI_PROC_NULL, 0, 1, MPI_CHAR, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(!rank || (*own == 'x' && !munmap(own, size)));
    MPI_Win_free(&win);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* With no flush, each of these would take some hundred bytes until its epoch ends. */
void window_flood(void) {
    enum { FLOOD = 200000 };
    window_t it = open_window(CREATED, 8, 1);
    int64_t one = 1, *olds = memset(malloc(FLOOD * sizeof *olds), 1, FLOOD * sizeof *olds);
    long before = peak_kib();
    MPI_Win_fence(0, it.win);
    for (int i = 0; i < FLOOD; i++) {
        MPI_Accumulate(&one, 1, MPI_INT64_T, next, 0, 1, MPI_INT64_T, MPI_SUM, it.win);
        MPI_Fetch_and_op(&one, &olds[i], MPI_INT64_T, next, 0, MPI_SUM, it.win);
    }
    MPI_Win_fence(0, it.win);
    for (int i = 0; i < FLOOD; i++) CHECK(olds[i] == 2 * i + 1);
    CHECK(peak_kib() - before < 16 << 10);
    close_window(&it);
    free(olds);
}

static void leave_open(int flavor) { open_window(flavor, 8, 1); }

void windows_at_exit(void) { in_each_flavor(leave_open); }
