/* usage: cases NAME. It forks, runs the case in both processes, and closes every object. */
#include "harness.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum { WATCHDOG_SECONDS = 60, SILENCE_MS = 100, MOST_CASES = 64 };

struct fi_info *hints;
uint64_t bind_flags, insert_flags, counted;
bool first;
pid_t child;
struct fid_fabric *fabric;
struct fid_domain *domain;
struct fid_av *av;
struct fid_cq *cq;
struct fid_cntr *counter;
struct fid_ep *ep;
fi_addr_t peer;

static int channel;
static struct { const char *name; void (*run)(void); } cases[MOST_CASES], *last = cases;

void enter(const char *name, void (*run)(void)) {
    CHECK(last < cases + MOST_CASES);
    last->name = name;
    last++->run = run;
}

void equal(long long actual, long long expected, const char *what, const char *file, int line) {
    if (actual == expected) return;
    fprintf(stderr, "%s:%d, %s process: %s is %lld, not %lld\n", file, line, first ? "first" : "second", what, actual, expected);
    _exit(1);
}

static void swap(void *bytes, size_t len) {
    EQUAL(write(channel, bytes, len), len);
    EQUAL(recv(channel, bytes, len, MSG_WAITALL), len);
}

void meet(void) { swap(&(char){0}, 1); }

void signal_second(int signal) {
    OK(kill(child, signal));
    if (signal != SIGCONT) EQUAL(waitpid(child, NULL, WUNTRACED), child);
    if (signal == SIGKILL) child = 0;
}

void start(void) {
    struct fi_info *info;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD}, &cq, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    OK(fi_endpoint(domain, info, &ep, NULL));
    fi_freeinfo(info);
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | bind_flags));
    if (counted) OK(fi_ep_bind(ep, &counter->fid, counted));
    OK(fi_enable(ep));

    char name[FI_NAME_MAX];
    size_t len = 0;
    EQUAL(fi_getname(&ep->fid, NULL, &len), -FI_ETOOSMALL);
    CHECK(len <= sizeof name);
    OK(fi_getname(&ep->fid, name, &len));
    swap(name, len);
    EQUAL(fi_av_insert(av, name, 1, &peer, insert_flags, NULL), 1);
}

void start_linked(void) {
    start();
    OK(receive_with(0, NULL, 0, 0, CONTEXT(1)));
    OK(send_with(FI_TRANSMIT_COMPLETE, NULL, 0, 0, CONTEXT(1)));
    success(CONTEXT(1));
    success(CONTEXT(1));
    meet();
}

void close_endpoint(void) {
    if (ep) OK(fi_close(&ep->fid));
    ep = NULL;
}

struct fi_cq_tagged_entry success(void *context) {
    struct fi_cq_tagged_entry entry;
    ssize_t read = fi_cq_sread(cq, &entry, 1, NULL, -1);
    if (read == -FI_EAVAIL) failure(context, 0);
    EQUAL(read, 1);
    EQUAL(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry failure(void *context, int error) {
    struct fi_cq_tagged_entry unused;
    struct fi_cq_err_entry entry = {0};
    EQUAL(fi_cq_sread(cq, &unused, 1, NULL, -1), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &entry, 0), 1);
    if (error >= 0) EQUAL(entry.err, error);
    EQUAL(entry.op_context, context);
    return entry;
}

void silence(void) {
    struct fi_cq_tagged_entry entry;
    EQUAL(fi_cq_sread(cq, &entry, 1, NULL, SILENCE_MS), -FI_EAGAIN);
}

double seconds(void) {
    struct timespec now;
    OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec + now.tv_nsec / 1e9;
}

static char byte_at(size_t at, int seed) { return (char)(at % 251 + at / 4093 + seed); }

char *pattern(size_t len, int seed) {
    char *bytes = malloc(len + 1);
    for (size_t at = 0; at < len; at++) bytes[at] = byte_at(at, seed);
    return bytes;
}

bool has_pattern(const char *bytes, size_t len, int seed) {
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != byte_at(at, seed)) return false;
    return true;
}

struct fid_mr *expose(void *bytes, size_t len, uint64_t access) {
    struct fid_mr *region;
    OK(fi_mr_reg(domain, bytes, len, access, 0, KEY, 0, &region, NULL));
    EQUAL(fi_mr_key(region), KEY);
    return region;
}

ssize_t send_with(uint64_t flags, void *bytes, size_t len, uint64_t tag, void *context) {
    struct fi_msg_tagged message = {&(struct iovec){bytes, len}, NULL, 1, peer, tag, 0, context, 0};
    return fi_tsendmsg(ep, &message, flags | FI_COMPLETION);
}

ssize_t receive_with(uint64_t flags, void *bytes, size_t len, uint64_t tag, void *context) {
    struct fi_msg_tagged message = {&(struct iovec){bytes, len}, NULL, 1, FI_ADDR_UNSPEC, tag, 0, context, 0};
    return fi_trecvmsg(ep, &message, flags | FI_COMPLETION);
}

static void close_all(void) {
    if (!fabric) return;
    EQUAL(fi_close(&domain->fid), -FI_EBUSY);
    close_endpoint();
    struct fid *objects[] = {&counter->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid};
    for (size_t at = 0; at < sizeof objects / sizeof *objects; at++) OK(fi_close(objects[at]));
}

int main(int argc, char **argv) {
    EQUAL(argc, 2);
    while (strcmp((--last)->name, argv[1])) CHECK(last > cases);
    int ends[2], status = 0;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    first = (child = fork());
    channel = ends[first];
    close(ends[!first]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(WATCHDOG_SECONDS);

    hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("spinwire");
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_FENCE;
    last->run();
    if (child || !first) meet();
    close_all();
    if (child) EQUAL(waitpid(child, &status, 0), child);
    return status != 0;
}
