/* Waiting for requests, and testing them. A lone thread polls the engine itself, which costs less than opal_progress. */
#include "request.h"

#include <sched.h>

#include "ompi/win/win.h"
#include "opal/runtime/opal_progress.h"

/* Open MPI's own windows and non-blocking collectives need opal_progress too: always after this many turns, and more
 * often once a wait has outlasted a round trip over shared memory. A rank with a window may be another's
 * target, so it keeps only the first turn to itself. */
enum { MOST_TURNS = 256, SHORT_WAIT = 16, TURNS_IN_A_LONG_WAIT = 2, LOOKS_IN_A_TURN = 16 };
/* A test or a probe gives them one turn in this many. */
enum { GLANCES_PER_TURN = 8 };

bool crowded, has_idle_policy;
static ompi_request_fns_t open_mpis;

static inline int poll_engine(uint32_t looks) {
    uint64_t ended[SPINWIRE_BATCH];
    int count = spinwire_poll(engine, looks, ended);
    if (count > 0) report(ended, count);
    return count + 1;
}

int progress(void) { return !threaded() && spinwire_is_quiet(engine) ? 0 : poll_engine(0); }

int progress_for_open_mpi(void) {
    /* It goes on calling for a while after finalize. */
    if (OPAL_UNLIKELY(!engine)) return 0;
    int events = progress();
    if (OPAL_UNLIKELY(has_idle_policy)) spinwire_note_poll(events);
    else if (!events && crowded && !opal_progress_yield_when_idle) sched_yield();
    return events;
}

/* MPI_WIN_NULL has the first place. */
static inline bool has_windows(void) { return needs_btls && ompi_mpi_windows.size - ompi_mpi_windows.number_free > 1; }

void take_turn(unsigned *turns_waited) {
    static unsigned turns;
    bool shares = crowded || opal_progress_yield_when_idle || threaded() || ++turns % MOST_TURNS == 0 ||
                  (++*turns_waited > 1 && has_windows()) ||
                  (*turns_waited > SHORT_WAIT && turns % TURNS_IN_A_LONG_WAIT == 0);
    if (OPAL_UNLIKELY(shares)) opal_progress();
    else poll_engine(LOOKS_IN_A_TURN);
}

void take_glance(void) {
    static unsigned glances;
    if (OPAL_UNLIKELY(crowded || opal_progress_yield_when_idle || threaded() || ++glances % GLANCES_PER_TURN == 0))
        opal_progress();
    else progress();
}

static inline bool is_ours(const ompi_request_t *request) { return request->req_free == free_request; }

/* To wait is to end a burst of sends, even if there is nothing to wait for. */
static inline void await(ompi_request_t *request) {
    if (REQUEST_COMPLETE(request)) spinwire_push(engine);
    if (threaded() || !is_ours(request)) return;
    for (unsigned turns = 0; !REQUEST_COMPLETE(request);) take_turn_for(&((request_t *)request)->transfer, &turns);
}

int wait_and_free(request_t *request, ompi_status_public_t *status) {
    ompi_request_t *handle = &request->super;
    await(handle);
    if (threaded()) ompi_request_wait_completion(handle);
    if (status != MPI_STATUS_IGNORE) copy_status(status, &handle->req_status);
    int error = handle->req_status.MPI_ERROR;
    free_request(&handle);
    return error;
}

static int wait_one(ompi_request_t **handle, ompi_status_public_t *status) {
    ompi_request_t *request = *handle;
    await(request);
    if (threaded() || !is_ours(request) || request->req_persistent || request->req_status.MPI_ERROR)
        return open_mpis.req_wait(handle, status);
    if (status != MPI_STATUS_IGNORE) copy_status(status, &request->req_status);
    return free_request(handle);
}

/* Anything but ordinary requests of ours that all succeed is left to Open MPI. */
static int wait_all(size_t count, ompi_request_t **handles, ompi_status_public_t *statuses) {
    spinwire_push(engine);
    if (threaded()) return open_mpis.req_wait_all(count, handles, statuses);
    bool ordinary = true;
    unsigned turns = 0;
    for (size_t i = 0; i < count; i++) {
        ompi_request_t *request = handles[i];
        while (!REQUEST_COMPLETE(request) && is_ours(request) && !any_request_failed)
            take_turn_for(&((request_t *)request)->transfer, &turns);
        if (OPAL_UNLIKELY(!REQUEST_COMPLETE(request) || request->req_status.MPI_ERROR))
            return open_mpis.req_wait_all(count, handles, statuses);
        ordinary &= is_ours(request) && !request->req_persistent;
    }
    if (!ordinary) return open_mpis.req_wait_all(count, handles, statuses);
    free_all(count, handles, statuses);
    return OMPI_SUCCESS;
}

/* Whether some are pending, all of those ours, and none has completed. Open MPI's own tests would
 * begin with a fence, which waits for all the program's stores. */
static inline bool all_pending(size_t count, ompi_request_t **handles) {
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        if (handles[i]->req_state == OMPI_REQUEST_INACTIVE) continue;
        if (REQUEST_COMPLETE(handles[i]) || !is_ours(handles[i])) return false;
        any = true;
    }
    return any;
}

static inline bool stay_pending(size_t count, ompi_request_t **handles) {
    if (threaded() || !all_pending(count, handles)) return false;
    take_glance();
    return all_pending(count, handles);
}

static int test_one(ompi_request_t **handle, int *done, ompi_status_public_t *status) {
    if (!stay_pending(1, handle)) return open_mpis.req_test(handle, done, status);
    *done = false;
    return OMPI_SUCCESS;
}

static int test_any(size_t count, ompi_request_t **handles, int *index, int *done, ompi_status_public_t *status) {
    if (!stay_pending(count, handles)) return open_mpis.req_test_any(count, handles, index, done, status);
    *index = MPI_UNDEFINED;
    *done = false;
    return OMPI_SUCCESS;
}

static int test_all(size_t count, ompi_request_t **handles, int *done, ompi_status_public_t *statuses) {
    if (!stay_pending(count, handles)) return open_mpis.req_test_all(count, handles, done, statuses);
    *done = false;
    return OMPI_SUCCESS;
}

static int test_some(size_t count, ompi_request_t **handles, int *done, int *indexes, ompi_status_public_t *statuses) {
    if (!stay_pending(count, handles)) return open_mpis.req_test_some(count, handles, done, indexes, statuses);
    *done = 0;
    return OMPI_SUCCESS;
}

void replace_waits(void) {
    open_mpis = ompi_request_functions;
    ompi_request_functions.req_wait = wait_one;
    ompi_request_functions.req_wait_all = wait_all;
    ompi_request_functions.req_test = test_one;
    ompi_request_functions.req_test_any = test_any;
    ompi_request_functions.req_test_all = test_all;
    ompi_request_functions.req_test_some = test_some;
}

void restore_waits(void) { ompi_request_functions = open_mpis; }
