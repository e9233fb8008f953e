/* The promises prompt, bounded, closed, private and released, as a libfabric program sees them. */
#include "harness.h"

/* Both processes send a large message to the other, and check the one that they get. */
static void trade(void) {
    char *bytes = pattern(LARGE, 0);
    OK(receive_with(0, bytes, LARGE, 1, CONTEXT(1)));
    OK(send_with(0, pattern(LARGE, 1 + first), LARGE, 1, CONTEXT(1)));
    success(CONTEXT(1));
    success(CONTEXT(1));
    CHECK(has_pattern(bytes, LARGE, 2 - first));
}

CASE(prompt_an_absent_peer_is_an_error_and_others_carry_on) {
    hints->addr_format = FI_SOCKADDR_IN;
    start();
    /* Nothing listens on the first, and nothing has the second address. */
    static const struct { const char *host; int error; } absent[] = {{"192.0.2.1", FI_ECONNREFUSED}, {"192.0.2.77", FI_EHOSTUNREACH}};
    for (int at = 0; at < 2; at++) {
        fi_addr_t nobody;
        double began = seconds();
        char byte;
        EQUAL(fi_av_insertsvc(av, absent[at].host, "7", &nobody, 0, NULL), 1);
        OK(fi_recv(ep, &byte, 1, NULL, nobody, CONTEXT(2)));
        OK(fi_send(ep, "a", 1, NULL, nobody, CONTEXT(2)));
        OK(fi_read(ep, &byte, 1, NULL, nobody, 0, KEY, CONTEXT(2)));
        for (int entries = 0; entries < 3; entries++) failure(CONTEXT(2), absent[at].error);
        CHECK(seconds() - began < 10);
        meet();
        trade();
    }
}

CASE(bounded_a_cap_holds_the_sender_back_and_loses_nothing) {
    enum { HEADERS = 64, LEN = 4096, COUNT = 5 * HEADERS, URGENT = 1 << 20 };
    setenv("SPINWIRE_UNEXPECTED_HEADERS", "64", 1);
    setenv("SPINWIRE_UNEXPECTED_BYTES", "16k", 1);
    start_linked();
    char *bytes = pattern(LEN, first);
    if (first) {
        int sent = 0;
        ssize_t refusal;
        /* The receiver is away, so the sender is held back by its own copies. */
        while (!(refusal = fi_tinject(ep, pattern(LEN, sent), LEN, peer, sent))) CHECK(++sent <= HEADERS);
        EQUAL(refusal, -FI_EAGAIN);
        for (double end = seconds() + 0.3; seconds() < end;)
            if (!fi_tinject(ep, pattern(LEN, sent), LEN, peer, sent)) CHECK(++sent <= HEADERS);
        meet();
        for (; sent <= COUNT; sent++) {
            bytes = pattern(LEN, sent);
            uint64_t tag = sent < COUNT ? sent : URGENT;
            while ((refusal = fi_tinject(ep, bytes, LEN, peer, tag))) EQUAL(refusal, -FI_EAGAIN);
        }
        return;
    }
    meet();
    /* It is behind far more than either cap, and the receiver sleeps while it waits. */
    struct fi_cq_tagged_entry entry;
    OK(receive_with(0, bytes, LEN, URGENT, CONTEXT(1)));
    EQUAL(fi_cq_sread(cq, &entry, 1, NULL, -1), 1);
    CHECK(entry.tag == URGENT && has_pattern(bytes, LEN, COUNT));
    for (int tag = 0; tag < COUNT; tag++) {
        OK(fi_trecv(ep, bytes, LEN, NULL, peer, 0, ~0ULL, CONTEXT(1)));
        EQUAL(success(CONTEXT(1)).tag, tag);
        CHECK(has_pattern(bytes, LEN, tag));
    }
}

CASE(closed_a_send_arrives_though_no_link_existed_at_the_close) {
    start();
    char *bytes = pattern(SMALL, first);
    if (first) {
        OK(fi_tinject(ep, bytes, SMALL, peer, 1));
        close_endpoint();
    }
    meet();
    if (first) return;
    OK(fi_trecv(ep, bytes, SMALL, NULL, peer, 1, 0, CONTEXT(1)));
    success(CONTEXT(1));
    CHECK(has_pattern(bytes, SMALL, 1));
}

/* The first process is refused by `address`, and the second gets nothing. */
static void is_refused(fi_addr_t address) {
    char byte = 0;
    if (first) {
        OK(fi_tsend(ep, "a", 1, NULL, address, 1, CONTEXT(1)));
        failure(CONTEXT(1), FI_ECONNREFUSED);
    } else {
        OK(receive_with(0, &byte, 1, 1, CONTEXT(1)));
    }
    meet();
    if (!first) {
        silence();
        OK(fi_cancel(&ep->fid, CONTEXT(1)));
        failure(CONTEXT(1), FI_ECANCELED);
        EQUAL(byte, 0);
    }
    meet();
}

CASE(private_a_name_with_another_token_gets_no_link) {
    enum { IN_THE_TOKEN = 12 };
    start();
    char name[FI_NAME_MAX];
    fi_addr_t altered;
    OK(fi_av_lookup(av, peer, name, &(size_t){sizeof name}));
    name[IN_THE_TOKEN] ^= 1;
    EQUAL(fi_av_insert(av, name, 1, &altered, 0, NULL), 1);
    is_refused(altered);
    trade();
}

CASE(private_a_socket_address_needs_the_same_key) {
    hints->addr_format = FI_SOCKADDR_IN;
    setenv("SPINWIRE_KEY", first ? "one" : "another", 1);
    start();
    is_refused(peer);
    close_endpoint();
    setenv("SPINWIRE_KEY", "one", 1);
    start();
    trade();
}

CASE(released_a_closed_region_is_never_written) {
    start_linked();
    char *memory = pattern(LARGE, 0), *source = pattern(LARGE, 1);
    struct fid_mr *region = expose(memory, LARGE, FI_REMOTE_WRITE);
    meet();
    if (!first) {
        struct fi_cq_tagged_entry entry;
        do OK(fi_write(ep, source, LARGE, NULL, peer, 0, KEY, CONTEXT(1)));
        while (fi_cq_sread(cq, &entry, 1, NULL, -1) == 1);
        failure(CONTEXT(1), FI_EKEYREJECTED);
    } else {
        while (((volatile char *)memory)[SMALL] != source[SMALL]) usleep(100);
    }
    OK(fi_close(&region->fid));
    memcpy(memory, pattern(LARGE, 2), LARGE);
    meet();
    CHECK(has_pattern(memory, LARGE, 2));
}
