/* The calls that open and close epochs, and that complete accesses. */
#include "window.h"

enum { POST_TAG, COMPLETE_TAG };
#define EPOCHS offsetof(control_t, epochs)
#define WHOLE offsetof(control_t, whole)

static inline void memory_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static inline int first_of(int error, int later) { return error ? error : later; }

static void make_ready(window_t *window, target_t *target) {
    if (threaded()) pthread_mutex_lock(&window->touching);
    if (!target->listed) {
        target->listed = true;
        window->touched[window->touched_count] = target - window->targets;
        __atomic_store_n(&window->touched_count, window->touched_count + 1, __ATOMIC_RELEASE);
    }
    if (threaded()) pthread_mutex_unlock(&window->touching);
    __atomic_store_n(&target->ready, true, __ATOMIC_RELEASE);
}

/* A rank holds the whole window's lock once for all its exclusive locks, or a second would wait behind a
 * MPI_Win_lock_all that waits for the first. */
static int count_exclusive(window_t *window, int change) {
    int error = OMPI_SUCCESS;
    for (unsigned turns = 0; __atomic_test_and_set(&window->counting, __ATOMIC_ACQUIRE);) take_turn(&turns);
    if (!window->exclusive_locks) error = take_lock(window, window->targets, WHOLE, AGAINST_READERS);
    if (!error && !(window->exclusive_locks += change)) return_lock(window, window->targets, WHOLE, AGAINST_READERS);
    __atomic_clear(&window->counting, __ATOMIC_RELEASE);
    return error;
}

/* Programs leave out the epochs of shared memory, since osc/sm never asks for one. */
static inline bool is_lenient(const window_t *window) { return window->controls; }

RARE int enter_epoch(window_t *window, target_t *target) {
    if (window->hold_on_all == UNLOCKED && !window->fenced && !is_lenient(window)) return MPI_ERR_RMA_SYNC;
    make_ready(window, target);
    return OMPI_SUCCESS;
}

int flush_target(target_t *target) {
    start_flush(target);
    int error = await_tally(&target->tally);
    if (target->base) memory_fence();
    return error;
}

/* All the flushes are under way together. */
static int complete_touched(window_t *window, bool at_targets) {
    int count = __atomic_load_n(&window->touched_count, __ATOMIC_ACQUIRE), error = OMPI_SUCCESS;
    for (int i = 0; i < count && at_targets; i++) start_flush(&window->targets[window->touched[i]]);
    for (int i = 0; i < count; i++) error = first_of(error, await_tally(&window->targets[window->touched[i]].tally));
    if (at_targets) memory_fence();
    return error;
}

static void forget_touched(window_t *window) {
    for (int i = 0; i < window->touched_count; i++) {
        target_t *target = &window->targets[window->touched[i]];
        target->ready = target->listed = target->written = false;
    }
    window->touched_count = 0;
}

static inline bool is_passive(const window_t *window) {
    return window->hold_on_all != UNLOCKED || __atomic_load_n(&window->locks, __ATOMIC_RELAXED);
}

static int fence(int assertion, ompi_win_t *win) {
    window_t *window = window_of(win);
    if ((is_passive(window) && !is_lenient(window)) || window->started) return MPI_ERR_RMA_SYNC;
    int error = complete_touched(window, true);
    forget_touched(window);
    window->fenced = !(assertion & MPI_MODE_NOSUCCEED);
    return first_of(error, barrier(window));
}

/* The window's rank for one of a group's. */
static int rank_in(ompi_win_t *win, ompi_group_t *group, int member) {
    int rank = MPI_UNDEFINED;
    PMPI_Group_translate_ranks(group, 1, &member, win->w_group, &rank);
    return rank;
}

static bool is_within(ompi_win_t *win, ompi_group_t *group) {
    for (int i = 0; i < ompi_group_size(group); i++)
        if (rank_in(win, group, i) == MPI_UNDEFINED) return false;
    return true;
}

static int post(ompi_group_t *group, int assertion, ompi_win_t *win) {
    window_t *window = window_of(win);
    if (window->posted) return MPI_ERR_RMA_SYNC;
    if (!is_within(win, group)) return MPI_ERR_GROUP;
    int count = ompi_group_size(group), error = OMPI_SUCCESS;
    MPI_Request *completes = realloc(window->completes, (count + 1) * sizeof *completes);
    if (!completes) return MPI_ERR_NO_MEM;
    window->completes = completes;
    window->complete_count = count;
    window->posted = true;
    memory_fence();
    for (int i = 0; i < count; i++) {
        int origin = rank_in(win, group, i);
        completes[i] = MPI_REQUEST_NULL;
        error = first_of(error, PMPI_Irecv(NULL, 0, MPI_BYTE, origin, COMPLETE_TAG, window->comm, &completes[i]));
        if (!(assertion & MPI_MODE_NOCHECK)) error = first_of(error, PMPI_Send(NULL, 0, MPI_BYTE, origin, POST_TAG, window->comm));
    }
    spinwire_push(engine);
    return error;
}

static int wait_for_completes(ompi_win_t *win) {
    window_t *window = window_of(win);
    if (!window->posted) return MPI_ERR_RMA_SYNC;
    int error = OMPI_SUCCESS;
    while (window->complete_count)
        error = first_of(error, PMPI_Wait(&window->completes[--window->complete_count], MPI_STATUS_IGNORE));
    window->posted = false;
    return error;
}

static int test_completes(ompi_win_t *win, int *done) {
    window_t *window = window_of(win);
    if (!window->posted) return MPI_ERR_RMA_SYNC;
    for (*done = true; window->complete_count; window->complete_count--) {
        int error = PMPI_Test(&window->completes[window->complete_count - 1], done, MPI_STATUS_IGNORE);
        if (error || !*done) return error;
    }
    window->posted = false;
    return OMPI_SUCCESS;
}

static int start(ompi_group_t *group, int assertion, ompi_win_t *win) {
    window_t *window = window_of(win);
    if (is_passive(window) || window->started) return MPI_ERR_RMA_SYNC;
    if (!is_within(win, group)) return MPI_ERR_GROUP;
    int error = complete_touched(window, true);
    forget_touched(window);
    window->fenced = false;
    window->started = true;
    for (int i = 0; i < ompi_group_size(group); i++) {
        int target = rank_in(win, group, i);
        if (!(assertion & MPI_MODE_NOCHECK))
            error = first_of(error, PMPI_Recv(NULL, 0, MPI_BYTE, target, POST_TAG, window->comm, MPI_STATUS_IGNORE));
        make_ready(window, &window->targets[target]);
    }
    window->started_count = window->touched_count;
    return error;
}

static int complete(ompi_win_t *win) {
    window_t *window = window_of(win);
    if (!window->started) return MPI_ERR_RMA_SYNC;
    int error = complete_touched(window, true);
    for (int i = 0; i < window->started_count; i++)
        error = first_of(error, PMPI_Send(NULL, 0, MPI_BYTE, window->touched[i], COMPLETE_TAG, window->comm));
    spinwire_push(engine);
    forget_touched(window);
    window->started = false;
    return error;
}

static int lock(int type, int rank, int assertion, ompi_win_t *win) {
    window_t *window = window_of(win);
    target_t *target = &window->targets[rank];
    if (window->hold_on_all != UNLOCKED || window->started || target->hold != UNLOCKED) return MPI_ERR_RMA_SYNC;
    hold_t hold = assertion & MPI_MODE_NOCHECK ? UNCHECKED : type == MPI_LOCK_SHARED ? SHARED : EXCLUSIVE;
    int error = hold == EXCLUSIVE ? count_exclusive(window, 1) : OMPI_SUCCESS;
    if (error) return error;
    if (hold != UNCHECKED && (error = take_lock(window, target, EPOCHS, hold))) {
        if (hold == EXCLUSIVE) count_exclusive(window, -1);
        return error;
    }
    target->hold = hold;
    make_ready(window, target);
    add(&window->locks, 1);
    return OMPI_SUCCESS;
}

/* A program may spin on these calls while it waits for another rank's access, so each makes progress. */
static inline int after_progress(int error) {
    take_glance();
    return error;
}

static int unlock(int rank, ompi_win_t *win) {
    window_t *window = window_of(win);
    target_t *target = &window->targets[rank];
    if (window->hold_on_all != UNLOCKED || target->hold == UNLOCKED) return MPI_ERR_RMA_SYNC;
    int error = flush_target(target);
    hold_t hold = target->hold;
    target->hold = UNLOCKED;
    target->ready = false;
    if (hold != UNCHECKED) return_lock(window, target, EPOCHS, hold);
    if (hold == EXCLUSIVE) count_exclusive(window, -1);
    add(&window->locks, -1);
    return after_progress(error);
}

static int lock_all(int assertion, ompi_win_t *win) {
    window_t *window = window_of(win);
    if (is_passive(window) || window->started) return MPI_ERR_RMA_SYNC;
    hold_t hold = assertion & MPI_MODE_NOCHECK ? UNCHECKED : SHARED;
    int error = hold == SHARED ? take_lock(window, window->targets, WHOLE, SHARED) : OMPI_SUCCESS;
    if (!error) window->hold_on_all = hold;
    return error;
}

static int unlock_all(ompi_win_t *win) {
    window_t *window = window_of(win);
    if (window->hold_on_all == UNLOCKED) return MPI_ERR_RMA_SYNC;
    int error = complete_touched(window, true);
    forget_touched(window);
    if (window->hold_on_all == SHARED) return_lock(window, window->targets, WHOLE, SHARED);
    window->hold_on_all = UNLOCKED;
    return after_progress(error);
}

static int flush_one(window_t *window, int rank, bool at_target) {
    if (rank == MPI_PROC_NULL) return OMPI_SUCCESS;
    if (rank < 0 || rank >= window->ranks) return MPI_ERR_RANK;
    if (!is_passive(window) && !is_lenient(window)) return MPI_ERR_RMA_SYNC;
    target_t *target = &window->targets[rank];
    bool waits = __atomic_load_n(&target->tally.open, __ATOMIC_RELAXED) || (at_target && target->written);
    int error = at_target ? flush_target(target) : await_tally(&target->tally);
    return waits ? error : after_progress(error);
}

static int flush_every(window_t *window, bool at_targets) {
    if (!is_passive(window) && !is_lenient(window)) return MPI_ERR_RMA_SYNC;
    return after_progress(complete_touched(window, at_targets));
}

static int flush(int rank, ompi_win_t *win) { return flush_one(window_of(win), rank, true); }
static int flush_local(int rank, ompi_win_t *win) { return flush_one(window_of(win), rank, false); }
static int flush_all(ompi_win_t *win) { return flush_every(window_of(win), true); }
static int flush_local_all(ompi_win_t *win) { return flush_every(window_of(win), false); }

static int synchronize(ompi_win_t *win) {
    (void)win;
    take_glance();
    memory_fence();
    return OMPI_SUCCESS;
}

void add_epoch_calls(ompi_osc_base_module_t *module) {
    module->osc_fence = fence;
    module->osc_post = post;
    module->osc_wait = wait_for_completes;
    module->osc_test = test_completes;
    module->osc_start = start;
    module->osc_complete = complete;
    module->osc_lock = lock;
    module->osc_unlock = unlock;
    module->osc_lock_all = lock_all;
    module->osc_unlock_all = unlock_all;
    module->osc_flush = flush;
    module->osc_flush_local = flush_local;
    module->osc_flush_all = flush_all;
    module->osc_flush_local_all = flush_local_all;
    module->osc_sync = synchronize;
}
