/* The component's requests. */
#ifndef REQUEST_H
#define REQUEST_H

#include "pml.h"

#pragma GCC visibility push(hidden)

/* The send modes, and this. */
enum { RECEIVE = MCA_PML_BASE_SEND_SIZE };

typedef struct request {
    ompi_request_t super;
    spinwire_transfer_t transfer;
    /* Its user, and each end that the engine has yet to report. At zero it is reused. */
    int holders;
    /* How many of those ends its user waits for. */
    int awaited;
    int mode;
    bool cancelling;
    /* A buffered send goes from a copy in the attached buffer. Meanwhile these keep the program's. */
    void *start, *cursor;
    struct request *next_free, *next_made;
} request_t;

extern bool any_request_failed;

/* Changes a count that threads may share, and returns the new value. */
static inline int add(int *count, int change) {
    return threaded() ? __atomic_add_fetch(count, change, __ATOMIC_ACQ_REL) : (*count += change);
}

/* An inactive request, or null if there is no memory. */
request_t *new_request(int mode, int rank, int tag, ompi_communicator_t *comm);
/* Says where its bytes are. False if there is no memory. */
bool set_buffer(request_t *request, const void *buffer, size_t count, ompi_datatype_t *type);
int start_request(request_t *request);
/* Starts a send that spinwire_try_send has already made. */
void start_sent(request_t *request, uint64_t message);
/* An active request that is no message's, or null. It ends by the second call. */
request_t *start_outside(ompi_communicator_t *comm);
void end_outside(request_t *request, int failure);
int free_request(ompi_request_t **handle);
void free_all(size_t count, ompi_request_t **handles, ompi_status_public_t *statuses);
/* The engine has reported these. */
void report(const uint64_t *ended, int count);
void delete_requests(void);

/* access.c */
void end_access(spinwire_tally_t *tally);

/* wait.c */
void take_turn(unsigned *idle_turns), take_glance(void);
/* A turn of a lone thread's wait for this transfer, which a look can then name. */
static inline void take_turn_for(const spinwire_transfer_t *transfer, unsigned *idle_turns) {
    __atomic_store_n(&awaited_transfer, transfer, __ATOMIC_RELAXED);
    take_turn(idle_turns);
    __atomic_store_n(&awaited_transfer, NULL, __ATOMIC_RELAXED);
}
int wait_and_free(request_t *request, ompi_status_public_t *status);

/* MPI_ERROR is left alone, as the standard says for every call that returns one status. */
static inline void copy_status(ompi_status_public_t *to, const ompi_status_public_t *from) {
    to->MPI_SOURCE = from->MPI_SOURCE;
    to->MPI_TAG = from->MPI_TAG;
    to->_cancelled = from->_cancelled;
    to->_ucount = from->_ucount;
}

#pragma GCC visibility pop
#endif
