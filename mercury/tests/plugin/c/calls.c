/* Messages, addresses and memory, when nothing goes wrong. */

#include "harness.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, ROUNDS = 600, BULK = 3 << 20 };

static size_t size_of(uint32_t tag)
{
    return tag % 97 ? tag % 41 : MESSAGE;
}

/* Answers nothing before it has a whole window of requests, and then in an order of its own. */
static void serve(struct context *own, unsigned rounds)
{
    struct op *in[WINDOW], *out = new_op();
    out->context = own;
    for (int at = 0; at < WINDOW; at++)
        (in[at] = new_op())->context = own;
    while (rounds--) {
        for (int at = 0; at < WINDOW; at++)
            await_request(in[at]);
        for (int at = 0; at < WINDOW; at++)
            CHECK(finish(in[at]) == OK);
        for (int step = 0; step < WINDOW; step++) {
            int at = step * 37 % WINDOW;
            struct report got = in[at]->report;
            CHECK(got.kind == 1 && got.len == size_of(got.tag));
            CHECK(holds(in[at]->bytes, got.len, got.tag));
            fill(out->bytes, got.len, ~got.tag);
            reply(out, got.source, got.tag, got.len);
            na->addr_free(&class, got.source);
            CHECK(finish(out) == OK);
        }
    }
}

static void call(void *server, struct context *own, uint8_t target, unsigned rounds)
{
    struct op *in[WINDOW], *out = new_op();
    out->context = own;
    for (int at = 0; at < WINDOW; at++)
        (in[at] = new_op())->context = own;
    for (uint32_t first = UINT32_MAX - 1000 - (target << 24); rounds--; first += WINDOW) {
        for (uint32_t at = 0, tag = first; at < WINDOW; at++, tag++) {
            await_reply(in[at], server, tag);
            fill(out->bytes, size_of(tag), tag);
            request(out, server, target, tag, size_of(tag));
            CHECK(finish(out) == OK);
        }
        for (uint32_t at = 0, tag = first; at < WINDOW; at++, tag++) {
            CHECK(finish(in[at]) == OK && in[at]->report.len == size_of(tag));
            CHECK(holds(in[at]->bytes, size_of(tag), ~tag));
        }
    }
}

CASE(replies_find_their_calls)
{
    pid_t child = split();
    open_class();
    void *peer = swap_cards(NULL, NULL);
    if (child)
        call(peer, &context, 0, ROUNDS);
    else
        serve(&context, ROUNDS);
    close_class();
    join(child);
}

static void *callee;

static void *work_on_context(void *number)
{
    struct context own = { 0 };
    uint8_t id = (uintptr_t)number;
    CHECK(na->context_create(&class, &own, &own.plugin, id) == OK);
    if (callee)
        call(callee, &own, id, ROUNDS / 10);
    else
        serve(&own, ROUNDS / 10);
    CHECK(na->context_destroy(&class, own.plugin) == OK);
    return NULL;
}

CASE(each_thread_has_its_context)
{
    pid_t child = split();
    wishes.max_contexts = 3;
    open_class();
    void *peer = swap_cards(NULL, NULL);
    callee = child ? peer : NULL;
    struct op *bystander = new_op();
    await_request(bystander);
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, work_on_context, (void *)1));
    work_on_context((void *)2);
    CHECK(!pthread_join(other, NULL) && na->context_destroy(&class, context.plugin) == BUSY);
    cancel(bystander);
    CHECK(finish(bystander) == CANCELED);
    close_class();
    join(child);
}

/* The server is told nothing of its client but through the plugin, which knows it by HOST:PORT. */
CASE(a_callers_address_can_be_passed_on)
{
    pid_t child = split();
    wishes.key = "a secret";
    wishes.host = child ? "lo" : "localhost:7451";
    open_class();
    struct op *op = new_op();
    char name[256], told[256];
    size_t size = sizeof name;
    void *addr, *copy;
    meet();
    if (child) {
        CHECK(na->self(&class, &addr) == OK && na->is_self(&class, addr));
        CHECK(na->to_string(&class, name, &size, addr) == OK && size == strlen(name) + 1);
        size--;
        CHECK(na->to_string(&class, told, &size, addr) == OVERFLOW);
        tell(name, sizeof name);
        CHECK(na->lookup(&class, "tcp://no port", &addr) == INVALID);
        CHECK(na->lookup(&class, "tcp://127.0.0.1:7451", &addr) == OK);
        request(op, addr, 0, 1, 0);
        CHECK(finish(op) == OK);
    } else {
        await_request(op);
        CHECK(finish(op) == OK && !na->is_self(&class, addr = op->report.source));
        hear(told, sizeof told);
        CHECK(na->to_string(&class, name, &size, addr) == OK && !strcmp(name, told));
        size = na->addr_size(&class, addr);
        CHECK(na->addr_serialize(&class, name, size, addr) == OK);
        CHECK(na->addr_deserialize(&class, &copy, name, size - 1, 0) == OVERFLOW);
        CHECK(na->addr_deserialize(&class, &copy, name, size, 0) == OK);
        CHECK(na->same(&class, addr, copy));
        CHECK(na->dup(&class, addr, &copy) == OK && na->same(&class, addr, copy));
    }
    meet();
    close_class();
    join(child);
}

CASE(puts_and_gets_keep_to_their_handles)
{
    pid_t child = split();
    open_class();
    unsigned char *bytes = calloc(2, BULK), *fixed = bytes + BULK;
    fill(fixed, BULK, !child);
    void *open = expose(bytes, BULK, READ_WRITE), *read_only = expose(fixed, BULK, READ_ONLY);
    void *their_open, *their_read_only, *peer = swap_cards(open, &their_open);
    swap_cards(read_only, &their_read_only);
    struct op *op = new_op();
    for (size_t len = 1; len < BULK; len *= 8) {
        if (child) {
            transfer(na->get, op, open, their_read_only, 0, len, peer);
            CHECK(finish(op) == OK && holds(bytes, len, 1) && !bytes[len]);
            transfer(na->put, op, read_only, their_open, 5, len, peer);
            CHECK(finish(op) == OK);
        }
        meet();
        CHECK(child || (holds(bytes + 5, len, 0) && !bytes[4] && !bytes[5 + len]));
        meet();
    }
    if (child) {
        transfer(na->put, op, open, their_read_only, 0, 8, peer);
        CHECK(finish(op) == PERMISSION);
        transfer(na->get, op, open, their_open, BULK - 4, 8, peer);
        CHECK(finish(op) == OVERFLOW);
        CHECK(na->get(&class, &context, NULL, NULL, open, 1, their_open, 0, BULK, peer, 0, op->id) ==
              OVERFLOW);
    }
    meet();
    CHECK(child || (holds(fixed, BULK, 1) && na->mem_deregister(&class, open) == OK));
    meet();
    if (child) {
        transfer(na->get, op, open, their_open, 0, 8, peer);
        CHECK(finish(op) == NO_ENTRY);
    }
    meet();
    na->handle_free(&class, open);
    na->handle_free(&class, read_only);
    na->handle_free(&class, their_open);
    close_class();
    join(child);
}

CASE(completed_sends_survive_an_exit)
{
    pid_t child = split();
    open_class();
    void *peer = swap_cards(NULL, NULL);
    struct op *op = new_op();
    for (uint32_t tag = 0; tag < WINDOW; tag++) {
        if (child)
            await_request(op);
        else
            request(op, peer, 0, tag, 8);
        CHECK(finish(op) == OK && (!child || op->report.tag == tag));
    }
    join(child);
}

CASE(refuses_what_it_cannot_serve)
{
    struct listed *list;
    CHECK(na->list(&wishes, &list) == OK && !strcmp(list->protocol, wishes.protocol) && !list->next);
    CHECK(na->list(NULL, &list) == OK && list->next && !na->has_protocol("udp"));
    wishes.host = "127.0.0.1:70000";
    CHECK(na->initialize(&class, &wishes, true) != OK);
    na_version = 5;
    CHECK(na->initialize(&class, &wishes, true) == NO_PROTOCOL);
}
