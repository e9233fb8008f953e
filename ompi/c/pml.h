/* What the files of the component share. */
#ifndef PML_H
#define PML_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/request/request.h"
#include "ompi/runtime/mpiruntime.h"

#include "spinwire.h"

#define OMPI_SERIES (OMPI_MAJOR_VERSION * 100 + OMPI_MINOR_VERSION)
#if OMPI_SERIES != 401 && OMPI_SERIES != 500
#error "the component is written for Open MPI 4.1 and 5.0"
#endif

#pragma GCC visibility push(hidden)

/* For the short paths: everything that they call is inlined, unless it is marked otherwise. */
#define HOT __attribute__((flatten))
#define RARE __attribute__((noinline))

extern spinwire_t *engine;

/* Whether several threads may be in MPI at once. */
static inline bool threaded(void) {
#if OMPI_SERIES == 401
    return OPAL_UNLIKELY(ompi_mpi_thread_multiple);
#else
    /* A session does not set that flag. */
    return OPAL_UNLIKELY(opal_using_threads());
#endif
}

static inline uint16_t index_of(const ompi_communicator_t *comm) {
#if OMPI_SERIES == 401
    return comm->c_contextid;
#else
    return comm->c_index;
#endif
}

/* select.c */
const char *misfit(void);
bool select_components(void);
/* Whether the user has chosen Open MPI's own windows, which need its btls. */
extern bool needs_btls;

/* datatype.c */
static inline bool is_contiguous(const ompi_datatype_t *type, size_t count) {
    uint16_t flags = type->super.flags;
    return OPAL_LIKELY(flags & OPAL_DATATYPE_FLAG_NO_GAPS) || (count == 1 && flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) ||
           count * type->super.size == 0;
}

/* A cursor retains its type. It is null if there is no memory. */
void *new_cursor(const void *buffer, size_t count, ompi_datatype_t *type);
void free_cursor(void *cursor);
/* The next bytes that lie together, for a caller that neither packs nor unpacks. There must be some. */
char *next_block(void *cursor, size_t *len);
void pack(void *cursor, size_t offset, char *part, size_t len);
void unpack(void *cursor, size_t offset, char *part, size_t len);

/* arithmetic.c */
/* Whether a predefined type is one number, and no pair. */
bool is_scalar(const ompi_datatype_t *basic);
uint8_t integer_element(size_t size, bool is_signed);
/* Gives the engine's codes for an operation on a predefined type. False if it has none. */
bool name_arithmetic(MPI_Op op, const ompi_datatype_t *basic, uint8_t *code, uint8_t *element);

/* errors.c */
int error_code(int failure);
void forget_errors(void);

/* looking.c */
extern const void *awaited_transfer;
uint32_t describe_communicator(void *communicator, char name[SPINWIRE_NAME]);
void describe_windows(void *to, void (*tell)(void *to, const spinwire_window_t *));

/* messages.c */
void add_message_calls(mca_pml_base_module_t *module);

/* wait.c */
/* Whether every turn of a wait may have to give up the CPU: because this host has more ranks than CPUs for
 * them, or by the user's policy. */
extern bool crowded, has_idle_policy;
int progress(void), progress_for_open_mpi(void);
void replace_waits(void), restore_waits(void);

#pragma GCC visibility pop
#endif
