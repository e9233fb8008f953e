/* What the files of the osc component share. */
#ifndef WINDOW_H
#define WINDOW_H

#include <pthread.h>

#include "ompi/mca/osc/osc.h"
#include "ompi/win/win.h"
#include "request.h"

#pragma GCC visibility push(hidden)

/* Counts the accesses to one rank that have not ended here. */
typedef struct tally {
    _Alignas(8) spinwire_tally_t engine;
    int open;
    /* If it is not null, it runs when the last has ended. */
    void (*finish)(struct tally *);
} tally_t;

/* How many tickets readers and writers have taken, and how many have been given back. */
typedef struct { uint32_t readers, writers; } tickets_t;
typedef struct { tickets_t taken, returned; } ticket_lock_t;

/* The words that a rank keeps beside its part of a window. */
typedef struct {
    /* For MPI_Win_lock, and for the accumulates that the engine has no arithmetic for. */
    ticket_lock_t epochs, accumulates;
    /* Only rank 0's is used. It keeps MPI_Win_lock_all apart from every exclusive lock. */
    ticket_lock_t whole;
    /* Held during an atomic, in a window whose ranks all apply their own. */
    bool busy;
    char apart[64 - 3 * sizeof(ticket_lock_t) - sizeof(bool)];
} control_t;

/* What each rank tells the others as the window is made. */
typedef struct {
    uint64_t key, control_key, size;
    int unit;
    bool failed;
} part_t;

/* Those who hold a lock as AGAINST_READERS exclude the SHARED, but not each other. */
typedef enum { UNLOCKED, SHARED, EXCLUSIVE, AGAINST_READERS, UNCHECKED } hold_t;

typedef struct {
    tally_t tally;
    part_t part;
    /* Its memory, if this rank can load and store there. */
    char *base;
    uint8_t hold;
    /* Whether an epoch is open toward it, with any lock held. */
    bool ready;
    /* Whether it is among the window's `touched`. */
    bool listed;
    /* Whether the engine may have a write for it that no flush has covered, or a returned ticket. */
    bool written, was_locked;
} target_t;

typedef struct window {
    ompi_osc_base_module_t module;
    /* Its own, for barriers and for the messages of post and complete. */
    ompi_communicator_t *comm;
    int rank, ranks;
    bool dynamic;
    /* The control words of all ranks, if all share memory. No access then goes through the engine. */
    control_t *controls;
    /* The bounds of all its memory, if it is a shared window. An access may cross from rank to rank. */
    char *first, *end;
    /* The window of osc/sm that holds what this host's ranks share, or else memory to free. */
    MPI_Win shared;
    void *allocated;
    spinwire_region_t *region, *control_region;
    control_t control;

    /* The open epochs. */
    bool fenced, started, posted;
    hold_t hold_on_all;
    /* How many ranks it has locked, and how many of them exclusively. */
    int locks, exclusive_locks;
    /* Set while a thread changes the second count. */
    bool counting;
    /* The ranks that have had an epoch since all were last closed. It only grows until then. Those
     * that MPI_Win_start has named come first. */
    int *touched, touched_count, started_count;
    pthread_mutex_t touching;
    /* A receive for each rank that has yet to complete. */
    MPI_Request *completes;
    int complete_count;

    /* For looks: its handle and its place among all windows, the lock that it waits for, on one rank or
     * with -1 on the whole, and how often it has waited. */
    ompi_win_t *win;
    struct window *older, *newer;
    hold_t wanted;
    int wanted_rank;
    uint32_t waits;

    target_t targets[];
} window_t;

static inline window_t *window_of(const ompi_win_t *win) { return (window_t *)win->w_osc_module; }

/* MPI_Finalize frees the windows that are left, when no call of MPI's own may be made any more. */
static inline int barrier(const window_t *window) {
    return window->comm->c_coll->coll_barrier(window->comm, window->comm->c_coll->coll_barrier_module);
}

/* access.c */
/* Starts an access to `target`'s memory. A failure shows in the tally. */
void start_access(window_t *window, target_t *target, tally_t *tally, spinwire_access_t *access);
/* The same for its control words, at `access->offset` in them. */
void start_control(window_t *window, target_t *target, tally_t *tally, spinwire_access_t *access);
void start_flush(target_t *target);
/* Waits for all of a tally's accesses, and takes any failure as an MPI error. */
int await_tally(tally_t *tally);
/* One turn of a wait for another rank. It fails if some rank of the window is down. */
int wait_for_others(window_t *window, unsigned *turns);

/* looking.c */
void list_window(window_t *window, ompi_win_t *win), unlist_window(window_t *window);

/* locks.c */
int take_lock(window_t *window, target_t *target, size_t place, hold_t hold);
/* It does not wait. */
void return_lock(window_t *window, target_t *target, size_t place, hold_t hold);

/* epochs.c */
/* For an access to a target that is not ready. */
int enter_epoch(window_t *window, target_t *target);
int flush_target(target_t *target);
void add_epoch_calls(ompi_osc_base_module_t *module);

/* rma.c */
/* A buffer as MPI describes one. In a target's memory, `start` is an offset. */
typedef struct {
    char *start;
    size_t count;
    ompi_datatype_t *type;
} buffer_t;

static inline size_t bytes_of(buffer_t buffer) { return buffer.count * buffer.type->super.size; }
static inline bool is_whole(buffer_t buffer) { return is_contiguous(buffer.type, buffer.count); }
static inline char *first_byte(buffer_t buffer) { return buffer.start + buffer.type->super.true_lb; }
static inline buffer_t plain(void *start, size_t len) { return (buffer_t){start, len, MPI_BYTE}; }

void add_rma_calls(ompi_osc_base_module_t *module);

/* layouts.c */
/* Copies the first `len` bytes of one buffer's data to the other's. */
int copy_data(buffer_t to, buffer_t from, size_t len);
/* Each of these moves `len` bytes between a local buffer and the `remote` one of a target. With
 * `request`, they give one that ends when the local buffers are done with. */
int write_data(window_t *window, target_t *target, spinwire_access_t how, buffer_t remote, buffer_t origin, size_t len,
               MPI_Request *request);
/* The operands, unless their type is null, are for a fetching atomic. */
int read_data(window_t *window, target_t *target, spinwire_access_t how, buffer_t remote, buffer_t operands,
              buffer_t result, size_t len, MPI_Request *request);
int swap_if_equal(window_t *window, target_t *target, spinwire_access_t how, const void *new, const void *expected,
                  buffer_t result);
/* The offsets of a buffer's lowest byte and of the one past its highest, from its start. */
static inline void span_of(buffer_t buffer, ptrdiff_t *low, ptrdiff_t *high) {
    const opal_datatype_t *type = &buffer.type->super;
    ptrdiff_t last = (ptrdiff_t)(buffer.count - 1) * (type->ub - type->lb);
    *low = type->true_lb + (last < 0 ? last : 0);
    *high = type->true_ub + (last > 0 ? last : 0);
}

#pragma GCC visibility pop
#endif
