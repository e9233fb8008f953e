/* Remote memory, as fi_rma(3), fi_atomic(3) and fi_mr(3) describe it. The target never polls
 * unless it expects an entry. */
#include "harness.h"

static const uint64_t BOTH = FI_REMOTE_READ | FI_REMOTE_WRITE;

static ssize_t write_with(uint64_t flags, void *bytes, size_t len, void *context) {
    struct fi_msg_rma message = {&(struct iovec){bytes, len}, NULL, 1, peer, &(struct fi_rma_iov){0, len, KEY}, 1, context, 42};
    return fi_writemsg(ep, &message, flags);
}

CASE(a_delivered_write_is_visible) {
    start();
    char *memory = pattern(LARGE, 0);
    struct fid_mr *region = expose(memory, LARGE, BOTH);
    for (size_t len = 3; len <= LARGE; len *= 32) {
        meet();
        if (first) {
            OK(write_with(FI_DELIVERY_COMPLETE, pattern(len, len % 7), len, CONTEXT(1)));
            EQUAL(success(CONTEXT(1)).flags, FI_RMA | FI_WRITE);
        }
        meet();
        if (first) {
            OK(fi_read(ep, memory, len, NULL, peer, 0, KEY, CONTEXT(2)));
            EQUAL(success(CONTEXT(2)).flags, FI_RMA | FI_READ);
        }
        CHECK(has_pattern(memory, len, len % 7));
    }
    meet();
    OK(fi_close(&region->fid));
}

CASE(a_region_is_made_from_attributes) {
    start();
    char *memory = pattern(SMALL, first);
    struct fi_mr_attr wanted = {.mr_iov = &(struct iovec){memory, SMALL}, .iov_count = 1, .access = BOTH, .requested_key = KEY};
    struct fid_mr *region;
    OK(fi_mr_regattr(domain, &wanted, 0, &region));
    meet();
    char *copy = pattern(SMALL, 2);
    OK(fi_read(ep, copy, SMALL, NULL, peer, 0, KEY, CONTEXT(1)));
    success(CONTEXT(1));
    CHECK(has_pattern(copy, SMALL, !first));
    meet();
    OK(fi_close(&region->fid));
}

CASE(write_data_and_fenced_sends_follow_the_bytes) {
    start();
    char *memory = pattern(LARGE, 0);
    struct fid_mr *region = expose(memory, LARGE, BOTH);
    meet();
    if (first) {
        OK(write_with(FI_REMOTE_CQ_DATA, pattern(LARGE, 1), LARGE, CONTEXT(1)));
        success(CONTEXT(1));
        meet();
        OK(write_with(0, pattern(LARGE, 2), LARGE, CONTEXT(2)));
        OK(send_with(FI_FENCE, NULL, 0, 1, CONTEXT(3)));
        success(CONTEXT(2));
        success(CONTEXT(3));
    } else {
        struct fi_cq_tagged_entry entry = success(NULL);
        EQUAL(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        CHECK(entry.data == 42 && entry.len == LARGE && has_pattern(memory, LARGE, 1));
        meet();
        OK(receive_with(0, NULL, 0, 1, CONTEXT(1)));
        success(CONTEXT(1));
        CHECK(has_pattern(memory, LARGE, 2));
    }
    OK(fi_close(&region->fid));
}

CASE(an_order_that_was_asked_for_is_kept) {
    hints->tx_attr->msg_order = FI_ORDER_RAW | FI_ORDER_WAW;
    start();
    char *memory = pattern(LARGE, 0);
    struct fid_mr *region = expose(memory, LARGE, BOTH);
    meet();
    if (first) {
        OK(write_with(0, pattern(LARGE, 1), LARGE, CONTEXT(1)));
        OK(write_with(0, pattern(SMALL, 2), SMALL, CONTEXT(1)));
        OK(fi_read(ep, memory, SMALL, NULL, peer, 0, KEY, CONTEXT(1)));
        for (int entries = 0; entries < 3; entries++) success(CONTEXT(1));
    }
    meet();
    CHECK(has_pattern(memory, SMALL, 2));
    OK(fi_close(&region->fid));
}

CASE(bad_accesses_are_error_entries) {
    counted = FI_READ | FI_WRITE;
    start();
    char *memory = pattern(SMALL, 0), byte;
    struct fid_mr *region = expose(memory, SMALL, FI_REMOTE_READ), *twin;
    EQUAL(fi_mr_reg(domain, &byte, 1, BOTH, 0, KEY, 0, &twin, NULL), -FI_ENOKEY);
    meet();
    if (first) {
        OK(fi_inject_write(ep, "x", 1, peer, 0, KEY));
        failure(NULL, FI_EACCES);
        OK(fi_read(ep, &byte, 1, NULL, peer, SMALL, KEY, CONTEXT(1)));
        failure(CONTEXT(1), FI_EACCES);
        OK(fi_read(ep, &byte, 1, NULL, peer, SMALL - 1, KEY, CONTEXT(2)));
        success(CONTEXT(2));
        EQUAL(byte, memory[SMALL - 1]);
    }
    meet();
    OK(fi_close(&region->fid));
    meet();
    CHECK(has_pattern(memory, SMALL, 0));
    if (!first) return;
    OK(fi_read(ep, &byte, 1, NULL, peer, 0, KEY, CONTEXT(3)));
    failure(CONTEXT(3), FI_EKEYREJECTED);
    CHECK(fi_cntr_read(counter) == 1 && fi_cntr_readerr(counter) == 3);
}

CASE(atomics_apply_in_order_and_fetch) {
    start();
    int64_t words[2] = {10, 20}, old[2], add[2] = {1, -2};
    struct fid_mr *region = expose(words, sizeof words, BOTH);
    size_t most;
    EQUAL(fi_atomicvalid(ep, FI_DOUBLE, FI_BOR, &most), -FI_EOPNOTSUPP);
    OK(fi_atomicvalid(ep, FI_INT64, FI_SUM, &most));
    EQUAL(fi_atomic(ep, add, most + 1, NULL, peer, 0, KEY, FI_INT64, FI_SUM, NULL), -FI_EMSGSIZE);
    meet();
    if (first) {
        OK(fi_inject_atomic(ep, add, 2, peer, 0, KEY, FI_INT64, FI_SUM));
        struct fi_ioc swapped[] = {{&old[1], 1}, {&old[0], 1}};
        OK(fi_fetch_atomicv(ep, &(struct fi_ioc){add, 2}, NULL, 1, swapped, NULL, 2, peer, 0, KEY, FI_INT64, FI_SUM, CONTEXT(1)));
        EQUAL(success(CONTEXT(1)).flags, FI_ATOMIC | FI_READ);
        CHECK(old[1] == 11 && old[0] == 18 && add[0] == 1);
        int64_t expected[] = {12, 0}, new[] = {77, 88};
        OK(fi_compare_atomic(ep, new, 2, NULL, expected, NULL, old, NULL, peer, 0, KEY, FI_INT64, FI_CSWAP, CONTEXT(2)));
        success(CONTEXT(2));
        CHECK(old[0] == 12 && old[1] == 16);
        OK(fi_fetch_atomic(ep, NULL, 2, NULL, words, NULL, peer, 0, KEY, FI_INT64, FI_ATOMIC_READ, CONTEXT(3)));
        success(CONTEXT(3));
    }
    meet();
    CHECK(words[0] == 77 && words[1] == 16);
    OK(fi_close(&region->fid));
}

CASE(a_region_may_be_the_whole_address_space) {
    /* A fork leaves these at the same address in both processes. */
    static char target[LARGE];
    static uint64_t word;
    start_linked();
    struct fid_mr *region = expose(NULL, UINT64_MAX, FI_REMOTE_READ | FI_REMOTE_WRITE);
    meet();
    if (first) {
        char *bytes = pattern(LARGE, 1);
        size_t lengths[] = {SMALL, LARGE};
        for (int at = 0; at < 2; at++) {
            OK(fi_write(ep, bytes, lengths[at], NULL, peer, (uintptr_t)target, KEY, CONTEXT(1)));
            success(CONTEXT(1));
            OK(fi_read(ep, target, lengths[at], NULL, peer, (uintptr_t)target, KEY, CONTEXT(2)));
            success(CONTEXT(2));
        }
        OK(fi_atomic(ep, &(uint64_t){7}, 1, NULL, peer, (uintptr_t)&word, KEY, FI_UINT64, FI_SUM, CONTEXT(3)));
        success(CONTEXT(3));
    }
    meet();
    CHECK(has_pattern(target, LARGE, 1));
    EQUAL(word, first ? 0 : 7);
    OK(fi_close(&region->fid));
}

CASE(a_raw_key_reaches_its_region) {
    start_linked();
    char byte = 0;
    struct fid_mr *region = expose(&byte, 1, FI_REMOTE_WRITE);
    uint8_t raw[16];
    uint64_t base = 1, key;
    size_t len = 0;
    EQUAL(fi_mr_raw_attr(region, &base, NULL, &len, 0), -FI_ETOOSMALL);
    CHECK(len <= sizeof raw);
    OK(fi_mr_raw_attr(region, &base, raw, &len, 0));
    EQUAL(fi_mr_map_raw(domain, base, raw, len - 1, &key, 0), -FI_EINVAL);
    OK(fi_mr_map_raw(domain, base, raw, len, &key, 0));
    meet();
    OK(fi_write(ep, "a", 1, NULL, peer, base, key, CONTEXT(1)));
    success(CONTEXT(1));
    meet();
    EQUAL(byte, 'a');
    OK(fi_mr_unmap_key(domain, key));
    OK(fi_close(&region->fid));
}

CASE(atomics_need_no_alignment) {
    start_linked();
    _Alignas(8) unsigned char bytes[24];
    struct fid_mr *region = expose(bytes + 1, sizeof bytes - 2, FI_REMOTE_READ | FI_REMOTE_WRITE);
    for (int offset = 0; offset < 15; offset++) {
        uint32_t before[2] = {0xffffff, 5}, added[2] = {1, 0x1000000}, after[2] = {0x1000000, 0x1000005}, old[2];
        unsigned char expected[sizeof bytes];
        memcpy((char *)memset(bytes, 9, sizeof bytes) + 1 + offset, before, sizeof before);
        memcpy((char *)memset(expected, 9, sizeof bytes) + 1 + offset, after, sizeof after);
        meet();
        OK(fi_fetch_atomic(ep, added, 2, NULL, old, NULL, peer, offset, KEY, FI_UINT32, FI_SUM, CONTEXT(1)));
        success(CONTEXT(1));
        meet();
        OK(memcmp(old, before, sizeof old));
        OK(memcmp(bytes, expected, sizeof bytes));
    }
    OK(fi_close(&region->fid));
}
