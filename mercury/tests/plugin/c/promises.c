/* Peers that stop, die or hide, and calls that are given up. */

#include "harness.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BULK = 16 << 20, FIREWALL_FEATURE = 2 };
/* The default grace, and time to be scheduled. */
static const double GRACE = 1 + 2;

static void link_up(pid_t child, void *peer)
{
    struct op *op = new_op();
    if (child)
        request(op, peer, 0, 0, 0);
    else
        await_request(op);
    CHECK(finish(op) == OK);
    meet();
}

static struct rusage usage(void)
{
    struct rusage used;
    CHECK(!getrusage(RUSAGE_SELF, &used));
    return used;
}

static double cpu_seconds(void)
{
    struct rusage used = usage();
    return used.ru_utime.tv_sec + used.ru_stime.tv_sec +
           (used.ru_utime.tv_usec + used.ru_stime.tv_usec) * 1e-6;
}

CASE(cancel_needs_no_help_from_the_peer)
{
    pid_t child = split();
    wishes.max_unexpected = wishes.max_expected = BULK;
    open_class();
    unsigned char *bytes = calloc(2, BULK);
    void *from = expose(bytes, BULK, READ_WRITE), *into = expose(bytes + BULK, BULK, READ_WRITE);
    void *theirs, *peer = swap_cards(from, &theirs);
    link_up(child, peer);
    if (child) {
        struct op *ops[] = { new_op(), new_op(), new_op(), new_op(), new_op() };
        cancel(ops[0]);
        stop(child);
        request(ops[0], peer, 0, 1, BULK);
        transfer(na->put, ops[1], from, theirs, 0, BULK, peer);
        transfer(na->get, ops[2], into, theirs, 0, BULK, peer);
        await_reply(ops[3], peer, 1);
        await_request(ops[4]);
        poll_for(0.1);
        double began = now();
        for (int at = 0; at < 5; at++)
            CHECK(ops[at]->pending);
        for (int at = 0; at < 5; at++)
            cancel(ops[at]);
        for (int at = 0; at < 5; at++) {
            CHECK(finish(ops[at]) == CANCELED);
            cancel(ops[at]);
        }
        CHECK(now() - began < GRACE);
        fill(bytes, 2 * BULK, 9);
        kill(child, SIGCONT);
        poll_for(0.2);
        CHECK(holds(bytes, 2 * BULK, 9));
    }
    meet();
    CHECK(child || (!bytes[0] && !memcmp(bytes, bytes + 1, BULK - 1)));
    close_class();
    join(child);
}

/* The peer is stopped at several moments of a stream of transfers, and so in the middle of some. */
CASE(cancel_ends_a_transfer_that_is_under_way)
{
    pid_t child = split();
    open_class();
    void *mine = expose(calloc(1, BULK), BULK, READ_WRITE), *theirs;
    void *peer = swap_cards(mine, &theirs);
    link_up(child, peer);
    while (!child)
        na->poll(&class, &context, NULL);
    struct op *op = new_op();
    for (int round = 0; round < 4; round++) {
        transfer(round % 2 ? na->put : na->get, op, mine, theirs, 0, BULK, peer);
        for (double end = now() + 0.001 * (1 + round / 2); now() < end;)
            na->poll(&class, &context, NULL);
        stop(child);
        double began = now();
        cancel(op);
        int status = finish(op);
        CHECK((status == OK || status == CANCELED) && now() - began < GRACE);
        kill(child, SIGCONT);
        poll_for(0.05);
    }
    kill(child, SIGKILL);
}

CASE(deregistering_needs_no_help_from_the_peer)
{
    pid_t child = split();
    open_class();
    unsigned char *bytes = malloc(BULK);
    fill(bytes, BULK, !child);
    void *mine = expose(bytes, BULK, READ_WRITE), *theirs, *peer = swap_cards(mine, &theirs);
    link_up(child, peer);
    for (struct op *op = new_op(); !child; finish(op))
        transfer(na->put, op, mine, theirs, 0, BULK, peer);
    poll_for(0.05);
    stop(child);
    double began = now();
    CHECK(na->mem_deregister(&class, mine) == OK && now() - began < GRACE);
    fill(bytes, BULK, 9);
    kill(child, SIGCONT);
    poll_for(0.1);
    CHECK(holds(bytes, BULK, 9));
    kill(child, SIGKILL);
}

CASE(a_put_completes_only_once_delivered)
{
    pid_t child = split();
    open_class();
    unsigned char bytes[8];
    fill(bytes, 8, !child);
    void *mine = expose(bytes, 8, READ_WRITE), *theirs, *peer = swap_cards(mine, &theirs);
    link_up(child, peer);
    if (child) {
        struct op *op = new_op();
        stop(child);
        transfer(na->put, op, mine, theirs, 0, 8, peer);
        poll_for(0.2);
        CHECK(op->pending);
        kill(child, SIGCONT);
        CHECK(finish(op) == OK);
    }
    meet();
    CHECK(holds(bytes, 8, 0));
    close_class();
    join(child);
}

CASE(a_dead_peer_is_an_error)
{
    pid_t child = split();
    open_class();
    void *mine = expose(calloc(1, BULK), BULK, READ_WRITE), *theirs;
    void *peer = swap_cards(mine, &theirs), *myself;
    link_up(child, peer);
    if (!child)
        pause();
    struct op *answer = new_op(), *get = new_op(), *op = new_op(), *any = new_op();
    stop(child);
    await_request(any);
    await_reply(answer, peer, 1);
    transfer(na->get, get, mine, theirs, 0, BULK, peer);
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    CHECK(finish(answer) == UNREACHABLE && finish(get) == UNREACHABLE);
    request(op, peer, 0, 2, 8);
    CHECK(finish(op) == UNREACHABLE && any->pending);
    CHECK(na->self(&class, &myself) == OK);
    request(op, myself, 0, 3, 8);
    CHECK(finish(op) == OK && finish(any) == OK && any->report.tag == 3);
    close_class();
}

/* These are enough for the plugin to sweep its addresses twice. The first is still held then. */
CASE(clients_come_and_go)
{
    enum { CLIENTS = 140 };
    pid_t child = split();
    wishes.key = "a secret";
    wishes.host = child ? "127.0.0.1:7452" : "127.0.0.1";
    void *first = NULL, *server;
    if (child)
        open_class();
    meet();
    for (uint32_t tag = 0; tag < CLIENTS; tag++) {
        if (!child)
            open_class();
        struct op *in = new_op(), *out = new_op();
        if (child) {
            await_request(in);
            CHECK(finish(in) == OK && in->report.tag == tag);
            reply(out, in->report.source, tag, 0);
            if (first)
                na->addr_free(&class, in->report.source);
            else
                first = in->report.source;
        } else {
            CHECK(na->lookup(&class, "127.0.0.1:7452", &server) == OK);
            await_reply(in, server, tag);
            request(out, server, 0, tag, 0);
        }
        CHECK(finish(out) == OK && finish(in) == OK);
        if (!child)
            close_class();
    }
    if (child) {
        struct op *op = new_op();
        reply(op, first, 0, 0);
        CHECK(finish(op) == UNREACHABLE);
        close_class();
    }
    join(child);
}

CASE(an_oversized_request_does_not_use_up_a_receive)
{
    pid_t child = split();
    wishes.max_unexpected = child ? 2 * MESSAGE : 0;
    open_class();
    void *peer = swap_cards(NULL, NULL);
    struct op *op = new_op();
    if (child) {
        request(op, peer, 0, 1, 2 * MESSAGE);
        CHECK(finish(op) == OK);
        request(op, peer, 0, 2, 8);
    } else {
        await_request(op);
    }
    CHECK(finish(op) == OK && (child || op->report.tag == 2));
    meet();
    close_class();
    join(child);
}

CASE(a_firewalled_client_is_never_dialled)
{
    pid_t child = split();
    setenv("SPINWIRE_FIREWALLED", child ? "false" : "true", 1);
    open_class();
    CHECK(na->has_feature(&class, FIREWALL_FEATURE) == !child);
    unsigned char bytes[8];
    fill(bytes, 8, !child);
    void *mine = expose(bytes, 8, READ_WRITE), *theirs, *peer = swap_cards(mine, &theirs);
    struct op *op = new_op();
    if (child) {
        /* The client does listen, so a dial would succeed. */
        transfer(na->get, op, mine, theirs, 0, 8, peer);
        CHECK(finish(op) == FIREWALL);
    }
    meet();
    link_up(!child, peer);
    if (child) {
        transfer(na->get, op, mine, theirs, 0, 8, peer);
        CHECK(finish(op) == OK && holds(bytes, 8, 1));
    }
    meet();
    close_class();
    join(child);
}

/* 200 MB of replies are far more than the engine would hold for their receives. */
CASE(late_replies_use_no_memory)
{
    enum { LATE = 50000, MOST_KIB = 16 << 10 };
    pid_t child = split();
    open_class();
    void *peer = swap_cards(NULL, NULL);
    link_up(child, peer);
    struct op *op = new_op();
    long before = usage().ru_maxrss;
    if (child) {
        await_reply(op, peer, 0);
        cancel(op);
        CHECK(finish(op) == CANCELED);
        await_reply(op, peer, LATE);
    }
    meet();
    for (uint32_t tag = 0; !child && tag <= LATE; tag++) {
        reply(op, peer, tag, MESSAGE);
        CHECK(finish(op) == OK);
    }
    if (child) {
        CHECK(finish(op) == OK && usage().ru_maxrss - before < MOST_KIB);
        await_reply(op, peer, LATE - 1);
        poll_for(0.05);
        cancel(op);
        CHECK(finish(op) == CANCELED);
    }
    meet();
    close_class();
    join(child);
}

CASE(an_idle_server_sleeps)
{
    pid_t child = split();
    open_class();
    void *peer = swap_cards(NULL, NULL);
    link_up(child, peer);
    struct op *op = new_op();
    double before = cpu_seconds();
    long naps = usage().ru_nvcsw;
    if (child) {
        await_request(op);
    } else {
        usleep(500000);
        request(op, peer, 0, 1, 8);
    }
    CHECK(finish(op) == OK);
    CHECK(!child || (cpu_seconds() - before < 0.1 && usage().ru_nvcsw - naps < 100));
    meet();
    close_class();
    join(child);
}
