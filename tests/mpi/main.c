/* Runs the cases named on the command line, in order. Rank 0 prints "ok CASE" for each. */
#include <stdio.h>
#include <string.h>

#include "cases.h"

int rank, ranks, next, previous;
char *program;

enum kind {
    ORDINARY,
    THREADED, /* It needs MPI_THREAD_MULTIPLE. */
    LAST,     /* MPI_Finalize follows it at once. */
    ALONE,    /* It starts and ends MPI itself, and sets `rank`. */
};

#define CASE(function) {#function, function, ORDINARY}
#define CASE_OF(kind, function) {#function, function, kind}
static const struct test {
    const char *name;
    void (*run)(void);
    enum kind kind;
} cases[] = {
    CASE(probe), CASE(matched_probe), CASE(cancel), CASE(synchronous), CASE(truncation),
    CASE(ordering), CASE(datatypes), CASE(huge),
    CASE(send_modes), CASE(replace), CASE(buffer_detach), CASE(buffer_overflow), CASE(buffer_reuse),
    CASE(persistent), CASE(persistent_buffered), CASE(start_all), CASE(inactive),
    CASE(null_peer), CASE(error_in_status), CASE(mixed_requests), CASE(get_status), CASE(freed_requests),
    CASE(buffer_short), CASE(failure_forgotten),
    CASE(claimed_gaps), CASE(claimed_synchronous),
    CASE(layouts), CASE(mixed_elements), CASE(short_messages), CASE(truncated_layouts), CASE(empty_types),
    CASE(freed_types),
    CASE(tags), CASE(wildcard_collectives), CASE(many_communicators), CASE(stale),
    CASE(freed_communicator), CASE(sources), CASE(shared_host), CASE(probed_stream),
    CASE(fence), CASE(lock), CASE(atomics), CASE(windows), CASE(dynamic),
    CASE(window_layouts), CASE(window_post_and_start), CASE(window_requests), CASE(window_locks),
    CASE(window_passive), CASE_OF(THREADED, window_threads), CASE(window_arithmetic), CASE(window_contention),
    CASE(many_windows), CASE(many_regions), CASE(window_errors), CASE(window_lives), CASE(window_flood),
    CASE(window_nested_locks), CASE(window_loose_ends), CASE_OF(LAST, windows_at_exit), CASE(dead_target),
    CASE(collectives), CASE(communicators),
    CASE(collective_forms), CASE(empty_collectives), CASE(reduction_types), CASE(open_collectives),
    CASE(untouched_arguments), CASE(failure_freed),
    CASE_OF(THREADED, thread_collectives), CASE(dead_in_collective),
    CASE_OF(THREADED, threads), CASE_OF(THREADED, thread_probes), CASE_OF(THREADED, thread_requests),
    CASE_OF(THREADED, thread_cancels),
    CASE(spawn), CASE(connect_accept),
    CASE_OF(LAST, freed_at_exit), CASE_OF(LAST, buffered_at_exit), CASE_OF(LAST, pending_at_exit),
    CASE(unsend_first), CASE(unsend), CASE(unsend_away), CASE(unsend_matched), CASE(unsend_race),
    CASE_OF(THREADED, unsend_threads), CASE(unsend_freed),
    CASE(flood), CASE(flood_memory), CASE(flood_late_tag), CASE(flood_third_rank), CASE(flood_mutual),
    CASE(flood_offered), CASE(spread),
    CASE(computing), CASE(computing_root), CASE(computing_burst), CASE(computing_large), CASE(crowded),
    CASE(long_wait), CASE(pollers),
    CASE(killed), CASE(dead_peer), CASE(dead_stranger),
    CASE(broken_links),
#ifdef HAS_MPI_4
    CASE(partitioned), CASE_OF(ALONE, sessions), CASE_OF(ALONE, sessions_twice),
    CASE_OF(ALONE, sessions_left),
#endif
};

static const struct test *find(const char *name) {
    for (int i = 0; i < COUNT(cases); i++)
        if (!strcmp(cases[i].name, name)) return &cases[i];
    fail(__FILE__, __LINE__, name);
}

static void report(const struct test *test) {
    if (rank == 0) printf("ok %s\n", test->name);
    fflush(stdout);
}

static void start(int wanted) {
    int granted;
    MPI_Init_thread(NULL, NULL, wanted, &granted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(granted >= wanted);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    program = argv[0];
    if (!strcmp(argv[1], "--spawned")) {
        MPI_Comm parent;
        start(MPI_THREAD_SINGLE);
        MPI_Comm_get_parent(&parent);
        spawned(parent, argv[2]);
        return MPI_Finalize();
    }

    const struct test *last = find(argv[argc - 1]);
    if (last->kind == ALONE) {
        CHECK(argc == 2);
        last->run();
        report(last);
        return 0;
    }

    int wanted = MPI_THREAD_SINGLE;
    for (int i = 1; i < argc; i++)
        if (find(argv[i])->kind == THREADED) wanted = MPI_THREAD_MULTIPLE;
    start(wanted);
    for (int i = 1; i < argc; i++) {
        const struct test *test = find(argv[i]);
        CHECK(test->kind != ALONE && (test->kind != LAST || i == argc - 1));
        test->run();
        if (test->kind == LAST) break;
        MPI_Barrier(WORLD);
        report(test);
    }
    MPI_Finalize();
    if (last->kind == LAST) report(last);
}
