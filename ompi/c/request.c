/* The life of a request: made, started, perhaps cancelled, completed and freed. */
#include "request.h"

#include <pthread.h>

#include "ompi/mca/pml/base/pml_base_bsend.h"

/* Among a transfer's flags, it says that its bytes are a copy in the attached buffer. */
enum { COPIED = SPINWIRE_FIRST_FREE_FLAG };
/* The longest message that any btl sends eagerly. */
enum { LONGEST_UNBUFFERED = 64 << 10 };

bool any_request_failed;

static request_t *free_requests, *made_requests;
static pthread_mutex_t lists = PTHREAD_MUTEX_INITIALIZER;

static int start_all(size_t count, ompi_request_t **handles);
static int cancel(ompi_request_t *handle, int unused);

RARE static request_t *make_request(void) {
    request_t *request = calloc(1, sizeof *request);
    if (!request) return NULL;
    OBJ_CONSTRUCT(&request->super, ompi_request_t);
    request->super.req_type = OMPI_REQUEST_PML;
    request->super.req_start = start_all;
    request->super.req_free = free_request;
    request->super.req_cancel = cancel;
    request->next_made = made_requests;
    return made_requests = request;
}

request_t *new_request(int mode, int rank, int tag, ompi_communicator_t *comm) {
    bool shared = threaded();
    if (shared) pthread_mutex_lock(&lists);
    request_t *request = free_requests;
    if (OPAL_LIKELY(request)) free_requests = request->next_free;
    else request = make_request();
    if (shared) pthread_mutex_unlock(&lists);
    if (OPAL_UNLIKELY(!request)) return NULL;

    OBJ_RETAIN(comm);
    request->super.req_mpi_object.comm = comm;
    request->super.req_persistent = false;
    request->super.req_complete_cb = NULL;
    request->super.req_complete_cb_data = NULL;
    request->holders = 1;
    request->mode = mode;
    request->transfer.rank = rank;
    request->transfer.tag = tag;
    request->transfer.comm = index_of(comm);
    request->transfer.flags = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? SPINWIRE_SYNCHRONOUS : 0;
    return request;
}

bool set_buffer(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type) {
    request->transfer.start = request->start = (char *)buffer + type->super.true_lb;
    request->transfer.len = count * type->super.size;
    if (is_contiguous(type, count)) return true;
    return (request->transfer.cursor = request->cursor = new_cursor(buffer, count, type));
}

static inline void release(request_t *request) {
    if (add(&request->holders, -1)) return;
    if (OPAL_UNLIKELY(request->cursor)) {
        free_cursor(request->cursor);
        request->transfer.cursor = request->cursor = NULL;
    }
    OMPI_REQUEST_FINI(&request->super);
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    bool shared = threaded();
    if (shared) pthread_mutex_lock(&lists);
    request->next_free = free_requests;
    free_requests = request;
    if (shared) pthread_mutex_unlock(&lists);
    OBJ_RELEASE(comm);
}

int free_request(ompi_request_t **handle) {
    request_t *request = (request_t *)*handle;
    *handle = MPI_REQUEST_NULL;
    release(request);
    return OMPI_SUCCESS;
}

HOT void free_all(size_t count, ompi_request_t **handles, ompi_status_public_t *statuses) {
    /* Backwards, so that they are next used in this order, which the processor prefetches. */
    for (size_t i = count; i--;) {
        if (statuses != MPI_STATUSES_IGNORE) statuses[i] = handles[i]->req_status;
        free_request(&handles[i]);
    }
}

void delete_requests(void) {
    for (request_t *request; (request = made_requests); free(request)) made_requests = request->next_made;
    free_requests = NULL;
}

RARE static void set_failure(ompi_status_public_t *status, int failure) {
    if (failure == SPINWIRE_CANCELLED) {
        *status = (ompi_status_public_t){.MPI_SOURCE = MPI_ANY_SOURCE, .MPI_TAG = MPI_ANY_TAG, ._cancelled = true};
    } else {
        status->MPI_ERROR = error_code(failure);
        __atomic_store_n(&any_request_failed, true, __ATOMIC_RELAXED);
    }
}

static inline void set_status(request_t *request) {
    const spinwire_transfer_t *transfer = &request->transfer;
    ompi_status_public_t *status = &request->super.req_status;
    bool receives = request->mode == RECEIVE;
    status->MPI_SOURCE = receives ? transfer->status.source : request->super.req_mpi_object.comm->c_my_rank;
    status->MPI_TAG = receives ? transfer->status.tag : transfer->tag;
    status->_ucount = receives ? transfer->status.len : transfer->len;
    status->MPI_ERROR = MPI_SUCCESS;
    status->_cancelled = false;
}

RARE static void signal_completion(ompi_request_t *request) {
    opal_atomic_wmb();
    ompi_request_complete(request, true);
}

/* One of the ends that its user waits for has come. */
static inline void count_end(request_t *request) {
    if (add(&request->awaited, -1)) return;
    ompi_request_t *super = &request->super;
    set_status(request);
    if (OPAL_UNLIKELY(request->transfer.status.failure)) set_failure(&super->req_status, request->transfer.status.failure);
    if (OPAL_LIKELY(!threaded() && !super->req_complete_cb && super->req_complete == REQUEST_PENDING)) {
        super->req_complete = REQUEST_COMPLETED;
    } else {
        signal_completion(super);
    }
}

static inline void end_transfer(request_t *request) {
    if (OPAL_LIKELY(!(request->transfer.flags & COPIED))) count_end(request);
    else if (request->transfer.len) mca_pml_base_bsend_request_free(request->transfer.start);
    release(request);
}

RARE static void end_cancel(request_t *request) {
    count_end(request);
    release(request);
}

RARE static void end_in_full(request_t *request) { end_transfer(request); }

/* A receive that has succeeded, and that its user still holds. It has no other end to wait for,
 * so `awaited` is left for `activate` to reset. */
static inline bool is_plain(const request_t *request) {
    return request->mode == RECEIVE && request->holders == 2 && !request->transfer.status.failure &&
           !request->super.req_complete_cb && request->super.req_complete == REQUEST_PENDING;
}

HOT void report(const uint64_t *ended, int count) {
    bool alone = !threaded();
    for (int i = 0; i < count; i++) {
        uintptr_t transfer = ended[i] & ~(uint64_t)SPINWIRE_CANCEL;
        request_t *request = (request_t *)(transfer - offsetof(request_t, transfer));
        if (OPAL_UNLIKELY(ended[i] & SPINWIRE_ACCESS)) {
            end_access((spinwire_tally_t *)(ended[i] - SPINWIRE_ACCESS));
        } else if (OPAL_LIKELY(alone && is_plain(request))) {
            set_status(request);
            request->super.req_complete = REQUEST_COMPLETED;
            request->holders = 1;
        } else if (transfer == ended[i]) {
            end_in_full(request);
        } else {
            end_cancel(request);
        }
    }
}

static inline void activate(request_t *request, int awaited) {
    request->super.req_state = OMPI_REQUEST_ACTIVE;
    /* After a failed wait, Open MPI frees every request that shows an error, even a pending one. */
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    request->super.req_complete = awaited ? REQUEST_PENDING : REQUEST_COMPLETED;
    request->awaited = awaited;
    request->cancelling = false;
    request->transfer.status.failure = 0;
}

void start_sent(request_t *request, uint64_t message) {
    activate(request, 0);
    request->transfer.message = message;
    request->transfer.stage[0] = 0;
    set_status(request);
}

request_t *start_outside(ompi_communicator_t *comm) {
    request_t *request = new_request(MCA_PML_BASE_SEND_STANDARD, MPI_PROC_NULL, MPI_ANY_TAG, comm);
    if (!request) return NULL;
    activate(request, 1);
    request->holders++;
    /* So a cancel finds nothing to take back. */
    request->transfer.message = request->transfer.stage[0] = request->transfer.len = 0;
    return request;
}

void end_outside(request_t *request, int failure) {
    request->transfer.status.failure = failure;
    end_in_full(request);
}

static inline int start_transfer(request_t *request) {
    activate(request, 1);
    add(&request->holders, 1);
    spinwire_transfer_t *transfer = &request->transfer;
    if ((request->mode == RECEIVE ? spinwire_receive(engine, transfer) : spinwire_send(engine, transfer)) == SPINWIRE_ENDED)
        end_transfer(request);
    return OMPI_SUCCESS;
}

/* Under ob1 a short buffered send takes no room in the attached buffer, and programs attach too little
 * for it. With no room, such a message goes as a standard send, which then waits for no match either. */
RARE static int start_unbuffered(request_t *request) {
    spinwire_transfer_t *send = &request->transfer;
    if (send->len > LONGEST_UNBUFFERED) return OMPI_ERR_BUFFER;
    send->start = request->start;
    send->cursor = request->cursor;
    send->flags &= ~COPIED;
    return start_transfer(request);
}

RARE static int start_buffered(request_t *request) {
    spinwire_transfer_t *send = &request->transfer;
    if (send->len) {
        /* Sends that have ended keep their room until a poll reports them. Each failure polls. */
        for (int tries = 0; !(send->start = mca_pml_base_bsend_request_alloc_buf(send->len)); tries++) {
            if (tries == 2) return start_unbuffered(request);
            while (progress() > SPINWIRE_BATCH) continue;
        }
        if (request->cursor) pack(request->cursor, 0, send->start, send->len);
        else memcpy(send->start, request->start, send->len);
    }
    send->cursor = NULL;
    send->flags |= COPIED;
    activate(request, 1);
    add(&request->holders, 1);
    if (spinwire_send(engine, send) == SPINWIRE_ENDED) {
        end_transfer(request);
        count_end(request);
    } else {
        /* What the engine says later is not its user's to wait for. */
        request->awaited = 0;
        set_status(request);
        ompi_request_complete(&request->super, true);
    }
    return OMPI_SUCCESS;
}

int start_request(request_t *request) {
    return OPAL_UNLIKELY(request->mode == MCA_PML_BASE_SEND_BUFFERED) ? start_buffered(request) : start_transfer(request);
}

/* A persistent buffered send may be started while its last message is still on its way. As under ob1,
 * the handle then names a new request, which inherits the program's buffer. */
static int renew(ompi_request_t **handle) {
    request_t *old = (request_t *)*handle;
    request_t *new = new_request(old->mode, old->transfer.rank, old->transfer.tag, old->super.req_mpi_object.comm);
    if (!new) return OMPI_ERR_OUT_OF_RESOURCE;
    OMPI_REQUEST_INIT(&new->super, true);
    new->start = old->start;
    new->cursor = old->cursor;
    new->transfer.len = old->transfer.len;
    old->cursor = NULL;
    *handle = &new->super;
    release(old);
    return OMPI_SUCCESS;
}

static int start_all(size_t count, ompi_request_t **handles) {
    int error = OMPI_SUCCESS;
    for (size_t i = 0; i < count && !error; i++) {
        request_t *request = (request_t *)handles[i];
        if (!request || request->super.req_type != OMPI_REQUEST_PML) continue;
        if (request->mode == MCA_PML_BASE_SEND_BUFFERED && add(&request->holders, 0) > 1) error = renew(&handles[i]);
        if (!error) error = start_request((request_t *)handles[i]);
    }
    if (count > 1) spinwire_push(engine);
    return error;
}

static void cancel_send(request_t *request) {
    ompi_request_t *super = &request->super;
    /* A send that has completed waits again, for the answer. But another thread may have seen that it
     * had completed, so with threads it is this call that waits. */
    bool completed = add(&request->awaited, 1) == 1, waits_here = completed && threaded();
    if (waits_here) add(&request->awaited, 1);
    else if (completed) super->req_complete = REQUEST_PENDING;
    add(&request->holders, 1);
    if (spinwire_cancel_send(engine, &request->transfer) == SPINWIRE_ENDED) end_cancel(request);
    if (!waits_here) return;
    while (add(&request->awaited, 0) > 1 || !REQUEST_COMPLETE(super)) opal_progress();
    add(&request->awaited, -1);
    if (request->transfer.status.failure == SPINWIRE_CANCELLED) set_failure(&super->req_status, SPINWIRE_CANCELLED);
}

static int cancel(ompi_request_t *handle, int unused) {
    (void)unused;
    request_t *request = (request_t *)handle;
    if (handle->req_state != OMPI_REQUEST_ACTIVE || __atomic_exchange_n(&request->cancelling, true, __ATOMIC_RELAXED))
        return OMPI_SUCCESS;
    add(&request->holders, 1);
    if (request->mode != RECEIVE) cancel_send(request);
    else if (spinwire_cancel_receive(engine, &request->transfer) == SPINWIRE_ENDED) end_transfer(request);
    release(request);
    return OMPI_SUCCESS;
}
