/* An MPI error code for each failure, whose string names the rank and the cause. */
#include "pml.h"

#include <pthread.h>

#include "ompi/errhandler/errcode.h"

/* Open MPI keeps a code until the end, so only this many are made. Later failures get their class. */
enum { MOST_CODES = 1024 };

static int codes[MOST_CODES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

RARE int error_code(int failure) {
    if (failure == SPINWIRE_TRUNCATED) return MPI_ERR_TRUNCATE;
    if (failure == SPINWIRE_OUT_OF_RANGE) return MPI_ERR_RMA_RANGE;
    if (failure == SPINWIRE_UNDEFINED) return MPI_ERR_OP;
    if (failure == SPINWIRE_NO_MEMORY) return MPI_ERR_NO_MEM;
    if (failure >= MOST_CODES) return MPI_ERR_OTHER;
    char text[MPI_MAX_ERROR_STRING];
    spinwire_describe(engine, failure, text, sizeof text);
    pthread_mutex_lock(&lock);
    if (!codes[failure]) {
        codes[failure] = ompi_mpi_errcode_add(MPI_ERR_OTHER);
        ompi_mpi_errnum_add_string(codes[failure], text, strlen(text) + 1);
    }
    int code = codes[failure];
    pthread_mutex_unlock(&lock);
    return code;
}

void forget_errors(void) { memset(codes, 0, sizeof codes); }
