#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WATCHDOG_SECONDS = 60 };

const struct table *na;
struct class class;
struct context context;
struct info wishes = { .host = "127.0.0.1", .max_contexts = 1 };
unsigned na_version = 6;

static struct { const char *name; void (*run)(void); } cases[32];
static size_t case_count;
static int partner;

/* The three functions that the plugin looks for in libna. */

void NA_Version_get(unsigned *major, unsigned *minor, unsigned *patch)
{
    (void)minor, (void)patch;
    *major = na_version;
}

struct listed *na_protocol_info_alloc(const char *plugin, const char *protocol, const char *device)
{
    CHECK(!strcmp(plugin, "spinwire") && device);
    struct listed *entry = calloc(1, sizeof *entry);
    entry->protocol = strdup(protocol);
    return entry;
}

struct record { struct report report; callback *callback; };

void na_cb_completion_add(struct context *queue, struct record *record)
{
    CHECK(((struct op *)record->report.argument)->context == queue);
    queue->completions++;
    record->callback(&record->report);
}

static void ended(const struct report *report)
{
    struct op *op = report->argument;
    op->report = *report;
    CHECK(atomic_exchange(&op->pending, false));
}

void add_case(const char *name, void (*run)(void))
{
    CHECK(case_count < sizeof cases / sizeof *cases);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    _exit(1);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static unsigned char pattern(size_t at, unsigned seed)
{
    return at + (at >> 8) * 7 + (at >> 16) * 13 + seed;
}

void fill(unsigned char *bytes, size_t len, unsigned seed)
{
    for (size_t at = 0; at < len; at++)
        bytes[at] = pattern(at, seed);
}

bool holds(const unsigned char *bytes, size_t len, unsigned seed)
{
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != pattern(at, seed))
            return false;
    return true;
}

pid_t split(void)
{
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    partner = ends[!child];
    close(ends[!!child]);
    return child;
}

void tell(const void *bytes, size_t len)
{
    CHECK(write(partner, bytes, len) == (ssize_t)len);
}

void hear(void *bytes, size_t len)
{
    CHECK(recv(partner, bytes, len, MSG_WAITALL) == (ssize_t)len);
}

void meet(void)
{
    char byte = 0;
    tell(&byte, 1);
    hear(&byte, 1);
}

void stop(pid_t child)
{
    int status;
    CHECK(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child);
    CHECK(WIFSTOPPED(status));
}

void join(pid_t child)
{
    int status;
    CHECK(!child || (waitpid(child, &status, 0) == child && status == 0));
}

void open_class(void)
{
    CHECK(na->has_protocol(wishes.protocol) && na->initialize(&class, &wishes, true) == OK);
    CHECK(na->context_create(&class, &context, &context.plugin, 0) == OK);
}

void close_class(void)
{
    CHECK(na->context_destroy(&class, context.plugin) == OK && na->finalize(&class) == OK);
}

void *swap_cards(void *mine, void **theirs)
{
    struct card card = { 0 };
    void *addr;
    size_t size = sizeof card.name;
    CHECK(na->self(&class, &addr) == OK && na->to_string(&class, card.name, &size, addr) == OK);
    na->addr_free(&class, addr);
    CHECK(!mine || na->handle_serialize(&class, card.handle, sizeof card.handle, mine) == OK);
    tell(&card, sizeof card);
    hear(&card, sizeof card);
    CHECK(!theirs || na->handle_deserialize(&class, theirs, card.handle, sizeof card.handle) == OK);
    CHECK(na->lookup(&class, card.name, &addr) == OK);
    return addr;
}

void *expose(void *bytes, size_t len, unsigned long rights)
{
    void *handle;
    CHECK(na->handle_create(&class, bytes, len, rights, &handle) == OK);
    CHECK(na->mem_register(&class, handle, 0, 0) == OK);
    return handle;
}

struct op *new_op(void)
{
    void *unused;
    struct op *op = calloc(1, sizeof *op);
    op->id = na->op_create(&class, 0);
    op->context = &context;
    op->bytes = na->buffer_alloc(&class, na->max_unexpected(&class), 0, &unused);
    return op;
}

static struct op *begin(struct op *op)
{
    CHECK(!atomic_exchange(&op->pending, true));
    return op;
}

void request(struct op *op, void *to, uint8_t to_context, uint32_t tag, size_t len)
{
    CHECK(na->send_unexpected(&class, op->context, ended, begin(op), op->bytes, len, NULL, to,
                              to_context, tag, op->id) == OK);
}

void reply(struct op *op, void *to, uint32_t tag, size_t len)
{
    CHECK(na->send_expected(&class, op->context, ended, begin(op), op->bytes, len, NULL, to, 0, tag,
                            op->id) == OK);
}

void await_request(struct op *op)
{
    CHECK(na->receive_unexpected(&class, op->context, ended, begin(op), op->bytes,
                                 na->max_unexpected(&class), NULL, op->id) == OK);
}

void await_reply(struct op *op, void *from, uint32_t tag)
{
    CHECK(na->receive_expected(&class, op->context, ended, begin(op), op->bytes,
                               na->max_expected(&class), NULL, from, 0, tag, op->id) == OK);
}

void transfer(access_call *call, struct op *op, void *local, void *remote, uint64_t offset,
              size_t len, void *target)
{
    CHECK(call(&class, op->context, ended, begin(op), local, 0, remote, offset, len, target, 0,
               op->id) == OK);
}

void cancel(struct op *op)
{
    CHECK(na->cancel(&class, op->context, op->id) == OK);
}

int finish(struct op *op)
{
    struct pollfd bell = { .fd = na->descriptor(&class, op->context), .events = POLLIN };
    while (op->pending) {
        if (na->try_wait(&class, op->context) && op->pending)
            CHECK(poll(&bell, 1, -1) == 1);
        CHECK(na->poll(&class, op->context, NULL) == OK);
    }
    return op->report.status;
}

void poll_for(double seconds)
{
    for (double end = now() + seconds; now() < end;) {
        int status = na->poll_wait(&class, &context, 10, NULL);
        CHECK(status == OK || status == TIMEOUT);
    }
}

int main(int count, char **arguments)
{
    CHECK(count == 4);
    alarm(WATCHDOG_SECONDS);
    void *plugin = dlopen(arguments[1], RTLD_LAZY | RTLD_LOCAL);
    CHECK(plugin && (na = class.table = dlsym(plugin, "na_spinwire_class_ops_g")));
    wishes.protocol = arguments[2];
    for (size_t at = 0; at < case_count; at++)
        if (!strcmp(cases[at].name, arguments[3])) {
            cases[at].run();
            /* Mercury does this at exit, whether or not a class is open. */
            return dlclose(plugin);
        }
    CHECK(!"there is such a case");
}
