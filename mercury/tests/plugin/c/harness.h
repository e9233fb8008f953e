/* A stand-in for libna: it loads the plugin as Mercury does, and calls its table. */

#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum {
    OK = 0, PERMISSION = 1, NO_ENTRY = 2, ACCESS = 6, BUSY = 8, INVALID = 11, OVERFLOW = 13,
    NO_PROTOCOL = 15, UNREACHABLE = 19, TIMEOUT = 20, CANCELED = 21, FIREWALL = 23,
};
enum { READ_ONLY = 1, READ_WRITE = 3, MESSAGE = 4096 };

struct class { const struct table *table; void *plugin; };

struct info {
    const char *protocol, *host, *subnet, *key;
    size_t max_unexpected, max_expected;
    uint8_t progress_mode;
    int address_format;
    uint8_t max_contexts;
};

struct report {
    size_t len;
    void *source;
    uint32_t tag;
    void *piece;
    bool last;
    void *argument;
    int kind, status;
};
typedef void callback(const struct report *);

struct context { void *plugin; atomic_uint completions; };
struct listed { struct listed *next; const char *protocol; };

typedef int message_call(struct class *, struct context *, callback *, void *, void *, size_t,
                         void *, void *, uint8_t, uint32_t, void *);
typedef int access_call(struct class *, struct context *, callback *, void *, void *, uint64_t,
                        void *, uint64_t, size_t, void *, uint8_t, void *);

struct table {
    const char *name;
    int (*list)(const struct info *, struct listed **);
    bool (*has_protocol)(const char *);
    int (*initialize)(struct class *, const struct info *, bool);
    int (*finalize)(struct class *);
    void *cleanup;
    bool (*has_feature)(struct class *, unsigned long);
    int (*context_create)(struct class *, struct context *, void **, uint8_t);
    int (*context_destroy)(struct class *, void *);
    void *(*op_create)(struct class *, unsigned long);
    void (*op_destroy)(struct class *, void *);
    int (*lookup)(struct class *, const char *, void **);
    void (*addr_free)(struct class *, void *);
    void *addr_set_remove;
    int (*self)(struct class *, void **);
    int (*dup)(struct class *, void *, void **);
    bool (*same)(struct class *, void *, void *);
    bool (*is_self)(struct class *, void *);
    int (*to_string)(struct class *, char *, size_t *, void *);
    size_t (*addr_size)(struct class *, void *);
    int (*addr_serialize)(struct class *, void *, size_t, void *);
    int (*addr_deserialize)(struct class *, void **, const void *, size_t, uint64_t);
    size_t (*max_unexpected)(struct class *), (*max_expected)(struct class *);
    void *header_sizes[2], *max_tag;
    void *(*buffer_alloc)(struct class *, size_t, unsigned long, void **);
    void (*buffer_free)(struct class *, void *, void *);
    void *init_unexpected;
    message_call *send_unexpected;
    int (*receive_unexpected)(struct class *, struct context *, callback *, void *, void *, size_t,
                              void *, void *);
    void *multi_receive, *init_expected;
    message_call *send_expected, *receive_expected;
    int (*handle_create)(struct class *, void *, size_t, unsigned long, void **);
    void *handle_create_segments;
    void (*handle_free)(struct class *, void *);
    void *max_segments;
    int (*mem_register)(struct class *, void *, int, uint64_t);
    int (*mem_deregister)(struct class *, void *);
    size_t (*handle_size)(struct class *, void *);
    int (*handle_serialize)(struct class *, void *, size_t, void *);
    int (*handle_deserialize)(struct class *, void **, const void *, size_t);
    access_call *put, *get;
    int (*descriptor)(struct class *, struct context *);
    bool (*try_wait)(struct class *, struct context *);
    int (*poll)(struct class *, struct context *, unsigned *);
    int (*poll_wait)(struct class *, struct context *, unsigned, unsigned *);
    int (*cancel)(struct class *, struct context *, void *);
};

/* One operation id, with a buffer and the report of its last operation. */
struct op {
    void *id;
    struct context *context;
    unsigned char *bytes;
    struct report report;
    atomic_bool pending;
};

/* What a process tells its partner by other means than the plugin. */
struct card { char name[256]; unsigned char handle[64]; };

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

extern const struct table *na;
extern struct class class;
extern struct context context;
extern struct info wishes;
extern unsigned na_version;

void add_case(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *condition);
double now(void);
void fill(unsigned char *bytes, size_t len, unsigned seed);
bool holds(const unsigned char *bytes, size_t len, unsigned seed);

/* Forks before either side has a class. Returns the child's id, or zero in the child. */
pid_t split(void);
void tell(const void *bytes, size_t len);
void hear(void *bytes, size_t len);
void meet(void);
void stop(pid_t child);
void join(pid_t child);

void open_class(void);
void close_class(void);
/* Swaps cards with the partner, and returns its address. Either handle may be null. */
void *swap_cards(void *mine, void **theirs);
void *expose(void *bytes, size_t len, unsigned long rights);

struct op *new_op(void);
void request(struct op *op, void *to, uint8_t to_context, uint32_t tag, size_t len);
void reply(struct op *op, void *to, uint32_t tag, size_t len);
void await_request(struct op *op);
void await_reply(struct op *op, void *from, uint32_t tag);
void transfer(access_call *call, struct op *op, void *local, void *remote, uint64_t offset,
              size_t len, void *target);
void cancel(struct op *op);
/* Polls, and sleeps as Mercury does, until the operation ends. Returns its status. */
int finish(struct op *op);
void poll_for(double seconds);
