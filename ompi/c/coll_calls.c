/* MPI's collectives in the engine's terms. Only a reduction is ever left to the module beneath, by its
 * operation and its type, which are the same on all ranks. */
#include "coll.h"

typedef ompi_datatype_t type_t;
typedef struct ompi_op_t op_t;

static inline int block_on(const call_t *call, ompi_communicator_t *comm, module_t *module) {
    if (call->kind == BARRIER || call->kind == ALLREDUCE) return run_allreduce(call, comm, module);
    return run_collective(call, comm, module, NULL);
}

#define ONE(buffer, count, type) (side_t){buffer, type, count, 1, NULL, NULL}
#define EACH(buffer, count, type) (side_t){buffer, type, count, ompi_comm_size(comm), NULL, NULL}
#define VARIED(buffer, counts, places, type) (side_t){buffer, type, 0, ompi_comm_size(comm), counts, places}
#define UNUSED (side_t){NULL, NULL, 0, 0, NULL, NULL}
#define AT_ROOT(side) (ompi_comm_rank(comm) == root ? side : UNUSED)
#define UNLESS_IN_PLACE(buffer, side) (buffer == MPI_IN_PLACE ? UNUSED : side)
#define LIST(...) __VA_ARGS__

/* Defines the blocking call and its twin, given the fields of a call_t. They give all, since GCC would
 * otherwise clear the whole with an instruction that is slow to start. */
#define MOVES(name, parameters, ...)                                                                          \
    HOT static int name(LIST parameters ompi_communicator_t *comm, mca_coll_base_module_t *module) {          \
        return block_on(&(call_t){__VA_ARGS__, 0, 0}, comm, (module_t *)module);                              \
    }                                                                                                         \
    static int i##name(LIST parameters ompi_communicator_t *comm, ompi_request_t **request,                   \
                       mca_coll_base_module_t *module) {                                                      \
        return run_collective(&(call_t){__VA_ARGS__, 0, 0}, comm, (module_t *)module, request);               \
    }

/* coll/han expects to be the communicator's module while it runs. It may put another in its place, and
 * call that through the communicator. */
#define TRADE_PLACES(name) do {                                                                               \
        __auto_type function = module->beneath.name;                                                          \
        mca_coll_base_module_t *its_module = module->beneath.name##_module;                                   \
        module->beneath.name = comm->c_coll->coll_##name;                                                     \
        module->beneath.name##_module = comm->c_coll->coll_##name##_module;                                   \
        comm->c_coll->coll_##name = function;                                                                 \
        comm->c_coll->coll_##name##_module = its_module;                                                      \
    } while (0)

#define REDUCES(name, parameters, arguments, ...)                                                             \
    HOT static int name(LIST parameters ompi_communicator_t *comm, mca_coll_base_module_t *super) {           \
        module_t *module = (module_t *)super;                                                                 \
        call_t call = {.in_place = from == MPI_IN_PLACE, __VA_ARGS__, .reduction = 0, .element = 0};          \
        if (OPAL_LIKELY(name_arithmetic(op, type, &call.reduction, &call.element)))                           \
            return block_on(&call, comm, module);                                                             \
        TRADE_PLACES(name);                                                                                   \
        int error = comm->c_coll->coll_##name(LIST arguments, comm, comm->c_coll->coll_##name##_module);      \
        TRADE_PLACES(name);                                                                                   \
        return error;                                                                                         \
    }                                                                                                         \
    static int i##name(LIST parameters ompi_communicator_t *comm, ompi_request_t **request,                   \
                       mca_coll_base_module_t *super) {                                                       \
        module_t *module = (module_t *)super;                                                                 \
        call_t call = {.in_place = from == MPI_IN_PLACE, __VA_ARGS__, .reduction = 0, .element = 0};          \
        if (name_arithmetic(op, type, &call.reduction, &call.element))                                        \
            return run_collective(&call, comm, module, request);                                              \
        return module->beneath.i##name(LIST arguments, comm, request, module->beneath.i##name##_module);      \
    }

#define SENT const void *from, int sent, type_t *sent_type
#define SENT_VARIED const void *from, const int *sent, const int *sent_places, type_t *sent_type
#define RECEIVED void *to, int received, type_t *received_type
#define RECEIVED_VARIED void *to, const int *received, const int *received_places, type_t *received_type

MOVES(barrier, (), BARRIER, 0, UNUSED, UNUSED, false, .varies = false)

MOVES(bcast, (void *buffer, int count, type_t *type, int root, ), BROADCAST, root, UNUSED, ONE(buffer, count, type),
      false, .varies = false)

MOVES(gather, (SENT, RECEIVED, int root, ), GATHER, root, UNLESS_IN_PLACE(from, ONE(from, sent, sent_type)),
      AT_ROOT(EACH(to, received, received_type)), from == MPI_IN_PLACE, .varies = false)

MOVES(gatherv, (SENT, RECEIVED_VARIED, int root, ), GATHER, root, UNLESS_IN_PLACE(from, ONE(from, sent, sent_type)),
      AT_ROOT(VARIED(to, received, received_places, received_type)), from == MPI_IN_PLACE, .varies = true)

MOVES(scatter, (SENT, RECEIVED, int root, ), SCATTER, root, AT_ROOT(EACH(from, sent, sent_type)),
      UNLESS_IN_PLACE(to, ONE(to, received, received_type)), to == MPI_IN_PLACE, .varies = false)

MOVES(scatterv, (SENT_VARIED, RECEIVED, int root, ), SCATTER, root, AT_ROOT(VARIED(from, sent, sent_places, sent_type)),
      UNLESS_IN_PLACE(to, ONE(to, received, received_type)), to == MPI_IN_PLACE, .varies = true)

MOVES(allgather, (SENT, RECEIVED, ), ALLGATHER, 0, UNLESS_IN_PLACE(from, ONE(from, sent, sent_type)),
      EACH(to, received, received_type), from == MPI_IN_PLACE, .varies = false)

MOVES(allgatherv, (SENT, RECEIVED_VARIED, ), ALLGATHER, 0, UNLESS_IN_PLACE(from, ONE(from, sent, sent_type)),
      VARIED(to, received, received_places, received_type), from == MPI_IN_PLACE, .varies = true)

MOVES(alltoall, (SENT, RECEIVED, ), ALL_TO_ALL, 0,
      from == MPI_IN_PLACE ? EACH(to, received, received_type) : EACH(from, sent, sent_type),
      EACH(to, received, received_type), from == MPI_IN_PLACE, .varies = false)

MOVES(alltoallv, (SENT_VARIED, RECEIVED_VARIED, ), ALL_TO_ALL, 0,
      from == MPI_IN_PLACE ? VARIED(to, received, received_places, received_type) : VARIED(from, sent, sent_places, sent_type),
      VARIED(to, received, received_places, received_type), from == MPI_IN_PLACE, .varies = true)

#define SOURCE (from == MPI_IN_PLACE ? to : from)

REDUCES(allreduce, (const void *from, void *to, int count, type_t *type, op_t *op, ), (from, to, count, type, op),
        .kind = ALLREDUCE, .root = 0, .input = ONE(SOURCE, count, type), .output = ONE(to, count, type), .varies = false)

REDUCES(reduce, (const void *from, void *to, int count, type_t *type, op_t *op, int root, ), (from, to, count, type, op, root),
        .kind = REDUCE, .root = root, .input = ONE(SOURCE, count, type), .output = AT_ROOT(ONE(to, count, type)), .varies = false)

REDUCES(reduce_scatter_block, (const void *from, void *to, int count, type_t *type, op_t *op, ), (from, to, count, type, op),
        .kind = REDUCE_SCATTER, .root = 0, .input = EACH(SOURCE, count, type), .output = ONE(to, count, type), .varies = false)

REDUCES(reduce_scatter, (const void *from, void *to, const int *counts, type_t *type, op_t *op, ), (from, to, counts, type, op),
        .kind = REDUCE_SCATTER, .root = 0, .input = VARIED(SOURCE, counts, NULL, type),
        .output = ONE(to, counts[ompi_comm_rank(comm)], type), .varies = true)

void add_collective_calls(mca_coll_base_module_t *module) {
#define ADD(name) module->coll_##name = name, module->coll_i##name = i##name
    ADD(barrier), ADD(bcast), ADD(gather), ADD(gatherv), ADD(scatter), ADD(scatterv), ADD(allgather), ADD(allgatherv);
    ADD(alltoall), ADD(alltoallv), ADD(allreduce), ADD(reduce), ADD(reduce_scatter), ADD(reduce_scatter_block);
}
