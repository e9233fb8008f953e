/* Every kind of window, with every kind of epoch, layout and request. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "windows.h"

window_t open_window(int flavor, size_t bytes, int unit) {
    window_t it = {.flavor = flavor, .unit = flavor == DYNAMIC ? 1 : unit};
    if (flavor == CREATED || flavor == DYNAMIC) it.memory = blank(bytes);
    if (flavor == CREATED) MPI_Win_create(it.memory, bytes, unit, MPI_INFO_NULL, WORLD, &it.win);
    if (flavor == ALLOCATED) MPI_Win_allocate(bytes, unit, MPI_INFO_NULL, WORLD, &it.memory, &it.win);
    if (flavor == SHARED) MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, WORLD, &it.memory, &it.win);
    MPI_Aint own[2] = {0, it.unit};
    if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &it.win);
        MPI_Win_attach(it.win, it.memory, bytes);
        MPI_Get_address(it.memory, &own[0]);
    }
    if (bytes) memset(it.memory, 0, bytes);
    it.parts = (void *)blank(ranks * sizeof own);
    MPI_Allgather(own, 2, MPI_AINT, it.parts, 2, MPI_AINT, WORLD);
    return it;
}

MPI_Aint at(const window_t *window, int target, size_t offset) {
    return window->parts[target][0] + offset / window->parts[target][1];
}

void close_window(window_t *window) {
    MPI_Win_free(&window->win);
    if (window->flavor == CREATED || window->flavor == DYNAMIC) free(window->memory);
    free(window->parts);
}

void in_each_flavor(void (*run)(int flavor)) {
    MPI_Comm host;
    int together;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &together);
    MPI_Comm_free(&host);
    for (int flavor = 0; flavor < FLAVORS; flavor++)
        if (flavor != SHARED || together == ranks) run(flavor);
}

enum { INTS = 6000, ROOM = 400 * INTS, LAYOUTS = 6 };

/* A type for INTS ints in ROOM, and where each lies. */
static MPI_Datatype layout(int which, int *places, int *count) {
    static const int blocks[LAYOUTS] = {INTS, 1, 3, 3000, 20, 1}, strides[LAYOUTS] = {INTS, 2, 7, 3001, 4000, -2};
    int block = blocks[which], stride = strides[which], first = stride < 0 ? 2 * INTS : 4 * which;
    for (int i = 0; i < INTS; i++) places[i] = first + i / block * stride + i % block;
    MPI_Datatype run, item;
    MPI_Type_create_indexed_block(1, block, &first, MPI_INT, &run);
    if (which % 2) MPI_Type_create_hvector(INTS / block, 1, stride * (MPI_Aint)sizeof(int), run, &item);
    else MPI_Type_create_resized(run, 0, stride * sizeof(int), &item);
    *count = which % 2 ? 1 : INTS / block;
    MPI_Type_commit(&item);
    MPI_Type_free(&run);
    return item;
}

/* The places hold `times` the values of a rank, and all between them is zero. It zeroes them. */
static int takes(int *memory, const int *places, int from, int times) {
    for (int i = 0; i < INTS; i++) {
        if (memory[places[i]] != times * (from * INTS + i + 1)) return 0;
        memory[places[i]] = 0;
    }
    int highest = places[0] > places[INTS - 1] ? places[0] : places[INTS - 1];
    return is_blank((unsigned char *)memory, (highest + 8) * sizeof(int));
}

/* The ranks differ in their units. A type may be freed while its access is under way. */
static void layouts_in(int flavor) {
    static int here[INTS], there[INTS];
    window_t it = open_window(flavor, ROOM * sizeof(int), 1 << rank % 3);
    int *out = (int *)blank(ROOM * sizeof(int)), *in = (int *)blank(ROOM * sizeof(int)), local_count, count;
    for (int i = 0; i < LAYOUTS * LAYOUTS; i++) {
        MPI_Datatype local = layout(i / LAYOUTS, here, &local_count), remote = layout(i % LAYOUTS, there, &count);
        int to = i % 5 ? next : rank, from = i % 5 ? previous : rank;
        MPI_Aint place = at(&it, to, 8);
        for (int k = 0; k < INTS; k++) out[here[k]] = rank * INTS + k + 1;
        MPI_Win_fence(0, it.win);
        MPI_Put(out, local_count, local, to, place, count, remote, it.win);
        MPI_Win_fence(0, it.win);
        MPI_Accumulate(out, local_count, local, to, place, count, remote, MPI_SUM, it.win);
        MPI_Get_accumulate(out, local_count, local, in, local_count, local, to, place, count, remote, MPI_SUM, it.win);
        MPI_Win_fence(0, it.win);
        CHECK(takes(in, here, rank, 2));
        MPI_Get(in, local_count, local, to, place, count, remote, it.win);
        MPI_Type_free(&local);
        MPI_Type_free(&remote);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, it.win);
        CHECK(takes(in, here, rank, 3) && takes((int *)it.memory + 2, there, from, 3));
    }
    close_window(&it);
    free(out);
    free(in);
}

void window_layouts(void) { in_each_flavor(layouts_in); }

static MPI_Group group_of(int member) {
    MPI_Group all, one;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &member, &one);
    MPI_Group_free(&all);
    return one;
}

/* A put must not land before its target has posted, which wipes the memory first. */
static void post_and_start_in(int flavor) {
    static const int sizes[] = SIZES;
    window_t it = open_window(flavor, LARGEST, 1);
    MPI_Group origins = group_of(previous), targets = group_of(next);
    for (int i = 0; i < 3 * COUNT(sizes); i++) {
        int bytes = sizes[i / 3], assertion = i % 3 == 2 ? MPI_MODE_NOCHECK : 0, done = 0;
        unsigned char *out = pattern(bytes, rank + i);
        memset(it.memory, 0, bytes);
        MPI_Win_post(origins, assertion, it.win);
        if (assertion) MPI_Barrier(WORLD);
        MPI_Win_start(targets, assertion, it.win);
        MPI_Put(out, bytes, MPI_BYTE, next, at(&it, next, 0), bytes, MPI_BYTE, it.win);
        MPI_Win_complete(it.win);
        memset(out, 0, bytes);
        if (i % 3) MPI_Win_wait(it.win);
        else while (!done) MPI_Win_test(it.win, &done);
        CHECK(holds(it.memory, bytes, previous + i));
        free(out);
    }
    MPI_Win_post(MPI_GROUP_EMPTY, 0, it.win);
    MPI_Win_start(MPI_GROUP_EMPTY, 0, it.win);
    MPI_Win_complete(it.win);
    MPI_Win_wait(it.win);
    MPI_Group_free(&origins);
    MPI_Group_free(&targets);
    close_window(&it);
}

void window_post_and_start(void) { in_each_flavor(post_and_start_in); }

/* Once a request has ended, its buffer is the program's. A flush ends the requests too. */
static void requests_in(int flavor) {
    static const int sizes[] = SIZES;
    window_t it = open_window(flavor, LARGEST, 1);
    MPI_Aint there = at(&it, next, 0);
    MPI_Win_lock_all(0, it.win);
    for (int i = 0; i < COUNT(sizes); i++) {
        int bytes = sizes[i], done = 0;
        unsigned char *out = pattern(bytes, i), *in = blank(bytes);
        MPI_Request requests[2];
        MPI_Rput(out, bytes, MPI_BYTE, next, there, bytes, MPI_BYTE, it.win, requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
        fill(out, bytes, i + 1);
        MPI_Win_flush(next, it.win);
        MPI_Rget(in, bytes, MPI_BYTE, next, there, bytes, MPI_BYTE, it.win, requests);
        while (!done) MPI_Test(requests, &done, MPI_STATUS_IGNORE);
        CHECK(holds(in, bytes, i));
        MPI_Raccumulate(out, bytes, MPI_BYTE, next, there, bytes, MPI_BYTE, MPI_REPLACE, it.win, &requests[0]);
        MPI_Rget_accumulate(NULL, 0, MPI_BYTE, in, bytes, MPI_BYTE, next, there, bytes, MPI_BYTE, MPI_NO_OP, it.win, &requests[1]);
        MPI_Win_flush_local_all(it.win);
        CHECK(holds(in, bytes, i + 1));
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
        MPI_Win_flush_all(it.win);
        free(out);
        free(in);
    }
    MPI_Win_unlock_all(it.win);
    close_window(&it);
}

void window_requests(void) { in_each_flavor(requests_in); }

/* A writer changes two words with a flush between, so a reader who gets in sees them differ. The readers
 * go on until every write is done, which they would prevent if they could starve a writer. */
static void locks_in(int flavor) {
    enum { WRITES = 40 };
    window_t it = open_window(flavor, 2 * sizeof(int), 1);
    int seen[2] = {0};
    for (int writes = 0; seen[0] < WRITES * ranks;) {
        int is_writer = writes < WRITES && rand() % 2, all = !is_writer && rand() % 2;
        all ? MPI_Win_lock_all(0, it.win) : MPI_Win_lock(is_writer ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, it.win);
        MPI_Get(seen, 2, MPI_INT, 0, at(&it, 0, 0), 2, MPI_INT, it.win);
        MPI_Win_flush_local(0, it.win);
        CHECK(seen[0] == seen[1]);
        for (int word = 0; word < 2 && is_writer; word++) {
            seen[word]++;
            MPI_Put(&seen[word], 1, MPI_INT, 0, at(&it, 0, word * sizeof(int)), 1, MPI_INT, it.win);
            if (!word) MPI_Win_flush(0, it.win);
        }
        writes += is_writer;
        all ? MPI_Win_unlock_all(it.win) : MPI_Win_unlock(0, it.win);
    }
    close_window(&it);
}

void window_locks(void) {
    srand(rank);
    in_each_flavor(locks_in);
}

/* Rank 0 locks every rank in turn, while the others lock them all at once. */
static void nested_locks_in(int flavor) {
    window_t it = open_window(flavor, sizeof(int), 1);
    for (int round = 1, seen[2]; round <= 50; round++) {
        for (int to = 0; to < ranks && rank == 0; to++) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, to, 0, it.win);
            MPI_Put(&round, 1, MPI_INT, to, at(&it, to, 0), 1, MPI_INT, it.win);
            MPI_Win_flush(to, it.win);
        }
        for (int to = 0; to < ranks && rank == 0; to++) MPI_Win_unlock(to, it.win);
        if (rank == 0) continue;
        MPI_Win_lock_all(0, it.win);
        MPI_Get(&seen[1], 1, MPI_INT, rank, at(&it, rank, 0), 1, MPI_INT, it.win);
        MPI_Get(&seen[0], 1, MPI_INT, 0, at(&it, 0, 0), 1, MPI_INT, it.win);
        MPI_Win_unlock_all(it.win);
        CHECK(seen[0] == seen[1]);
    }
    close_window(&it);
}

void window_nested_locks(void) { in_each_flavor(nested_locks_in); }

/* Rank 1 is outside MPI for the whole epoch. */
static void passive_in(int flavor) {
    window_t it = open_window(flavor, LARGEST + 13, 1);
    if (rank == 1) {
        raise_flag("away");
        await_flag("done");
        CHECK(holds(it.memory + 8, LARGEST, 7) && *(int *)it.memory == 5);
    } else if (rank == 0) {
        unsigned char *out = pattern(LARGEST, 7), *in = blank(LARGEST);
        int old;
        await_flag("away");
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, it.win);
        MPI_Put(out, LARGEST, MPI_BYTE, 1, at(&it, 1, 8), LARGEST, MPI_BYTE, it.win);
        MPI_Compare_and_swap(&(int){5}, &(int){0}, &old, MPI_INT, 1, at(&it, 1, 0), it.win);
        MPI_Win_flush(1, it.win);
        MPI_Get(in, LARGEST, MPI_BYTE, 1, at(&it, 1, 8), LARGEST, MPI_BYTE, it.win);
        MPI_Win_unlock(1, it.win);
        CHECK(holds(in, LARGEST, 7) && old == 0);
        raise_flag("done");
        free(out);
        free(in);
    }
    close_window(&it);
}

void window_passive(void) { in_each_flavor(passive_in); }

static window_t threads_window;

static void count_in_thread(int thread) {
    const window_t *it = &threads_window;
    for (int64_t round = 1, one = 1, seen; round <= 200; round++) {
        int to = (round + thread) % ranks;
        MPI_Aint own = at(it, to, 8 * (1 + rank * THREADS + thread));
        MPI_Request request;
        MPI_Accumulate(&one, 1, MPI_INT64_T, to, at(it, to, 0), 1, MPI_INT64_T, MPI_SUM, it->win);
        MPI_Put(&round, 1, MPI_INT64_T, to, own, 1, MPI_INT64_T, it->win);
        round % 2 ? MPI_Win_flush(to, it->win) : MPI_Win_flush_all(it->win);
        MPI_Rget(&seen, 1, MPI_INT64_T, to, own, 1, MPI_INT64_T, it->win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(seen == round);
    }
}

static void threads_in(int flavor) {
    threads_window = open_window(flavor, 8 * (1 + ranks * THREADS), 8);
    MPI_Win_lock_all(0, threads_window.win);
    in_threads(count_in_thread);
    MPI_Win_unlock_all(threads_window.win);
    MPI_Barrier(WORLD);
    int64_t total;
    MPI_Allreduce(threads_window.memory, &total, 1, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK(total == 200 * THREADS * ranks);
    close_window(&threads_window);
}

void window_threads(void) { in_each_flavor(threads_in); }
