/* Peers that are stopped, dead, finished or behind a firewall; and cancelling. */
#include "harness.h"

#include <signal.h>
#include <sys/socket.h>

CASE(cancel_needs_no_help_from_the_peer) {
    start_linked();
    char *bytes = pattern(LARGE, 0);
    struct fid_mr *region = expose(bytes, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE);
    meet();
    if (first) {
        signal_second(SIGSTOP);
        OK(receive_with(0, bytes, SMALL, 1, CONTEXT(1)));
        OK(send_with(0, bytes + SMALL, LARGE / 4, 1, CONTEXT(2)));
        OK(fi_write(ep, bytes + SMALL, LARGE / 4, NULL, peer, 0, KEY, CONTEXT(3)));
        OK(fi_read(ep, bytes + LARGE / 2, LARGE / 2, NULL, peer, 0, KEY, CONTEXT(4)));
        OK(send_with(FI_DELIVERY_COMPLETE, "a", 1, 2, CONTEXT(5)));
        silence();
        for (int context = 5; context > 0; context--) {
            OK(fi_cancel(&ep->fid, CONTEXT(context)));
            failure(CONTEXT(context), FI_ECANCELED);
        }
        OK(fi_cancel(&ep->fid, CONTEXT(1)));
        signal_second(SIGCONT);
        OK(fi_tinject(ep, "b", 1, peer, 1));
    } else {
        meet();
        char last[2];
        OK(receive_with(0, last, 2, 3, CONTEXT(1)));
        success(CONTEXT(1));
        OK(receive_with(0, last, 2, 1, CONTEXT(2)));
        CHECK(success(CONTEXT(2)).len == 1 && last[0] == 'b');
    }
    if (first) {
        OK(fi_tinject(ep, NULL, 0, peer, 3));
        meet();
    }
    OK(fi_close(&region->fid));
}

CASE(a_dead_peer_is_an_error_entry) {
    start_linked();
    if (!first) pause();
    OK(fi_trecv(ep, NULL, 0, NULL, peer, 1, 0, CONTEXT(1)));
    OK(send_with(0, pattern(LARGE, 0), LARGE, 1, CONTEXT(1)));
    signal_second(SIGKILL);
    CHECK((failure(CONTEXT(1), FI_ECONNRESET).flags ^ failure(CONTEXT(1), FI_ECONNRESET).flags) == (FI_SEND | FI_RECV));
    OK(send_with(0, "a", 1, 1, CONTEXT(2)));
    failure(CONTEXT(2), FI_ECONNREFUSED);
    OK(fi_inject(ep, "a", 1, peer));
    EQUAL(failure(NULL, FI_ECONNREFUSED).flags, FI_MSG | FI_SEND);
}

CASE(a_goodbye_leaves_receives_pending) {
    start_linked();
    if (first) OK(fi_trecv(ep, NULL, 0, NULL, peer, 1, 0, CONTEXT(1)));
    meet();
    if (!first) close_endpoint();
    meet();
    if (!first) return;
    silence();
    OK(fi_trecv(ep, NULL, 0, NULL, peer, 1, 0, CONTEXT(2)));
    silence();
    for (int context = 1; context <= 2; context++) {
        OK(fi_cancel(&ep->fid, CONTEXT(context)));
        failure(CONTEXT(context), FI_ECANCELED);
    }
    OK(send_with(0, "a", 1, 1, CONTEXT(3)));
    failure(CONTEXT(3), FI_ESHUTDOWN);
}

/* The first process may not dial, and is refused with `error` until the second has. */
static void only_answer(uint64_t flags, int error) {
    char *bytes = pattern(LARGE, first);
    if (first) EQUAL(send_with(flags, bytes, LARGE, 1, CONTEXT(1)), -error);
    meet();
    OK(first ? receive_with(0, NULL, 0, 2, CONTEXT(2)) : send_with(0, NULL, 0, 2, CONTEXT(2)));
    success(CONTEXT(2));
    OK(first ? send_with(flags, bytes, LARGE, 1, CONTEXT(3)) : receive_with(0, bytes, LARGE, 1, CONTEXT(3)));
    success(CONTEXT(3));
    CHECK(has_pattern(bytes, LARGE, 1));
}

CASE(the_no_connect_flag_never_dials) {
    start();
    only_answer(NO_CONNECT, FI_ENOTCONN);
}

CASE(an_address_inserted_as_firewalled_is_never_dialled) {
    insert_flags = first ? FIREWALL_ADDR : 0;
    start();
    only_answer(0, EFIREWALLADDR);
}

CASE(an_endpoint_says_that_it_is_firewalled) {
    if (!first) setenv("SPINWIRE_FIREWALLED", "1", 1);
    start();
    int firewalled = -1;
    OK(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, OPT_FIREWALL_ADDR, &firewalled, &(size_t){sizeof firewalled}));
    EQUAL(firewalled, !first);
    only_answer(0, EFIREWALLADDR);
}

CASE(a_removed_address_can_be_inserted_again) {
    hints->addr_format = FI_SOCKADDR_IN;
    start_linked();
    char name[FI_NAME_MAX], text[FI_NAME_MAX];
    OK(fi_av_lookup(av, peer, name, &(size_t){sizeof name}));
    CHECK(strstr(fi_av_straddr(av, name, text, &(size_t){sizeof text}), "fi_sockaddr_in://192.0.2.1:"));
    OK(fi_av_remove(av, &peer, 1, 0));
    EQUAL(fi_inject(ep, "a", 1, peer), -FI_EINVAL);
    EQUAL(fi_av_insertsvc(av, "192.0.2.1", strrchr(text, ':') + 1, &peer, 0, NULL), 1);
    char byte = 0;
    OK(fi_recv(ep, &byte, 1, NULL, peer, CONTEXT(1)));
    OK(fi_inject(ep, "a", 1, peer));
    success(CONTEXT(1));
    EQUAL(byte, 'a');
}

/* Posts a receive for a large message that has been announced, and cancels it. */
static void cancel_once_matched(char *bytes, uint64_t tag, uint64_t flags) {
    struct fi_msg_tagged tagged = {&(struct iovec){bytes, LARGE}, NULL, 1, peer, tag, 0, CONTEXT(2), 0};
    struct fi_msg untagged = {&(struct iovec){bytes, 2 * LARGE}, NULL, 1, peer, CONTEXT(2), 0};
    OK(flags ? fi_recvmsg(ep, &untagged, flags) : fi_trecvmsg(ep, &tagged, 0));
    OK(fi_cancel(&ep->fid, CONTEXT(2)));
}

CASE(cancelling_a_matched_receive_loses_no_message) {
    /* The data must come from the sender, so that stopping the sender stalls it. */
    setenv("SPINWIRE_SINGLE_COPY", "false", 1);
    start_linked();
    if (!first) {
        OK(send_with(0, pattern(LARGE, 1), LARGE, 1, CONTEXT(1)));
        OK(fi_send(ep, pattern(LARGE, 2), LARGE, NULL, peer, CONTEXT(1)));
        OK(send_with(0, pattern(LARGE, 3), LARGE, 3, CONTEXT(1)));
        OK(fi_tinject(ep, NULL, 0, peer, 4));
        return;
    }
    char *bytes = pattern(2 * LARGE, 0);
    OK(receive_with(0, NULL, 0, 4, CONTEXT(1)));
    success(CONTEXT(1));
    cancel_once_matched(bytes, 1, 0);
    CHECK(success(CONTEXT(2)).len == LARGE && has_pattern(bytes, LARGE, 1));
    cancel_once_matched(bytes, 0, FI_MULTI_RECV);
    CHECK(success(CONTEXT(2)).len == LARGE && has_pattern(bytes, LARGE, 2));
    CHECK(failure(CONTEXT(2), FI_ECANCELED).flags & FI_MULTI_RECV);
    signal_second(SIGSTOP);
    cancel_once_matched(bytes, 3, 0);
    failure(CONTEXT(2), FI_ECANCELED);
    signal_second(SIGCONT);
    OK(receive_with(0, bytes, LARGE, 3, CONTEXT(2)));
    CHECK(success(CONTEXT(2)).len == LARGE && has_pattern(bytes, LARGE, 3));
}

/* MPICH reads the queue once after cancelling a receive from any source, and then frees the request. */
CASE(a_receive_that_outruns_its_cancel_is_the_next_entry) {
    enum { EARLIER = 20 };
    setenv("SPINWIRE_SINGLE_COPY", "false", 1);
    start_linked();
    if (!first) {
        OK(send_with(0, pattern(LARGE, 1), LARGE, 1, CONTEXT(1)));
        OK(send_with(0, pattern(SMALL, 2), SMALL, 2, CONTEXT(1)));
        for (int i = 0; i <= 2 * EARLIER; i++) OK(fi_tinject(ep, NULL, 0, peer, i < 2 * EARLIER ? 3 : 4));
        return;
    }
    OK(receive_with(0, NULL, 0, 4, CONTEXT(1)));
    success(CONTEXT(1));
    /* The large one is still arriving when it is cancelled, and the small one has ended. */
    for (int tag = 1; tag <= 2; tag++) {
        char *bytes = pattern(LARGE, 0);
        size_t len = tag == 1 ? LARGE : SMALL;
        struct fi_cq_tagged_entry entry;
        for (int i = 0; i < EARLIER; i++) OK(receive_with(0, NULL, 0, 3, CONTEXT(3)));
        cancel_once_matched(bytes, tag, 0);
        EQUAL(fi_cq_read(cq, &entry, 1), 1);
        CHECK(entry.op_context == CONTEXT(2) && entry.len == len && has_pattern(bytes, len, tag));
        for (int i = 0; i < EARLIER; i++) success(CONTEXT(3));
    }
}

/* Ends this process's TCP connections with no goodbye. */
static void break_links(void) {
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_storage far;
        socklen_t len = sizeof far;
        if (!getpeername(fd, (struct sockaddr *)&far, &len) && far.ss_family != AF_UNIX) shutdown(fd, SHUT_RDWR);
    }
}

CASE(a_broken_connection_loses_nothing) {
    start_linked();
    if (first) {
        OK(send_with(0, pattern(LARGE, 1), LARGE, 1, CONTEXT(1)));
        silence();
        break_links();
        meet();
        success(CONTEXT(1));
        return;
    }
    meet();
    char *bytes = pattern(LARGE, 0);
    OK(fi_trecv(ep, bytes, LARGE, NULL, FI_ADDR_UNSPEC, 1, 0, CONTEXT(1)));
    CHECK(success(CONTEXT(1)).len == LARGE && has_pattern(bytes, LARGE, 1));
}

CASE(a_lost_message_is_an_error_before_any_later_one) {
    start_linked();
    if (first) {
        OK(send_with(0, pattern(LARGE, 1), LARGE, 1, CONTEXT(1)));
        silence();
        /* New calls are refused as a dead process's are, so the link cannot be mended. */
        OK(system("nft 'table inet refuse { chain c { type filter hook input priority 0;"
                  " tcp flags == syn reject with tcp reset; }; }'"));
        break_links();
        failure(CONTEXT(1), FI_ECONNRESET);
        OK(system("nft delete table inet refuse"));
        OK(send_with(FI_TRANSMIT_COMPLETE, pattern(SMALL, 2), SMALL, 1, CONTEXT(2)));
        success(CONTEXT(2));
        meet();
        return;
    }
    meet();
    char *bytes = pattern(LARGE, 0);
    OK(fi_trecv(ep, bytes, LARGE, NULL, FI_ADDR_UNSPEC, 1, 0, CONTEXT(1)));
    failure(CONTEXT(1), FI_ECONNRESET);
    OK(fi_trecv(ep, bytes, LARGE, NULL, FI_ADDR_UNSPEC, 1, 0, CONTEXT(2)));
    CHECK(success(CONTEXT(2)).len == SMALL && has_pattern(bytes, SMALL, 2));
}

/* Closes the endpoint, and opens another at the same socket address. */
static void restart(void) {
    size_t len = FI_NAME_MAX;
    if (!hints->src_addr) {
        OK(fi_getname(&ep->fid, hints->src_addr = malloc(len), &len));
        hints->src_addrlen = len;
    }
    close_endpoint();
    struct fi_info *info;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(fi_endpoint(domain, info, &ep, NULL));
    fi_freeinfo(info);
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(ep));
}

CASE(a_posted_receive_takes_a_restarted_servers_message) {
    hints->addr_format = FI_SOCKADDR_IN;
    start_linked();
    for (int client_dials = 0; client_dials < 2; client_dials++) {
        char bytes[2] = {0};
        if (first) OK(fi_recv(ep, bytes, 1, NULL, peer, CONTEXT(1)));
        meet();
        if (!first) restart();
        meet();
        if (first) {
            silence();
            OK(fi_recv(ep, bytes + 1, 1, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
            if (client_dials) OK(fi_tinject(ep, NULL, 0, peer, 1));
        }
        meet();
        if (first) {
            success(CONTEXT(1));
            success(CONTEXT(2));
            CHECK(bytes[0] == 'a' && bytes[1] == 'b');
        } else {
            if (client_dials) OK(receive_with(0, NULL, 0, 1, CONTEXT(3)));
            if (client_dials) success(CONTEXT(3));
            OK(fi_inject(ep, "a", 1, peer));
            OK(fi_inject(ep, "b", 1, peer));
        }
        meet();
    }
}

CASE(either_ip_family_may_be_asked_for) {
    hints->addr_format = SOCKADDR_IP;
    struct fi_info *info;
    OK(fi_getinfo(FI_VERSION(1, 17), "::1", "7000", 0, hints, &info));
    EQUAL(info->addr_format, FI_SOCKADDR_IN6);
    fi_freeinfo(info);
    start_linked();
}
