/* Closing an endpoint that is not at rest. */
#include "harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

enum { LEN = 8192 };

static atomic_long hours_skipped;

/* Replaces the C library's for the provider too, so that a peer can be hours late at no cost. */
int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_MONOTONIC) now->tv_sec += 3600 * hours_skipped;
    return result;
}

static void *let_an_hour_pass(void *unused) {
    usleep(300000);
    hours_skipped++;
    usleep(500000);
    signal_second(SIGCONT);
    meet();
    return unused;
}

static void close_long_before_the_receives(int count, bool stopped) {
    start_linked();
    char *bytes = pattern(LEN, first);
    if (first) {
        if (stopped) signal_second(SIGSTOP);
        for (int tag = 0; tag < count; tag++) OK(fi_tinject(ep, bytes, LEN, peer, tag));
        pthread_t clock;
        OK(pthread_create(&clock, NULL, let_an_hour_pass, NULL));
        close_endpoint();
        OK(pthread_join(clock, NULL));
        return;
    }
    meet();
    for (int tag = 0; tag < count; tag++) {
        OK(fi_trecv(ep, memset(bytes, 0, LEN), LEN, NULL, peer, 0, ~0ULL, CONTEXT(1)));
        EQUAL(success(CONTEXT(1)).tag, tag);
        CHECK(has_pattern(bytes, LEN, 1));
    }
}

/* More bytes than a peer holds for messages that have no receive. */
CASE(closing_waits_for_a_late_receiver) { close_long_before_the_receives(2000, false); }

/* Few enough for the sender's kernel to take, and too many for the receiver's. */
CASE(closing_waits_for_a_stopped_receiver) { close_long_before_the_receives(100, true); }

CASE(closing_does_not_wait_for_a_dead_receiver) {
    start_linked();
    if (!first) pause();
    char *bytes = pattern(LEN, 1);
    for (int tag = 0; tag < 2000; tag++) OK(fi_tinject(ep, bytes, LEN, peer, tag));
    signal_second(SIGKILL);
    close_endpoint();
}

CASE(a_forked_child_closes_what_it_inherited) {
    start_linked();
    char *bytes = pattern(LARGE, first);
    struct fid_mr *region = expose(bytes, LARGE, FI_REMOTE_WRITE);
    meet();
    if (first) {
        for (int round = 0; round < 100; round++) {
            /* Long enough for the helper thread to be at work. */
            usleep(2000);
            pid_t forked = fork();
            if (!forked) {
                alarm(10);
                struct fid *all[] = {&region->fid, &ep->fid, &counter->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
                for (size_t at = 0; at < sizeof all / sizeof *all; at++) OK(fi_close(all[at]));
                _exit(0);
            }
            int status;
            EQUAL(waitpid(forked, &status, 0), forked);
            OK(status);
        }
        OK(fi_tinject(ep, NULL, 0, peer, 1));
    } else {
        OK(receive_with(0, NULL, 0, 1, CONTEXT(1)));
        struct fi_cq_tagged_entry entry;
        do {
            OK(fi_write(ep, bytes, LARGE, NULL, peer, 0, KEY, CONTEXT(2)));
            EQUAL(fi_cq_sread(cq, &entry, 1, NULL, -1), 1);
        } while (entry.op_context == CONTEXT(2));
        success(CONTEXT(2));
    }
    meet();
    CHECK(has_pattern(bytes, LARGE, 0));
    OK(fi_close(&region->fid));
}

static int count_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

/* A poller holds the guard nearly all the time, and a child that found it taken could close nothing. */
CASE(a_child_that_is_forked_beside_a_poller_closes_its_sockets) {
    if (first) setenv("SPINWIRE_POLLERS", "1", true);
    start_linked();
    for (int round = 0; first && round < 20; round++) {
        usleep(3000);
        pid_t forked = fork();
        if (!forked) {
            int before = count_descriptors();
            OK(fi_close(&ep->fid));
            _exit(count_descriptors() >= before);
        }
        int status;
        EQUAL(waitpid(forked, &status, 0), forked);
        OK(status);
    }
    meet();
}
