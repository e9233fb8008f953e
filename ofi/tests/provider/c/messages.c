/* Sends and receives, as fi_msg(3), fi_tagged(3) and fi_cq(3) describe them. */
#include "harness.h"

#include <signal.h>

static const size_t SIZES[] = {0, 1, SMALL, 8193, 32000, 70000, LARGE};
#define EACH_SIZE(size) for (size_t at = 0, size; at < sizeof SIZES / sizeof *SIZES && (size = SIZES[at], 1); at++)

CASE(entries_describe_each_message) {
    start();
    EACH_SIZE(size) {
        char *bytes = pattern(size, first);
        if (first) {
            OK(fi_tsenddata(ep, bytes, size, NULL, ~0ULL - size, peer, 0x8000000000000a05, CONTEXT(1)));
            EQUAL(success(CONTEXT(1)).flags, FI_TAGGED | FI_SEND);
            OK(fi_send(ep, bytes, size, NULL, peer, CONTEXT(2)));
            EQUAL(success(CONTEXT(2)).flags, FI_MSG | FI_SEND);
            continue;
        }
        struct fi_cq_tagged_entry entry;
        fi_addr_t source = FI_ADDR_NOTAVAIL;
        OK(fi_trecv(ep, bytes, size, NULL, FI_ADDR_UNSPEC, 0x8000000000000005, 0xf00, CONTEXT(3)));
        EQUAL(fi_cq_sreadfrom(cq, &entry, 1, &source, NULL, -1), 1);
        EQUAL(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
        CHECK(source == peer && entry.len == size && entry.tag == 0x8000000000000a05 && entry.data == ~0ULL - size);
        CHECK(has_pattern(bytes, size, 1));
        OK(fi_recv(ep, memset(bytes, 0, size), size, NULL, peer, CONTEXT(4)));
        entry = success(CONTEXT(4));
        CHECK(entry.flags == (FI_MSG | FI_RECV) && entry.data == 0 && has_pattern(bytes, size, 1));
    }
}

CASE(a_directed_receive_passes_over_other_sources) {
    start_linked();
    char name[FI_NAME_MAX], from_peer = 0, from_anyone = 0;
    fi_addr_t self, source;
    struct fi_cq_tagged_entry entry;
    OK(fi_getname(&ep->fid, name, &(size_t){sizeof name}));
    EQUAL(fi_av_insert(av, name, 1, &self, 0, NULL), 1);
    OK(fi_recv(ep, &from_peer, 1, NULL, peer, CONTEXT(1)));
    OK(fi_inject(ep, "s", 1, self));
    silence();
    meet();
    OK(fi_inject(ep, "p", 1, peer));
    success(CONTEXT(1));
    OK(fi_recv(ep, &from_anyone, 1, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
    EQUAL(fi_cq_sreadfrom(cq, &entry, 1, &source, NULL, -1), 1);
    CHECK(from_peer == 'p' && from_anyone == 's' && source == self);
}

CASE(delivery_needs_the_peer_but_no_receive) {
    start_linked();
    char *bytes = pattern(SMALL, first);
    if (first) {
        signal_second(SIGSTOP);
        OK(send_with(FI_DELIVERY_COMPLETE, bytes, SMALL, 1, CONTEXT(1)));
        OK(send_with(FI_INJECT_COMPLETE, bytes, SMALL, 2, CONTEXT(2)));
        success(CONTEXT(2));
        silence();
        signal_second(SIGCONT);
        success(CONTEXT(1));
        OK(send_with(FI_FENCE | FI_DELIVERY_COMPLETE, bytes, SMALL, 3, CONTEXT(3)));
        success(CONTEXT(3));
    }
    meet();
    for (int tag = 1; tag <= 3 && !first; tag++) {
        OK(receive_with(FI_PEEK, NULL, 0, tag, CONTEXT(1)));
        success(CONTEXT(1));
        OK(receive_with(0, memset(bytes, 0, SMALL), SMALL, tag, CONTEXT(1)));
        success(CONTEXT(1));
        CHECK(has_pattern(bytes, SMALL, 1));
    }
}

CASE(vectors_gather_and_scatter) {
    start();
    EACH_SIZE(size) {
        char *bytes = pattern(size, first);
        size_t cut = size / (first ? 3 : 2);
        struct iovec parts[] = {{bytes, cut}, {NULL, 0}, {bytes + cut, size - cut}};
        OK(first ? fi_sendv(ep, parts, NULL, 3, peer, CONTEXT(1)) : fi_recvv(ep, parts, NULL, 3, peer, CONTEXT(1)));
        success(CONTEXT(1));
        CHECK(has_pattern(bytes, size, 1));
    }
}

CASE(truncation_gives_len_and_olen) {
    start();
    EACH_SIZE(size) {
        char *bytes = pattern(size + 7, first), beyond = bytes[size];
        if (first) {
            OK(fi_tsenddata(ep, bytes, size + 7, NULL, 99, peer, 5, CONTEXT(1)));
            success(CONTEXT(1));
            continue;
        }
        OK(receive_with(0, bytes, size, 5, CONTEXT(1)));
        struct fi_cq_err_entry entry = failure(CONTEXT(1), FI_ETRUNC);
        CHECK(entry.len == size && entry.olen == 7 && entry.tag == 5 && entry.data == 99);
        CHECK(has_pattern(bytes, size, 1) && bytes[size] == beyond);
        CHECK(strstr(fi_cq_strerror(cq, entry.prov_errno, entry.err_data, NULL, 0), "longer than the buffer"));
    }
}

CASE(peek_claim_and_discard) {
    start();
    EACH_SIZE(size) {
        if (first) {
            for (int seed = 1; seed <= 4; seed++) OK(send_with(0, pattern(size, seed), size, 7, CONTEXT(1)));
            OK(fi_tinject(ep, NULL, 0, peer, 8));
            for (int sends = 0; sends < 4; sends++) success(CONTEXT(1));
            meet();
            continue;
        }
        struct fi_context kept, dropped, other;
        char *bytes = pattern(size, 0);
        OK(receive_with(0, NULL, 0, 8, &other));
        success(&other);
        OK(receive_with(FI_PEEK, NULL, 0, 7, &other));
        struct fi_cq_tagged_entry entry = success(&other);
        CHECK(entry.len == size && entry.tag == 7 && entry.buf == NULL);
        OK(receive_with(FI_PEEK | FI_CLAIM, NULL, 0, 7, &kept));
        EQUAL(success(&kept).len, size);
        OK(receive_with(FI_PEEK | FI_DISCARD, NULL, 0, 7, &other));
        success(&other);
        OK(receive_with(FI_PEEK | FI_CLAIM, NULL, 0, 7, &dropped));
        success(&dropped);
        OK(receive_with(FI_CLAIM | FI_DISCARD, NULL, 0, 0, &dropped));
        success(&dropped);
        OK(receive_with(0, bytes, size, 7, &other));
        success(&other);
        CHECK(has_pattern(bytes, size, 4));
        OK(receive_with(FI_PEEK, NULL, 0, 7, &other));
        failure(&other, FI_ENOMSG);
        OK(receive_with(FI_CLAIM, bytes, size, 0, &kept));
        success(&kept);
        CHECK(has_pattern(bytes, size, 1));
        EQUAL(receive_with(FI_CLAIM, bytes, size, 0, &kept), -FI_EINVAL);
        meet();
    }
}

CASE(one_buffer_takes_many_messages) {
    enum { FIT = 9 };
    start();
    if (first) {
        for (int seed = 0; seed <= FIT; seed++) OK(fi_inject(ep, pattern(SMALL, seed), SMALL, peer));
        return;
    }
    char buffer[10 * SMALL];
    struct fi_msg message = {&(struct iovec){buffer, sizeof buffer}, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(1), 0};
    OK(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){SMALL}, sizeof(size_t)));
    for (int seed = 0; seed <= FIT; seed++) {
        if (seed == FIT) EQUAL(success(CONTEXT(1)).flags, FI_MULTI_RECV);
        if (seed % FIT == 0) OK(fi_recvmsg(ep, &message, FI_MULTI_RECV));
        struct fi_cq_tagged_entry entry = success(CONTEXT(1));
        CHECK(entry.flags == (FI_MSG | FI_RECV) && entry.len == SMALL && has_pattern(entry.buf, SMALL, seed));
    }
    OK(fi_cancel(&ep->fid, CONTEXT(1)));
    CHECK(failure(CONTEXT(1), FI_ECANCELED).flags & FI_MULTI_RECV);
}

CASE(selective_completion_still_counts) {
    enum { ROUNDS = 3000 };
    bind_flags = FI_SELECTIVE_COMPLETION;
    counted = FI_SEND | FI_RECV;
    start();
    char byte = first;
    for (int round = 0; round < ROUNDS; round++)
        if (!first) OK(fi_trecv(ep, &byte, 1, NULL, peer, 1, 0, CONTEXT(1)));
        else OK(round % 2 ? fi_tinject(ep, &byte, 1, peer, 1) : fi_tsend(ep, &byte, 1, NULL, peer, 1, CONTEXT(1)));
    OK(fi_cntr_wait(counter, ROUNDS, -1));
    EQUAL(fi_cntr_wait(counter, ROUNDS + 1, 10), -FI_ETIMEDOUT);
    EQUAL(byte, 1);
    silence();
    OK(first ? send_with(0, "ab", 2, 1, CONTEXT(2)) : fi_trecv(ep, &byte, 1, NULL, peer, 1, 0, CONTEXT(2)));
    first ? (void)success(CONTEXT(2)) : (void)failure(CONTEXT(2), FI_ETRUNC);
    EQUAL(fi_cntr_read(counter), ROUNDS + first);
    EQUAL(fi_cntr_readerr(counter), !first);
}

CASE(a_match_needs_a_receive_and_a_fence_waits_for_it) {
    start_linked();
    if (first) {
        OK(send_with(FI_MATCH_COMPLETE, "a", 1, 1, CONTEXT(1)));
        OK(send_with(FI_FENCE, "b", 1, 2, CONTEXT(2)));
    } else {
        OK(receive_with(0, malloc(1), 1, 2, CONTEXT(2)));
    }
    silence();
    meet();
    char byte;
    if (!first) OK(receive_with(0, &byte, 1, 1, CONTEXT(1)));
    success(CONTEXT(1));
    success(CONTEXT(2));
}
