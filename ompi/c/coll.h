/* What the files of the coll component share, and its boundary with ../src/exports/collectives.rs. */
#ifndef COLL_H
#define COLL_H

#include "request.h"

#include "ompi/mca/coll/coll.h"

typedef struct spinwire_group spinwire_group_t;
typedef struct { uint64_t words[3]; } spinwire_collective_id_t;

/* The Rust part has these in the same order. */
typedef enum { BARRIER, BROADCAST, REDUCE, ALLREDUCE, GATHER, SCATTER, ALLGATHER, REDUCE_SCATTER, ALL_TO_ALL } kind_t;

/* Memory with no gaps. With `counts`, it has a block for each rank, of so many units. Those lie side by
 * side unless there are `places`, which are in units too. */
typedef struct {
    char *start;
    const int *counts, *places;
    size_t unit;
} spinwire_blocks_t;

typedef struct {
    spinwire_blocks_t input, output;
    /* The bytes of the vector or of one block. If the blocks vary, those of this rank's own. */
    size_t len;
    int root;
    uint8_t kind, reduction, element;
    bool varies;
} spinwire_collective_t;

/* An outcome is this, zero for success, or a number for spinwire_describe. */
enum { SPINWIRE_OPEN = -1 };

/* A communicator has one group for each `lane`. Null if it fails, and then `failure` says why. */
spinwire_group_t *spinwire_new_group(spinwire_t *engine, uint16_t comm, uint32_t lane, int *failure);
/* Its next collective makes its shared memory. */
void spinwire_hasten_setup(spinwire_t *engine, const spinwire_group_t *group);
/* It must have no open collective. The engine is null once it has been closed. */
void spinwire_free_group(spinwire_t *engine, spinwire_group_t *group);
/* Until it has an outcome, its memory belongs to the engine. A `patient` call may spin for a moment. */
int spinwire_start_collective(spinwire_t *engine, const spinwire_group_t *group, const spinwire_collective_t *collective,
                              bool patient, spinwire_collective_id_t *id);
/* The same, at less cost, for an allreduce in contiguous memory. With no bytes, it is a barrier. */
int spinwire_start_allreduce(spinwire_t *engine, const spinwire_group_t *group, const void *input, void *output, size_t len,
                             uint8_t reduction, uint8_t element, bool patient, spinwire_collective_id_t *id);
int spinwire_collective_outcome(spinwire_t *engine, const spinwire_collective_id_t *id);

#pragma GCC visibility push(hidden)

/* The collectives of a communicator that block, or those that do not. Each kind keeps its own order:
 * MPI_Comm_idup starts some of the second from inside progress, at moments that differ between ranks. */
typedef struct lane {
    spinwire_group_t *group;
    /* The open ones, oldest first, and the next lane that has any. */
    struct open_collective *first, *last;
    struct lane *next_busy;
} lane_t;

#define REDUCTIONS(each) each(allreduce) each(reduce) each(reduce_scatter) each(reduce_scatter_block) \
    each(iallreduce) each(ireduce) each(ireduce_scatter) each(ireduce_scatter_block)

typedef struct {
    mca_coll_base_module_t super;
    /* That grows within the 5.0 series, and one build serves several of its releases. */
    void *room_to_grow[8];
    lane_t lanes[2];
    /* What the communicator had before, for the reductions that the engine does not do. */
    struct {
#define FIELDS(name) mca_coll_base_module_##name##_fn_t name; mca_coll_base_module_t *name##_module;
        REDUCTIONS(FIELDS)
#undef FIELDS
    } beneath;
} module_t;

/* A program's buffer: `blocks` of `count` items each, or of `counts` at `places`. With no type it is not
 * used on this rank. */
typedef struct {
    const void *buffer;
    ompi_datatype_t *type;
    size_t count;
    int blocks;
    const int *counts, *places;
} side_t;

static inline size_t own_bytes(const side_t *side, int rank) {
    return side->type ? (side->counts ? (size_t)side->counts[rank] : side->count) * side->type->super.size : 0;
}

typedef struct {
    kind_t kind;
    int root;
    side_t input, output;
    /* The input is within the output, or for a scatter the other way round. */
    bool in_place;
    bool varies;
    /* As name_arithmetic gives them. */
    uint8_t reduction, element;
} call_t;

/* coll_calls.c */
void add_collective_calls(mca_coll_base_module_t *module);

/* coll_run.c. With a `request`, it does not block. */
int run_collective(const call_t *call, ompi_communicator_t *comm, module_t *module, ompi_request_t **request);
/* The short way for a blocking allreduce or a barrier, which need no staging. */
int run_allreduce(const call_t *call, ompi_communicator_t *comm, module_t *module);
/* Makes the shared memory of the blocking collectives now. It waits for all ranks. */
void prepare_collectives(ompi_communicator_t *comm, module_t *module);

/* coll_staging.c */
/* Copies of the sides that have gaps, or that the result would write over. */
typedef struct {
    char *input, *output;
    side_t result;
    /* Copies of the result's counts and places. */
    int *lists;
} staging_t;

/* False if there is no memory. */
bool stage(const call_t *call, int rank, staging_t *staging, spinwire_collective_t *collective);
/* Puts the result in its place if there is one, and frees the copies. False if there is no memory. */
bool unstage(staging_t *staging, bool succeeded);

#pragma GCC visibility pop
#endif
