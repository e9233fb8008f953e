/* Times two processes in the way that `spinwire bench` does. Both run the same code.
 *
 * A program takes MILLISECONDS and then SIZE:WINDOW pairs, and its leader prints
 * "TEST SIZE VALUE" lines: latencies in microseconds, rates in millions of messages a second. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_IN_FLIGHT = 64 << 20, WIDEST = 64, FEWEST_SAMPLES = 3, MOST_SAMPLES = 4096 };
/* A tail takes long enough to meet the timers of the kernel and of each stack. */
enum { TAIL_MICROSECONDS = 200000, MOST_TAIL_SAMPLES = 1 << 20 };

struct shape {
    size_t size;
    int window;
};

static int leads;

/* Returns the leader's number to both processes. */
static long leaders(long number);

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * now.tv_sec + 1e-3 * now.tv_nsec;
}

static double time_rounds(void (*round)(struct shape), struct shape shape, long rounds) {
    double began = microseconds();
    for (long i = 0; i < rounds; i++) round(shape);
    return (microseconds() - began) / rounds;
}

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* The median time of a round. A sample spans enough rounds for the clock's own cost to vanish. */
static double typical_round(void (*round)(struct shape), struct shape shape, double budget) {
    static double samples[MOST_SAMPLES];
    double estimate = time_rounds(round, shape, 1), began = microseconds();
    for (long rounds = 1; leaders(microseconds() - began < budget / 10); rounds *= 2)
        estimate = time_rounds(round, shape, rounds);
    long rounds = leaders(1 + 20 / estimate), count = leaders(budget / (rounds * estimate));
    count = count < FEWEST_SAMPLES ? FEWEST_SAMPLES : count > MOST_SAMPLES ? MOST_SAMPLES : count;
    for (long i = 0; i < count; i++) samples[i] = time_rounds(round, shape, rounds);
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count / 2];
}

/* The time that one round in a thousand exceeds. Each is timed alone, since a mean would hide it. */
static double slow_round(void (*round)(struct shape), struct shape shape) {
    static double samples[MOST_TAIL_SAMPLES];
    long count = leaders(1000 + TAIL_MICROSECONDS / typical_round(round, shape, TAIL_MICROSECONDS / 20));
    count = count > MOST_TAIL_SAMPLES ? MOST_TAIL_SAMPLES : count;
    memset(samples, 1, count * sizeof *samples);
    for (long i = 0; i < count; i++) samples[i] = time_rounds(round, shape, 1);
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count - 1 - count / 1000];
}

static void print_figure(const char *test, size_t size, double value) {
    if (leads) printf("%s %zu %g\n", test, size, value);
    fflush(stdout);
}

/* Each message of a window has its own part. Write all of it first, so that no page faults later. */
static _Alignas(4096) char memory[MOST_IN_FLIGHT];

static double budget_of(const char *milliseconds) { return 1e3 * atof(milliseconds); }

static void sweep(char **arguments, void (*ping_pong)(struct shape), void (*stream)(struct shape)) {
    double budget = budget_of(*arguments);
    while (*++arguments) {
        struct shape shape;
        if (sscanf(*arguments, "%zu:%d", &shape.size, &shape.window) != 2 || shape.window < 1 ||
            shape.window > WIDEST || shape.size > (size_t)MOST_IN_FLIGHT / shape.window) {
            fprintf(stderr, "%s is not SIZE:WINDOW within 64 messages and 64 MiB\n", *arguments);
            exit(2);
        }
        print_figure("latency", shape.size, typical_round(ping_pong, shape, budget) / 2);
        if (shape.size == 8) print_figure("p99.9", shape.size, slow_round(ping_pong, shape) / 2);
        print_figure("rate", shape.size, shape.window / typical_round(stream, shape, budget));
    }
}
