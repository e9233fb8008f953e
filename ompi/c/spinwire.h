/* The boundary between this part, which knows Open MPI's layouts, and ../src, which knows the engine.
 * Any thread may make any call. A change here takes a new number in `spinwire_build_3`. */
#ifndef SPINWIRE_H
#define SPINWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct spinwire spinwire_t;
typedef struct { uint32_t job, rank; } spinwire_name_t;
/* What a rank publishes for the others. */
typedef struct { uint8_t bytes[226]; } spinwire_card_t;

/* What a build exports. */
typedef struct {
    /* Why it cannot serve the Open MPI that has loaded it, or null. A reason with a semicolon has its
     * own remedy after that. */
    const char *(*misfit)(void);
    /* Sets Open MPI's choice of components. False if the user has chosen another pml. */
    bool (*select)(void);
    void *(*init)(int *priority, bool progress_threads, bool mpi_threads);
    int (*finalize)(void);
} spinwire_build_t;

/* Offers the component of a framework whose layout depends on the version. Open MPI gets a copy of its
 * framework's version, and of all that follows its base and its data. */
typedef struct {
    const void *start;
    size_t len;
} spinwire_component_t;
#define SPINWIRE_COMPONENT(framework, component) \
    __attribute__((visibility("default"))) const spinwire_component_t spinwire_##framework##_1 = {&component, sizeof component}

/* A window by its own communicator, and then once more for each lock that this rank holds or waits for. */
enum { SPINWIRE_NAME = 64 };
enum { SPINWIRE_NO_LOCK, SPINWIRE_HELD, SPINWIRE_AWAITED };
typedef struct {
    char name[SPINWIRE_NAME];
    /* It rises whenever the rank has had to wait for a lock. */
    uint32_t waits;
    /* A rank in the job, or -1 for the whole window. */
    int target;
    uint16_t comm;
    uint8_t state;
    bool is_exclusive;
} spinwire_window_t;

/* These are called with the engine's guard held, so they must not call it. */
typedef struct {
    spinwire_name_t (*name)(void *communicator, int rank);
    bool (*card)(spinwire_name_t name, spinwire_card_t *card);
    void (*pack)(void *cursor, size_t offset, char *part, size_t len);
    void (*unpack)(void *cursor, size_t offset, char *part, size_t len);
    /* These two are for looks, and any thread calls them. The first returns the job's rank of a first member. */
    uint32_t (*describe)(void *communicator, char name[SPINWIRE_NAME]);
    void (*windows)(void *to, void (*tell)(void *to, const spinwire_window_t *window));
    /* The transfer that a lone thread is waiting for, or null. */
    const void **awaited;
} spinwire_host_t;

enum { SPINWIRE_TRUNCATED = -1, SPINWIRE_CANCELLED = -2, SPINWIRE_OUT_OF_RANGE = -3 };
/* Only this part finds these. */
enum { SPINWIRE_UNDEFINED = -4, SPINWIRE_NO_MEMORY = -5 };

typedef struct {
    size_t len;
    int source, tag;
    /* Zero, one of those above, or a positive number for spinwire_describe. */
    int failure;
} spinwire_status_t;

/* No poll reports a transfer that is watched: it has ended when its stage is zero. */
enum { SPINWIRE_SYNCHRONOUS = 1, SPINWIRE_BLOCKING = 2, SPINWIRE_CLAIMED = 4, SPINWIRE_WATCHED = 8 };
/* The engine ignores the flags from here on. */
enum { SPINWIRE_FIRST_FREE_FLAG = 16 };

/* A send, a receive or a probe. While it is pending, it and its memory belong to the engine. */
typedef struct {
    void *start;
    size_t len;
    /* If it is not null, the bytes are reached through the host's `pack` and `unpack`. */
    void *cursor;
    int rank, tag;
    /* The communicator's index here. */
    uint16_t comm;
    uint16_t flags;
    /* It must start with no failure. Of a send's, only that is set. */
    spinwire_status_t status;
    /* For a send that spinwire_try_send has made, what that returned. */
    uint64_t message;
    /* The engine's. The first word is zero while it has no operation. */
    uint64_t stage[2];
} spinwire_transfer_t;
_Static_assert(sizeof(spinwire_transfer_t) == 88, "the Rust part has the same size");

/* Of a call that is pending, spinwire_poll reports the end. */
typedef enum { SPINWIRE_ENDED, SPINWIRE_PENDING } spinwire_outcome_t;

bool spinwire_may_share_memory(void);
/* Null if it fails, which it has then explained. */
spinwire_t *spinwire_open(const spinwire_host_t *host, spinwire_card_t *card);
/* Whether the user has set `idle`. If so, the second call applies it after each poll. */
bool spinwire_has_idle_policy(void);
void spinwire_note_poll(bool moved);
/* Delivers every send, and frees the engine. It reports nothing more. */
void spinwire_close(spinwire_t *engine);
/* For a process that exits without closing. */
void spinwire_exit(spinwire_t *engine);
/* Introduces processes of this host. Returns whether they are more than their CPUs. */
bool spinwire_meet_neighbours(spinwire_t *engine, spinwire_name_t own, const spinwire_name_t *names, size_t count);
/* `extended_id` is null if its index is the same on all ranks. False if it cannot be told from another. */
bool spinwire_add_communicator(spinwire_t *engine, uint16_t comm, const uint64_t *extended_id, void *communicator,
                               uint32_t own_rank, int size);
void spinwire_remove_communicator(spinwire_t *engine, uint16_t comm);

/* Sends at once and returns the message's id, or does nothing and returns zero. */
uint64_t spinwire_try_send(spinwire_t *engine, uint16_t comm, int rank, int tag, const void *start, size_t len);
spinwire_outcome_t spinwire_send(spinwire_t *engine, spinwire_transfer_t *send);
spinwire_outcome_t spinwire_receive(spinwire_t *engine, spinwire_transfer_t *receive);
/* Pending means that there is no such message yet. Nothing is posted, and it does not poll. */
spinwire_outcome_t spinwire_probe(spinwire_t *engine, spinwire_transfer_t *probe);
/* If it is pending, its end is reported besides that of the send. */
spinwire_outcome_t spinwire_cancel_send(spinwire_t *engine, spinwire_transfer_t *send);
/* If it has ended, so has the receive, which no poll will report. */
spinwire_outcome_t spinwire_cancel_receive(spinwire_t *engine, spinwire_transfer_t *receive);

/* The short ways for a lone thread. They fill in the status, or do nothing and return false.
 * A receive reads from the status how many bytes there is room for. */
bool spinwire_try_receive(spinwire_t *engine, uint16_t comm, int rank, int tag, void *start, spinwire_status_t *status);
bool spinwire_try_probe(spinwire_t *engine, uint16_t comm, int rank, int tag, bool blocks, spinwire_status_t *status);

/* Sends what has been held back for a burst. */
void spinwire_push(spinwire_t *engine);
/* Whether a poll may be left out this time. It costs much less than one. */
bool spinwire_is_quiet(spinwire_t *engine);
/* Lists the addresses of transfers that have ended, with SPINWIRE_CANCEL added if it is the cancel of a
 * send that has. For an access it lists the address of its tally, with SPINWIRE_ACCESS added. Returns
 * how many, or -1 if nothing at all has moved, even after `looks` more. */
enum { SPINWIRE_BATCH = 64, SPINWIRE_CANCEL = 1, SPINWIRE_ACCESS = 4 };
int spinwire_poll(spinwire_t *engine, uint32_t looks, uint64_t ended[SPINWIRE_BATCH]);

/* Windows. A region is memory that other ranks reach by its key. It is null if it cannot be made. */
typedef struct spinwire_region spinwire_region_t;
spinwire_region_t *spinwire_expose(spinwire_t *engine, void *start, size_t len, uint64_t *key);
spinwire_region_t *spinwire_expose_dynamic(spinwire_t *engine, uint64_t *key);
bool spinwire_attach(const spinwire_region_t *region, void *start, size_t len);
bool spinwire_detach(const spinwire_region_t *region, const void *start);
/* Frees a region, which may be null, and returns once nothing will touch its memory. */
void spinwire_withdraw(spinwire_t *engine, spinwire_region_t *region);

/* An atomic that fetches leaves the old values in the place of its operands. */
typedef enum { SPINWIRE_PUT, SPINWIRE_GET, SPINWIRE_ATOMIC, SPINWIRE_FETCH, SPINWIRE_FLUSH } spinwire_kind_t;
enum {
    SPINWIRE_SUM, SPINWIRE_PRODUCT, SPINWIRE_MIN, SPINWIRE_MAX, SPINWIRE_AND, SPINWIRE_OR, SPINWIRE_XOR,
    SPINWIRE_LOGICAL_AND, SPINWIRE_LOGICAL_OR, SPINWIRE_LOGICAL_XOR, SPINWIRE_SWAP, SPINWIRE_READ, SPINWIRE_COMPARE_SWAP,
};
enum { SPINWIRE_I8, SPINWIRE_U8, SPINWIRE_I16, SPINWIRE_U16, SPINWIRE_I32, SPINWIRE_U32, SPINWIRE_I64, SPINWIRE_U64, SPINWIRE_F32, SPINWIRE_F64 };
/* The most bytes that one atomic takes. */
enum { SPINWIRE_MOST_OPERANDS = 8192 };

typedef struct {
    void *start;
    size_t len;
    uint64_t key, offset;
    uint8_t kind, op, element;
} spinwire_access_t;

/* Whom some accesses are for, and the failure of one. It lies at a multiple of 8. */
typedef struct {
    int failure, rank;
    uint16_t comm;
} spinwire_tally_t;

/* Stages a put or an atomic that fetches nothing, or does nothing and returns false. */
bool spinwire_try_write(spinwire_t *engine, const spinwire_tally_t *tally, const spinwire_access_t *access);
/* While it is pending, the tally and the access's memory must stay. A put ends when its memory is free. */
spinwire_outcome_t spinwire_access(spinwire_t *engine, spinwire_tally_t *tally, const spinwire_access_t *access);
/* Does an atomic's arithmetic on `len` bytes that nothing else touches. False if it is not defined. */
bool spinwire_apply(const spinwire_access_t *access, void *target, size_t len);
/* The failure of some rank of the communicator that is down, or zero. */
int spinwire_loss_in(spinwire_t *engine, uint16_t comm);

void spinwire_describe(spinwire_t *engine, int failure, char *text, size_t room);
void spinwire_dump(spinwire_t *engine);

#endif
