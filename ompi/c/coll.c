/* The coll component: which communicators it serves, and the life of its module on each. */
#include "coll.h"

/* Above Open MPI's own algorithms and its wrapper for GPUs, which the pml does not run beside. Below
 * those that a switch carries out. */
enum { PRIORITY = 80 };

static void construct(module_t *module) {
    memset(module->lanes, 0, sizeof module->lanes);
    memset(&module->beneath, 0, sizeof module->beneath);
}

/* Each open collective retains its communicator, so none is left. */
static void destruct(module_t *module) {
    for (int lane = 0; lane < 2; lane++)
        if (module->lanes[lane].group) spinwire_free_group(engine, module->lanes[lane].group);
}

static OBJ_CLASS_INSTANCE(module_t, mca_coll_base_module_t, construct, destruct);

static int enable(mca_coll_base_module_t *super, ompi_communicator_t *comm) {
    module_t *module = (module_t *)super;
#define REQUIRE(name) if (!comm->c_coll->coll_##name) return OMPI_ERR_NOT_FOUND;
    REDUCTIONS(REQUIRE)
#define KEEP(name)                                                      \
    module->beneath.name = comm->c_coll->coll_##name;                   \
    module->beneath.name##_module = comm->c_coll->coll_##name##_module; \
    OBJ_RETAIN(module->beneath.name##_module);
    REDUCTIONS(KEEP)
    /* MPI_Init is waiting for all ranks anyway. Between hosts that would take links which the job may never need. */
    if (comm == &ompi_mpi_comm_world.comm && ompi_comm_size(comm) > 2 && !ompi_group_have_remote_peers(comm->c_local_group))
        prepare_collectives(comm, module);
    return OMPI_SUCCESS;
}

/* As Open MPI would have, had that module kept its place. */
static void let_go(mca_coll_base_module_t **kept, ompi_communicator_t *comm) {
    mca_coll_base_module_t *module = *kept;
    *kept = NULL;
    if (!module) return;
    if (module->coll_module_disable) module->coll_module_disable(module, comm);
    OBJ_RELEASE(module);
}

/* It is called once for each function that the communicator has of the module. */
static int disable(mca_coll_base_module_t *super, ompi_communicator_t *comm) {
#define LET_GO(name) let_go(&((module_t *)super)->beneath.name##_module, comm);
    REDUCTIONS(LET_GO)
    return OMPI_SUCCESS;
}

static mca_coll_base_module_t *query(ompi_communicator_t *comm, int *priority) {
    if (!engine || OMPI_COMM_IS_INTER(comm) || ompi_comm_size(comm) == 1) return NULL;
    module_t *module = OBJ_NEW(module_t);
    if (!module) return NULL;
    module->super.coll_module_enable = enable;
    module->super.coll_module_disable = disable;
    add_collective_calls(&module->super);
    *priority = PRIORITY;
    return &module->super;
}

static int init_query(bool progress_threads, bool mpi_threads) {
    (void)progress_threads, (void)mpi_threads;
    return mca_coll_base_module_t_class.cls_sizeof <= offsetof(module_t, lanes) ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

#if OMPI_SERIES == 401
static const mca_coll_base_component_2_0_0_t component = {{MCA_COLL_BASE_VERSION_2_0_0},
#else
static const mca_coll_base_component_2_4_0_t component = {{MCA_COLL_BASE_VERSION_2_4_0},
#endif
    .collm_init_query = init_query, .collm_comm_query = query};

SPINWIRE_COMPONENT(coll, component);
