/* Starting a collective, and waiting for it or reporting its end to a request. */
#include "coll.h"

#include <pthread.h>

#include "opal/runtime/opal_progress.h"

/* Open MPI's bindings take the request of any collective for one of these. Its size changes within a
 * series, so only its class knows that. */
extern opal_class_t ompi_coll_base_nbc_request_t_class;

typedef struct open_collective {
    spinwire_collective_id_t id;
    staging_t staging;
    ompi_request_t *request;
    int outcome;
    struct open_collective *next;
} open_t;

static lane_t *busy_lanes;
static pthread_mutex_t lanes_lock = PTHREAD_MUTEX_INITIALIZER;

static inline int finish(staging_t *staging, int outcome) {
    if (OPAL_UNLIKELY(!unstage(staging, !outcome))) return OMPI_ERR_OUT_OF_RESOURCE;
    return OPAL_UNLIKELY(outcome) ? error_code(outcome) : OMPI_SUCCESS;
}

static void complete(open_t *open) {
    ompi_request_t *request = open->request;
    request->req_status.MPI_ERROR = finish(&open->staging, open->outcome);
    free(open);
    opal_atomic_wmb();
    ompi_request_complete(request, true);
}

/* Polls move collectives on, so this only reports them. It does so outside the lock, since a request's
 * callback may start another. */
static int report_collectives(void) {
    if (!__atomic_load_n(&busy_lanes, __ATOMIC_RELAXED) || !engine) return 0;
    bool shared = threaded();
    if (shared && pthread_mutex_trylock(&lanes_lock)) return 0;
    open_t *ended = NULL, **end = &ended;
    for (lane_t **place = &busy_lanes, *lane; (lane = *place);) {
        for (open_t *open; (open = lane->first); lane->first = open->next, *end = open, end = &open->next)
            if ((open->outcome = spinwire_collective_outcome(engine, &open->id)) == SPINWIRE_OPEN) break;
        if (lane->first) place = &lane->next_busy;
        else __atomic_store_n(place, lane->next_busy, __ATOMIC_RELAXED);
    }
    *end = NULL;
    if (shared) pthread_mutex_unlock(&lanes_lock);
    int count = 0;
    for (open_t *open; (open = ended); count++) ended = open->next, complete(open);
    return count;
}

static int free_collective_request(ompi_request_t **handle) {
    ompi_request_t *request = *handle;
    if (!REQUEST_COMPLETE(request)) return MPI_ERR_REQUEST;
    ompi_communicator_t *comm = request->req_mpi_object.comm;
    *handle = MPI_REQUEST_NULL;
    OMPI_REQUEST_FINI(request);
    OBJ_RELEASE(request);
    OBJ_RELEASE(comm);
    return OMPI_SUCCESS;
}

/* The standard allows no collective to be cancelled. */
static int refuse_cancel(ompi_request_t *request, int unused) { return (void)request, (void)unused, MPI_ERR_REQUEST; }

/* With no `collective`, the request is complete at once. */
RARE static int start(const spinwire_collective_t *collective, staging_t *staging, ompi_communicator_t *comm, lane_t *lane,
                      ompi_request_t **handle) {
    open_t *open = malloc(sizeof *open);
    ompi_request_t *request = open ? (ompi_request_t *)opal_obj_new(&ompi_coll_base_nbc_request_t_class) : NULL;
    if (!request) return free(open), unstage(staging, false), OMPI_ERR_OUT_OF_RESOURCE;
    OMPI_REQUEST_INIT(request, false);
    OBJ_RETAIN(comm);
    request->req_type = OMPI_REQUEST_COLL;
    request->req_state = OMPI_REQUEST_ACTIVE;
    request->req_status = ompi_status_empty;
    request->req_mpi_object.comm = comm;
    request->req_free = free_collective_request;
    request->req_cancel = refuse_cancel;
    *open = (open_t){.staging = *staging, .request = *handle = request};

    bool shared = threaded();
    if (shared) pthread_mutex_lock(&lanes_lock);
    if (collective) open->outcome = spinwire_start_collective(engine, lane->group, collective, false, &open->id);
    bool is_open = open->outcome == SPINWIRE_OPEN;
    if (is_open && lane->first) {
        lane->last = lane->last->next = open;
    } else if (is_open) {
        lane->first = lane->last = open;
        lane->next_busy = busy_lanes;
        __atomic_store_n(&busy_lanes, lane, __ATOMIC_RELAXED);
    }
    if (shared) pthread_mutex_unlock(&lanes_lock);
    if (!is_open) complete(open);
    return OMPI_SUCCESS;
}

RARE static int open_lane(ompi_communicator_t *comm, module_t *module, bool is_nonblocking) {
    int failure;
    if (is_nonblocking) opal_progress_register(report_collectives);
    module->lanes[is_nonblocking].group = spinwire_new_group(engine, index_of(comm), is_nonblocking, &failure);
    return module->lanes[is_nonblocking].group ? OMPI_SUCCESS : error_code(failure);
}

static inline bool has_bytes(const side_t *side) {
    for (int i = 0; i < (side->counts ? side->blocks : 1); i++)
        if (own_bytes(side, i)) return true;
    return false;
}

/* Whether all ranks know that it moves nothing. Open MPI drops such a call on those that give a count of
 * zero, but not on those that give an empty type, so it must not count as a collective. */
static inline bool is_empty(const call_t *call) {
    if (call->kind == BARRIER || (call->varies && call->kind != ALLGATHER && call->kind != REDUCE_SCATTER)) return false;
    return call->input.type && !call->output.counts ? !has_bytes(&call->input) : !has_bytes(&call->output);
}

/* Whether this rank's own block has two lengths, where the engine takes one for both. */
static inline bool disagrees(const call_t *call, int rank) {
    return call->input.type && call->output.type && (!call->varies || call->kind == ALLGATHER) &&
           own_bytes(&call->input, rank) != own_bytes(&call->output, rank);
}

static inline bool is_patient(void) { return !crowded && !threaded(); }

RARE static int await_outcome(const spinwire_collective_id_t *id) {
    int outcome;
    for (unsigned turns = 0; (outcome = spinwire_collective_outcome(engine, id)) == SPINWIRE_OPEN;) take_turn(&turns);
    return outcome;
}

int run_collective(const call_t *call, ompi_communicator_t *comm, module_t *module, ompi_request_t **request) {
    lane_t *lane = &module->lanes[request != NULL];
    int rank = ompi_comm_rank(comm), error;
    if (OPAL_UNLIKELY(disagrees(call, rank))) return MPI_ERR_TRUNCATE;
    if (OPAL_UNLIKELY(is_empty(call))) return request ? start(NULL, &(staging_t){0}, comm, lane, request) : OMPI_SUCCESS;
    if (OPAL_UNLIKELY(!lane->group) && (error = open_lane(comm, module, request != NULL))) return error;
    staging_t staging;
    spinwire_collective_t collective;
    if (OPAL_UNLIKELY(!stage(call, rank, &staging, &collective))) return OMPI_ERR_OUT_OF_RESOURCE;
    if (request) return start(&collective, &staging, comm, lane, request);

    spinwire_collective_id_t id;
    int outcome = spinwire_start_collective(engine, lane->group, &collective, is_patient(), &id);
    return finish(&staging, outcome == SPINWIRE_OPEN ? await_outcome(&id) : outcome);
}

int run_allreduce(const call_t *call, ompi_communicator_t *comm, module_t *module) {
    int error;
    size_t len = call->kind == BARRIER ? 0 : own_bytes(&call->input, 0);
    if (OPAL_UNLIKELY(!len && call->kind != BARRIER)) return OMPI_SUCCESS;
    if (OPAL_UNLIKELY(!module->lanes->group) && (error = open_lane(comm, module, false))) return error;
    spinwire_collective_id_t id;
    int outcome = spinwire_start_allreduce(engine, module->lanes->group, call->input.buffer, (void *)call->output.buffer, len,
                                           call->reduction, call->element, is_patient(), &id);
    if (outcome == SPINWIRE_OPEN) outcome = await_outcome(&id);
    return OPAL_UNLIKELY(outcome) ? error_code(outcome) : OMPI_SUCCESS;
}

/* If this fails, so does the program's first collective, which can report it. */
void prepare_collectives(ompi_communicator_t *comm, module_t *module) {
    if (open_lane(comm, module, false)) return;
    spinwire_hasten_setup(engine, module->lanes->group);
    run_allreduce(&(call_t){.kind = BARRIER}, comm, module);
}
