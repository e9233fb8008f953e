/* The pml's life: opening the engine, meeting the other processes, and communicators. */
#include "request.h"

#include <limits.h>

#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "opal/runtime/opal_progress.h"
#if OMPI_SERIES == 401
#include "opal/mca/pmix/pmix.h"
#define PMIX_GLOBAL OPAL_PMIX_GLOBAL
#else
#include "opal/mca/pmix/pmix-internal.h"
#endif

spinwire_t *engine;

/* Sessions may start MPI again, and PMIx may then give a rank the card that it had fetched before. So
 * within a job, whose ranks all start together, each start has its own key. */
static char LATEST_KEY[] = "spinwire";
static char own_key[32];

static spinwire_name_t name_of(opal_process_name_t name) { return (spinwire_name_t){name.jobid, name.vpid}; }

static spinwire_name_t own_name(void) { return name_of(opal_proc_local_get()->proc_name); }

static spinwire_name_t name_of_rank(void *comm, int rank) {
    return name_of(ompi_comm_peer_lookup(comm, rank)->super.proc_name);
}

static spinwire_card_t own_card;

static bool fetch_card(spinwire_name_t name, spinwire_card_t *card) {
    spinwire_name_t own = own_name();
    if (name.job == own.job && name.rank == own.rank) return *card = own_card, true;
    opal_process_name_t process = {.jobid = name.job, .vpid = name.rank};
    uint8_t *bytes = NULL;
    size_t len = 0;
    int error;
    OPAL_MODEX_RECV_STRING(error, name.job == own.job ? own_key : LATEST_KEY, &process, &bytes, &len);
    bool found = !error && len == sizeof *card;
    if (found) memcpy(card, bytes, len);
    free(bytes);
    return found;
}

static int add_procs(ompi_proc_t **procs, size_t count) {
    int error = mca_pml_base_pml_check_selected("spinwire", procs, count);
    if (error) return error;
    spinwire_name_t *neighbours = malloc((count + 1) * sizeof *neighbours);
    if (!neighbours) return OMPI_ERR_OUT_OF_RESOURCE;
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (OPAL_PROC_ON_LOCAL_NODE(procs[i]->super.proc_flags)) neighbours[found++] = name_of(procs[i]->super.proc_name);
    crowded = spinwire_meet_neighbours(engine, own_name(), neighbours, found) && !getenv("OMPI_MCA_mpi_yield_when_idle");
    free(neighbours);
    if ((has_idle_policy = spinwire_has_idle_policy())) {
        crowded = true;
        opal_progress_set_yield_when_idle(false);
    }
    return OMPI_SUCCESS;
}

/* A process's link ends with its goodbye. */
static int del_procs(ompi_proc_t **procs, size_t count) { return (void)procs, (void)count, OMPI_SUCCESS; }

static int enable(bool enabled) { return (void)enabled, OMPI_SUCCESS; }

static int add_comm(ompi_communicator_t *comm) {
    const uint64_t *extended_id = NULL;
#if OMPI_SERIES == 500
    const uint64_t id[] = {comm->c_contextid.cid_base, comm->c_contextid.cid_sub.u64};
    if (!OMPI_COMM_IS_GLOBAL_INDEX(comm)) extended_id = id;
#endif
    int size = comm->c_remote_group->grp_proc_count;
    bool added = spinwire_add_communicator(engine, index_of(comm), extended_id, comm, comm->c_my_rank, size);
    return added ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

static int del_comm(ompi_communicator_t *comm) {
    if (engine) spinwire_remove_communicator(engine, index_of(comm));
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbosity) {
    (void)comm, (void)verbosity;
    spinwire_dump(engine);
    return OMPI_SUCCESS;
}

static void *init(int *priority, bool progress_threads, bool mpi_threads) {
    static const spinwire_host_t host = {name_of_rank, fetch_card, pack, unpack,
                                         describe_communicator, describe_windows, &awaited_transfer};
    static unsigned starts;
    static mca_pml_base_module_t module = {
        .pml_add_procs = add_procs,
        .pml_del_procs = del_procs,
        .pml_enable = enable,
        .pml_progress = progress_for_open_mpi,
        .pml_add_comm = add_comm,
        .pml_del_comm = del_comm,
        .pml_dump = dump,
        .pml_max_contextid = UINT16_MAX,
        .pml_max_tag = INT_MAX,
#if OMPI_SERIES == 500
        .pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID,
#endif
    };
    add_message_calls(&module);
    /* Up to 5.0.8 only ob1 would start them. */
    if (needs_btls && mca_bml_base_init(progress_threads, mpi_threads) != OMPI_SUCCESS) return NULL;
    if (!(engine = spinwire_open(&host, &own_card))) return NULL;
    replace_waits();
    snprintf(own_key, sizeof own_key, "%s.%u", LATEST_KEY, starts++);
    /* A singleton may have nobody to tell. Where it matters, the lookup fails. */
    int ignored;
    OPAL_MODEX_SEND_STRING(ignored, PMIX_GLOBAL, own_key, &own_card, sizeof own_card);
    OPAL_MODEX_SEND_STRING(ignored, PMIX_GLOBAL, LATEST_KEY, &own_card, sizeof own_card);
    (void)ignored;
    *priority = 100;
    return &module;
}

static int finalize(void) {
    if (!engine) return OMPI_SUCCESS;
    restore_waits();
    spinwire_close(engine);
    engine = NULL;
    delete_requests();
    forget_errors();
    return OMPI_SUCCESS;
}

static __attribute__((destructor)) void exit_without_finalize(void) {
    if (engine) spinwire_exit(engine);
}

__attribute__((visibility("default"))) const spinwire_build_t spinwire_build_3 = {misfit, select_components, init, finalize};
