/* What happens between calls, in blocking calls, and on several threads. */
#define _GNU_SOURCE
#include "harness.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

static void inject_many(int count, size_t len) {
    char *bytes = pattern(len, 1);
    for (int tag = 0; tag < count; tag++) OK(fi_tinject(ep, bytes, len, peer, tag));
    memset(bytes, 0, len);
}

static void receive_many(int count, size_t len) {
    char *bytes = malloc(len);
    for (int tag = 0; tag < count; tag++) {
        OK(fi_trecv(ep, memset(bytes, 0, len), len, NULL, peer, 0, ~0ULL, CONTEXT(1)));
        EQUAL(success(CONTEXT(1)).tag, tag);
        CHECK(has_pattern(bytes, len, 1));
    }
}

CASE(sends_leave_without_another_call) {
    start();
    for (int count = 1; count < 1000; count *= 3) {
        (first ? inject_many : receive_many)(count, SMALL);
        meet();
    }
    char *bytes = pattern(LARGE, first);
    OK((first ? send_with : receive_with)(0, bytes, LARGE, 1, CONTEXT(1)));
    if (!first) success(CONTEXT(1));
    meet();
    CHECK(has_pattern(bytes, LARGE, 1));
}

/* A busy machine delays some rounds, so the best one stands for the provider's own delay. */
CASE(a_burst_leaves_within_about_a_millisecond) {
    enum { BURST = 20 };
    start_linked();
    double best = 1;
    for (int round = 0; round < 100; round++) {
        double sent[BURST];
        for (int at = 0; at < BURST && !first; at++) OK(fi_recv(ep, &sent[at], sizeof *sent, NULL, peer, CONTEXT(1)));
        meet();
        for (int at = 0; at < BURST; at++)
            first ? OK(fi_inject(ep, &(double){seconds()}, sizeof *sent, peer)) : (void)success(CONTEXT(1));
        if (!first && seconds() - sent[BURST - 1] < best) best = seconds() - sent[BURST - 1];
        meet();
    }
    CHECK(first || best < 0.002);
}

/* Busy polls keep putting off the helper's alarm. It must still go off once they stop. */
CASE(the_helper_takes_over_from_a_caller_that_was_spinning) {
    start_linked();
    char *bytes = pattern(LARGE, first);
    for (int round = 0; round < 20; round++) {
        struct fi_cq_tagged_entry entry;
        if (!first) OK(receive_with(0, memset(bytes, 0, LARGE), LARGE, 1, CONTEXT(1)));
        for (double until = seconds() + round * 0.001; seconds() < until;) EQUAL(fi_cq_read(cq, &entry, 1), -FI_EAGAIN);
        meet();
        if (first) OK(send_with(FI_MATCH_COMPLETE, bytes, LARGE, 1, CONTEXT(1)));
        if (first) success(CONTEXT(1));
        meet();
        if (!first) success(CONTEXT(1));
        CHECK(has_pattern(bytes, LARGE, 1));
    }
}

CASE(closing_delivers_a_flood) {
    /* More bytes than a peer holds for messages that have no receive. */
    enum { COUNT = 3000, LEN = 8192 };
    start();
    if (first) inject_many(COUNT, LEN);
    meet();
    first ? close_endpoint() : receive_many(COUNT, LEN);
}

CASE(more_messages_than_any_default_cap_are_taken) {
    enum { COUNT = 70000 };
    start();
    if (first) inject_many(COUNT, 1);
    meet();
    if (!first) receive_many(COUNT, 1);
}

static long context_switches(void) {
    struct rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    return usage.ru_nvcsw;
}

CASE(an_idle_process_sleeps) {
    start_linked();
    usleep(300000);
    long before = context_switches();
    usleep(500000);
    /* A helper that kept to its slowest tick would wake over a hundred times. */
    CHECK(context_switches() - before < 20);
}

/* Two processes that spun through their time slices would use over a millisecond for a round. */
CASE(idle_polls_share_one_cpu) {
    enum { TRIPS = 500 };
    cpu_set_t cpus;
    OK(sched_getaffinity(0, sizeof cpus, &cpus));
    for (int cpu = 0; CPU_COUNT(&cpus) > 1; cpu++) CPU_CLR(cpu, &cpus);
    OK(sched_setaffinity(0, sizeof cpus, &cpus));
    start_linked();
    clock_t began = clock();
    for (int trip = 0, theirs; trip < TRIPS; trip++) {
        struct fi_cq_tagged_entry entry;
        ssize_t read;
        OK(fi_recv(ep, &theirs, sizeof theirs, NULL, peer, CONTEXT(1)));
        if (first) OK(fi_inject(ep, &trip, sizeof trip, peer));
        while ((read = fi_cq_read(cq, &entry, 1)) != 1) EQUAL(read, -FI_EAGAIN);
        EQUAL(theirs, trip);
        if (!first) OK(fi_inject(ep, &trip, sizeof trip, peer));
    }
    CHECK(clock() - began < TRIPS * (CLOCKS_PER_SEC / 2000));
}

CASE(the_wait_descriptor_wakes_a_sleeper) {
    start();
    struct pollfd wait = {.events = POLLIN};
    struct fid *queue = &cq->fid;
    OK(fi_control(queue, FI_GETWAIT, &wait.fd));
    for (int round = 0; round < 50; round++) {
        if (first) {
            OK(receive_with(0, NULL, 0, 1, CONTEXT(1)));
            OK(fi_trywait(fabric, &queue, 1));
            EQUAL(poll(&wait, 1, round ? 0 : 50), 0);
        }
        meet();
        if (!first) {
            OK(fi_tinject(ep, NULL, 0, peer, 1));
            continue;
        }
        EQUAL(poll(&wait, 1, -1), 1);
        EQUAL(fi_trywait(fabric, &queue, 1), -FI_EAGAIN);
        success(CONTEXT(1));
    }
}

static void *block(void *unused) {
    struct fi_cq_tagged_entry entry;
    EQUAL(fi_cq_sread(cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    return unused;
}

CASE(a_signal_ends_a_blocking_read) {
    start_linked();
    pthread_t reader;
    OK(pthread_create(&reader, NULL, block, NULL));
    usleep(20000);
    OK(fi_cq_signal(cq));
    OK(pthread_join(reader, NULL));
}

/* The kernel never restarts this call, so it shows any interruption of the thread. */
static void block_undisturbed(void) {
    int nothing = epoll_create1(0);
    OK(epoll_wait(nothing, &(struct epoll_event){0}, 1, 300));
    OK(close(nothing));
}

CASE(no_call_of_the_program_is_interrupted) {
    start();
    meet();
    if (first) {
        block_undisturbed();
        OK(receive_with(0, NULL, 0, 1, CONTEXT(2)));
    } else {
        usleep(50000);
        OK(send_with(FI_TRANSMIT_COMPLETE, NULL, 0, 1, CONTEXT(2)));
    }
    success(CONTEXT(2));
    close_endpoint();
    block_undisturbed();
}

static void *await_message(void *unused) {
    success(CONTEXT(2));
    return unused;
}

CASE(a_sleeper_hears_of_an_endpoint_enabled_later) {
    start_linked();
    pthread_t reader;
    OK(pthread_create(&reader, NULL, await_message, NULL));
    usleep(50000);
    struct fi_info *info;
    struct fid_ep *later;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(fi_endpoint(domain, info, &later, NULL));
    fi_freeinfo(info);
    OK(fi_ep_bind(later, &av->fid, 0));
    OK(fi_ep_bind(later, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(later));
    OK(fi_tsend(later, NULL, 0, NULL, peer, 1, CONTEXT(2)));
    OK(pthread_join(reader, NULL));
    meet();
    OK(fi_close(&later->fid));
}

/* Whether a file about one of the second process's threads starts with the given text. */
static bool thread_says(pid_t thread, const char *name, const char *text) {
    char path[64], line[64] = "";
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", child, thread, name);
    FILE *file = fopen(path, "r");
    if (!file) return false;
    bool says = fgets(line, sizeof line, file) && !strncmp(line, text, strlen(text));
    fclose(file);
    return says;
}

/* A new thread names itself, so the search may have to be repeated. */
static pid_t find_helper(void) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", child);
    DIR *threads = opendir(path);
    CHECK(threads);
    pid_t thread;
    do {
        struct dirent *entry = readdir(threads);
        if (!entry) rewinddir(threads);
        thread = entry ? atoi(entry->d_name) : 0;
    } while (!thread_says(thread, "comm", "spinwire-helper"));
    OK(closedir(threads));
    return thread;
}

/* Stops the second process's helper thread alone, in its sleep, where it does not hold the guard. */
static pid_t stop_helper(void) {
    char asleep[16];
    snprintf(asleep, sizeof asleep, "%d ", SYS_ppoll);
    for (pid_t helper = find_helper();; usleep(1000)) {
        OK(ptrace(PTRACE_SEIZE, helper, NULL, NULL));
        OK(ptrace(PTRACE_INTERRUPT, helper, NULL, NULL));
        EQUAL(waitpid(helper, NULL, __WALL), helper);
        if (thread_says(helper, "syscall", asleep)) return helper;
        OK(ptrace(PTRACE_DETACH, helper, NULL, NULL));
    }
}

/* A flood keeps the helper away only until its first hiccup, so here the helper is stopped. */
CASE(a_flood_of_injects_does_not_hide_news_from_a_sleeper) {
    start_linked();
    if (first) {
        pid_t helper = stop_helper();
        meet();
        meet();
        OK(fi_tinject(ep, pattern(SMALL, 1), SMALL, peer, 2));
        meet();
        meet();
        OK(ptrace(PTRACE_DETACH, helper, NULL, NULL));
        return;
    }
    struct pollfd wait = {.events = POLLIN};
    struct fid *queue = &cq->fid;
    char news[SMALL] = "";
    OK(fi_control(queue, FI_GETWAIT, &wait.fd));
    meet();
    OK(receive_with(0, news, SMALL, 2, CONTEXT(2)));
    OK(fi_trywait(fabric, &queue, 1));
    meet();
    meet();
    /* Nothing but the injects is left to wake the sleeper. */
    EQUAL(poll(&wait, 1, 20), 0);
    for (int sent = 0; poll(&wait, 1, 0) != 1; sent++) {
        CHECK(sent < 500000);
        OK(fi_tinject(ep, NULL, 0, peer, 3));
    }
    success(CONTEXT(2));
    CHECK(has_pattern(news, SMALL, 1));
    meet();
}

enum { THREADS = 3, ROUNDS = 2000 };

/* Any thread may read any thread's entry, so the context is a flag for its owner. */
static void *exchange(void *tag) {
    for (int round = 0; round < ROUNDS; round++) {
        _Atomic bool done = false;
        int theirs = -1;
        OK(fi_trecv(ep, &theirs, sizeof theirs, NULL, peer, (uintptr_t)tag, 0, (void *)&done));
        OK(fi_tinject(ep, &round, sizeof round, peer, (uintptr_t)tag));
        while (!done) {
            struct fi_cq_tagged_entry entry;
            ssize_t read = fi_cq_read(cq, &entry, 1);
            if (read == 1) *(_Atomic bool *)entry.op_context = true;
            else EQUAL(read, -FI_EAGAIN);
        }
        EQUAL(theirs, round);
    }
    return NULL;
}

CASE(threads_share_an_endpoint) {
    hints->domain_attr->threading = FI_THREAD_SAFE;
    start();
    pthread_t threads[THREADS];
    for (int at = 1; at < THREADS; at++) OK(pthread_create(&threads[at], NULL, exchange, CONTEXT(at)));
    exchange(CONTEXT(0));
    for (int at = 1; at < THREADS; at++) OK(pthread_join(threads[at], NULL));
}

CASE(progress_is_manual_unless_asked_for) {
    const enum fi_progress asked[] = {FI_PROGRESS_UNSPEC, FI_PROGRESS_AUTO}, given[] = {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO};
    for (int at = 0; at < 2; at++) {
        struct fi_info *info;
        hints->domain_attr->data_progress = asked[at];
        OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
        EQUAL(info->domain_attr->data_progress, given[at]);
        fi_freeinfo(info);
    }
    start_linked();
}

static void do_nothing(int signal) { (void)signal; }

CASE(a_handled_signal_ends_every_blocking_call) {
    start_linked();
    struct fid_eq *events;
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL));
    timer_t timer;
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){{0, 20000000}, {0, 20000000}}, NULL));
    struct fi_cq_tagged_entry entry;
    EQUAL(fi_cq_sread(cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    EQUAL(fi_eq_sread(events, &(uint32_t){0}, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
    EQUAL(fi_cntr_wait(counter, 1, -1), -FI_EINTR);
    OK(timer_delete(timer));
    OK(fi_close(&events->fid));
}
