/* The pml's calls that send, receive and probe. */
#include "request.h"

#include "ompi/message/message.h"

/* Returns the message's id if it has left, with no need of the engine's attention. */
static inline uint64_t try_send(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                                mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    if (OPAL_UNLIKELY(mode == MCA_PML_BASE_SEND_SYNCHRONOUS || !is_contiguous(type, count))) return 0;
    return spinwire_try_send(engine, index_of(comm), to, tag, (const char *)buffer + type->super.true_lb,
                             count * type->super.size);
}

static inline int give_status(const spinwire_status_t *seen, ompi_status_public_t *status) {
    if (status != MPI_STATUS_IGNORE)
        copy_status(status, &(ompi_status_public_t){.MPI_SOURCE = seen->source, .MPI_TAG = seen->tag, ._ucount = seen->len});
    return OPAL_UNLIKELY(seen->failure) ? error_code(seen->failure) : OMPI_SUCCESS;
}

/* Gives a request, which may be null, its buffer and its handle. */
static inline int prepare(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type,
                          ompi_request_t **handle) {
    if (OPAL_UNLIKELY(!request)) return OMPI_ERR_OUT_OF_RESOURCE;
    *handle = &request->super;
    if (OPAL_LIKELY(set_buffer(request, buffer, count, type))) return OMPI_SUCCESS;
    free_request(handle);
    return OMPI_ERR_OUT_OF_RESOURCE;
}

static inline int begin(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type,
                        ompi_request_t **handle) {
    int error = prepare(request, buffer, count, type, handle);
    if (OPAL_LIKELY(!error) && OPAL_UNLIKELY(error = start_request(request))) free_request(handle);
    return error;
}

static inline int perform(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type,
                          ompi_status_public_t *status) {
    ompi_request_t *handle;
    if (OPAL_LIKELY(request)) request->transfer.flags |= SPINWIRE_BLOCKING;
    int error = begin(request, buffer, count, type, &handle);
    return error ? error : wait_and_free(request, status);
}

static int persist(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type,
                   ompi_request_t **handle) {
    int error = prepare(request, buffer, count, type, handle);
    if (error) return error;
    OMPI_REQUEST_INIT(&request->super, true);
    request->super.req_status = ompi_status_empty;
    return OMPI_SUCCESS;
}

static int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                    mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    if (OPAL_LIKELY(try_send(buffer, count, type, to, tag, mode, comm))) return OMPI_SUCCESS;
    return perform(new_request(mode, to, tag, comm), buffer, count, type, MPI_STATUS_IGNORE);
}

HOT static int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                     mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle) {
    /* Even a message that leaves at once has a request of its own, so that it can be cancelled. */
    request_t *request = new_request(mode, to, tag, comm);
    uint64_t message = request ? try_send(buffer, count, type, to, tag, mode, comm) : 0;
    if (OPAL_UNLIKELY(!message)) return begin(request, buffer, count, type, handle);
    request->transfer.len = count * type->super.size;
    start_sent(request, message);
    *handle = &request->super;
    return OMPI_SUCCESS;
}

static int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                          mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle) {
    return persist(new_request(mode, to, tag, comm), buffer, count, type, handle);
}

static int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int from, int tag, ompi_communicator_t *comm,
                    ompi_status_public_t *status) {
    if (threaded() || OPAL_UNLIKELY(!is_contiguous(type, count)))
        return perform(new_request(RECEIVE, from, tag, comm), buffer, count, type, status);
    char *start = (char *)buffer + type->super.true_lb;
    spinwire_status_t seen = {.len = count * type->super.size};
    if (spinwire_try_receive(engine, index_of(comm), from, tag, start, &seen)) return give_status(&seen, status);
    /* Nobody else can see it, so it needs no request. */
    spinwire_transfer_t receive = {start, seen.len, .rank = from, .tag = tag, .comm = index_of(comm),
                                   .flags = SPINWIRE_BLOCKING | SPINWIRE_WATCHED};
    spinwire_receive(engine, &receive);
    for (unsigned turns = 0; receive.stage[0];) take_turn_for(&receive, &turns);
    return give_status(&receive.status, status);
}

HOT static int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int from, int tag, ompi_communicator_t *comm,
                     ompi_request_t **handle) {
    return begin(new_request(RECEIVE, from, tag, comm), buffer, count, type, handle);
}

static int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int from, int tag,
                          ompi_communicator_t *comm, ompi_request_t **handle) {
    return persist(new_request(RECEIVE, from, tag, comm), buffer, count, type, handle);
}

/* Looks for a message: until there is one if the probe blocks, and otherwise before and after one poll. */
static inline int look(spinwire_transfer_t *probe, int *found, ompi_status_public_t *status) {
    *found = spinwire_probe(engine, probe) == SPINWIRE_ENDED;
    if (probe->flags & SPINWIRE_BLOCKING) {
        for (unsigned idle = 0; !*found; *found = spinwire_probe(engine, probe) == SPINWIRE_ENDED) take_turn(&idle);
    } else if (!*found) {
        take_glance();
        *found = spinwire_probe(engine, probe) == SPINWIRE_ENDED;
    }
    if (!*found) return OMPI_SUCCESS;
    *found = !probe->status.failure;
    return give_status(&probe->status, status);
}

static int pml_iprobe(int from, int tag, ompi_communicator_t *comm, int *found, ompi_status_public_t *status) {
    spinwire_status_t seen;
    if (!threaded() && (*found = spinwire_try_probe(engine, index_of(comm), from, tag, false, &seen)))
        return give_status(&seen, status);
    return look(&(spinwire_transfer_t){.rank = from, .tag = tag, .comm = index_of(comm)}, found, status);
}

static int pml_probe(int from, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    spinwire_status_t seen;
    if (!threaded() && spinwire_try_probe(engine, index_of(comm), from, tag, true, &seen)) return give_status(&seen, status);
    spinwire_transfer_t probe = {.rank = from, .tag = tag, .comm = index_of(comm), .flags = SPINWIRE_BLOCKING};
    return look(&probe, &(int){0}, status);
}

/* The message keeps the request that will receive it. */
static int claim(int flags, int from, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **handle,
                 ompi_status_public_t *status) {
    /* Not from Open MPI's free list, whose inline code depends on the compiler that built it. */
    ompi_message_t *message = OBJ_NEW(ompi_message_t);
    request_t *request = new_request(RECEIVE, from, tag, comm);
    int error = OMPI_ERR_OUT_OF_RESOURCE;
    *found = false;
    if (message && request) {
        request->transfer.flags = flags | SPINWIRE_CLAIMED;
        error = look(&request->transfer, found, status);
    }
    if (*found) {
        message->comm = comm;
        message->req_ptr = request;
        message->peer = request->transfer.rank = request->transfer.status.source;
        message->count = request->transfer.status.len;
    } else {
        if (message) OBJ_RELEASE(message);
        if (request) free_request(&(ompi_request_t *){&request->super});
    }
    *handle = *found ? message : MPI_MESSAGE_NULL;
    return error;
}

static int pml_improbe(int from, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **handle,
                       ompi_status_public_t *status) {
    return claim(0, from, tag, comm, found, handle, status);
}

static int pml_mprobe(int from, int tag, ompi_communicator_t *comm, ompi_message_t **handle,
                      ompi_status_public_t *status) {
    return claim(SPINWIRE_BLOCKING, from, tag, comm, &(int){0}, handle, status);
}

static request_t *take_claim(ompi_message_t **handle) {
    request_t *request = (*handle)->req_ptr;
    /* It has matched, so there is nothing to cancel if its sender has gone. */
    request->transfer.flags |= SPINWIRE_BLOCKING;
    if ((*handle)->m_f_to_c_index != MPI_UNDEFINED)
        opal_pointer_array_set_item(&ompi_message_f_to_c_table, (*handle)->m_f_to_c_index, NULL);
    OBJ_RELEASE(*handle);
    *handle = MPI_MESSAGE_NULL;
    return request;
}

static int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                      ompi_request_t **handle) {
    return begin(take_claim(message), buffer, count, type, handle);
}

static int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                     ompi_status_public_t *status) {
    return perform(take_claim(message), buffer, count, type, status);
}

static int pml_start(size_t count, ompi_request_t **handles) {
    int error = OMPI_SUCCESS;
    for (size_t i = 0; i < count && !error; i++)
        if (handles[i] && handles[i]->req_type == OMPI_REQUEST_PML) error = handles[i]->req_start(1, &handles[i]);
    return error;
}

void add_message_calls(mca_pml_base_module_t *module) {
    module->pml_send = pml_send;
    module->pml_isend = pml_isend;
    module->pml_isend_init = pml_isend_init;
    module->pml_recv = pml_recv;
    module->pml_irecv = pml_irecv;
    module->pml_irecv_init = pml_irecv_init;
    module->pml_probe = pml_probe;
    module->pml_iprobe = pml_iprobe;
    module->pml_mprobe = pml_mprobe;
    module->pml_improbe = pml_improbe;
    module->pml_mrecv = pml_mrecv;
    module->pml_imrecv = pml_imrecv;
    module->pml_start = pml_start;
}
