/* What the cases share. Each case runs in two processes, each with one endpoint. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

/* The first three are libfabric 2.2's, and the last is spinwire's own. */
#define FIREWALL_ADDR (1ULL << 42)
#define OPT_FIREWALL_ADDR 20
#define EFIREWALLADDR 271
#define NO_CONNECT (1ULL << 60)
/* libfabric 2.3's. */
#define SOCKADDR_IP 17

enum { SMALL = 100, LARGE = 3 << 20, KEY = 0x1234 };

#define EQUAL(actual, expected) equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define CONTEXT(number) ((void *)(uintptr_t)(number))
/* Defines a case, and enters it in the list that main searches. */
#define CASE(name)                                                                 \
    static void name(void);                                                        \
    __attribute__((constructor)) static void enter_##name(void) { enter(#name, name); } \
    static void name(void)

/* What a case may change before it calls start. */
extern struct fi_info *hints;
extern uint64_t bind_flags, insert_flags, counted;

/* The first process is the parent of the second. */
extern bool first;
extern pid_t child;
extern struct fid_fabric *fabric;
extern struct fid_domain *domain;
extern struct fid_av *av;
extern struct fid_cq *cq;
extern struct fid_cntr *counter;
extern struct fid_ep *ep;
extern fi_addr_t peer;

void enter(const char *name, void (*run)(void));
void equal(long long actual, long long expected, const char *what, const char *file, int line);

/* Opens the endpoint and inserts the other's address. */
void start(void);
/* As start, and then a message has gone each way. */
void start_linked(void);
void close_endpoint(void);
/* Waits for the other process, with no libfabric call. */
void meet(void);
/* Sends a signal to the second process, and waits until it has stopped or died. */
void signal_second(int signal);

/* The next entry, which must be a success, or else the given error. */
struct fi_cq_tagged_entry success(void *context);
struct fi_cq_err_entry failure(void *context, int error);
/* Checks that no entry comes for a while. */
void silence(void);

/* The time on a clock that both processes share. */
double seconds(void);

/* New memory, filled so that each seed and each offset gives different bytes. */
char *pattern(size_t len, int seed);
bool has_pattern(const char *bytes, size_t len, int seed);
struct fid_mr *expose(void *bytes, size_t len, uint64_t access);
ssize_t send_with(uint64_t flags, void *bytes, size_t len, uint64_t tag, void *context);
ssize_t receive_with(uint64_t flags, void *bytes, size_t len, uint64_t tag, void *context);
