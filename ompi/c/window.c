/* The osc component, and the life of a window. */
#include "window.h"

#include <unistd.h>

#include "opal/mca/shmem/base/base.h"
#include "opal/util/info_subscriber.h"

/* Above those of Open MPI's own components. */
enum { PRIORITY = 200 };

/* Set while this thread has osc/sm make a window, only for its memory. */
static __thread bool borrowing;

/* Open MPI does not map a segment whose maker has this process's id. Between PID namespaces that may be
 * another process, so the id is wiped while a rank other than the maker borrows. */
static __thread bool is_guest;
static opal_shmem_base_module_segment_attach_fn_t plain_attach;

static void *attach_segment(opal_shmem_ds_t *segment) {
    if (is_guest) segment->seg_cpid = 0;
    return plain_attach(segment);
}

static void set_guest(bool guest) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int guests;
    if (guest == is_guest) return;
    is_guest = guest;
    pthread_mutex_lock(&lock);
    if (guest && !guests++) plain_attach = opal_shmem_base_module->segment_attach, opal_shmem_base_module->segment_attach = attach_segment;
    if (!guest && !--guests) opal_shmem_base_module->segment_attach = plain_attach;
    pthread_mutex_unlock(&lock);
}

static size_t page(void) { return sysconf(_SC_PAGESIZE); }

/* The control words of a host's ranks lie before the memory of the first. */
static size_t controls_len(int ranks) { return (ranks * sizeof(control_t) + page() - 1) / page() * page(); }

/* Gives each rank of `host` its memory, and tells the window where that of the others is. */
static int share_memory(window_t *window, MPI_Comm host, size_t size, opal_info_t *hints, bool contiguous) {
    int ranks = ompi_comm_size(host), unit;
    size_t before = ranks == window->ranks ? controls_len(ranks) : 0;
    MPI_Info info;
    int error = PMPI_Info_create(&info);
    if (error) return error;
    if (hints) opal_info_dup(hints, &(opal_info_t *){&info->super});
    if (!contiguous) PMPI_Info_set(info, "alloc_shared_noncontig", "true");
    char *base;
    borrowing = true;
    set_guest(ompi_comm_rank(host) != 0);
    error = PMPI_Win_allocate_shared(size + (ompi_comm_rank(host) ? 0 : before), 1, info, host, &base, &window->shared);
    set_guest(false);
    borrowing = false;
    PMPI_Info_free(&info);
    if (error) return window->shared = MPI_WIN_NULL, error;
    /* Or MPI_Finalize would free it before this window. */
    opal_pointer_array_set_item(&ompi_mpi_windows, window->shared->w_f_to_c_index, NULL);
    window->shared->w_f_to_c_index = -1;
    for (int member = 0, rank; member < ranks; member++) {
        PMPI_Win_shared_query(window->shared, member, &(MPI_Aint){0}, &unit, &base);
        PMPI_Group_translate_ranks(host->c_local_group, 1, &member, window->comm->c_local_group, &rank);
        if (!member && before) window->controls = (control_t *)base, base += before;
        window->targets[rank].base = base;
    }
    if (window->controls) window->controls[window->rank] = (control_t){0};
    return OMPI_SUCCESS;
}

static int allocate(window_t *window, size_t size, opal_info_t *hints) {
    MPI_Comm host;
    int type = spinwire_may_share_memory() ? MPI_COMM_TYPE_SHARED : MPI_UNDEFINED;
    int error = PMPI_Comm_split_type(window->comm, type, window->rank, MPI_INFO_NULL, &host);
    if (error) return error;
    if (host != MPI_COMM_NULL) {
        PMPI_Comm_set_errhandler(host, MPI_ERRORS_RETURN);
        error = share_memory(window, host, size, hints, false);
        return PMPI_Comm_free(&host), error;
    }
    if (size && posix_memalign(&window->allocated, page(), size)) return MPI_ERR_NO_MEM;
    window->targets[window->rank].base = window->allocated;
    return OMPI_SUCCESS;
}

static int expose(window_t *window, part_t *own) {
    if (window->controls) return OMPI_SUCCESS;
    window->region = window->dynamic ? spinwire_expose_dynamic(engine, &own->key)
                                     : spinwire_expose(engine, window->targets[window->rank].base, own->size, &own->key);
    window->control_region = spinwire_expose(engine, &window->control, sizeof window->control, &own->control_key);
    return window->region && window->control_region ? OMPI_SUCCESS : MPI_ERR_WIN;
}

/* If any rank has failed, all do. */
static int meet(window_t *window, part_t own) {
    part_t *parts = malloc(window->ranks * sizeof *parts);
    if (!parts) return MPI_ERR_NO_MEM;
    int error = PMPI_Allgather(&own, sizeof own, MPI_BYTE, parts, sizeof own, MPI_BYTE, window->comm);
    for (int rank = 0; rank < window->ranks && !error; rank++) {
        window->targets[rank].part = parts[rank];
        window->targets[rank].tally.engine = (spinwire_tally_t){.rank = rank, .comm = index_of(window->comm)};
        if (parts[rank].failed) error = MPI_ERR_WIN;
    }
    free(parts);
    return error;
}

static void delete_window(window_t *window) {
    unlist_window(window);
    spinwire_withdraw(engine, window->region);
    spinwire_withdraw(engine, window->control_region);
    if (window->shared != MPI_WIN_NULL) ompi_win_free(window->shared);
    if (window->comm != MPI_COMM_NULL) ompi_comm_free(&window->comm);
    pthread_mutex_destroy(&window->touching);
    free(window->allocated);
    free(window->completes);
    free(window->touched);
    free(window);
}

static int free_window(ompi_win_t *win) {
    window_t *window = window_of(win);
    if (!window) return MPI_ERR_WIN;
    /* Nobody has waited for the tickets that were returned. They must land while their words exist. */
    for (int rank = 0; rank < window->ranks; rank++) {
        target_t *target = &window->targets[rank];
        target->written |= target->was_locked && !window->controls;
        start_flush(target);
    }
    int error = OMPI_SUCCESS;
    for (int rank = 0, later; rank < window->ranks; rank++)
        if ((later = await_tally(&window->targets[rank].tally))) error = later;
    int later = barrier(window);
    while (window->complete_count--) {
        ompi_request_cancel(window->completes[window->complete_count]);
        ompi_request_free(&window->completes[window->complete_count]);
    }
    delete_window(window);
    win->w_osc_module = NULL;
    /* After an error Open MPI keeps the handle, which no call may use. */
    if (error || later) win->w_flags |= OMPI_WIN_FREED;
    return error ? error : later;
}

static int attach(ompi_win_t *win, void *start, size_t len) {
    window_t *window = window_of(win);
    return window->dynamic && spinwire_attach(window->region, start, len) ? OMPI_SUCCESS : MPI_ERR_RMA_FLAVOR;
}

static int detach(ompi_win_t *win, const void *start) {
    window_t *window = window_of(win);
    if (!window->dynamic) return MPI_ERR_RMA_FLAVOR;
    return spinwire_detach(window->region, start) ? OMPI_SUCCESS : MPI_ERR_BASE;
}

static int shared_query(ompi_win_t *win, int rank, size_t *size, int *unit, void *base) {
    window_t *window = window_of(win);
    if (!window->controls) return MPI_ERR_RMA_FLAVOR;
    /* That asks for the first rank with any memory. */
    if (rank == MPI_PROC_NULL)
        for (rank = 0; rank < window->ranks - 1 && !window->targets[rank].part.size;) rank++;
    *size = window->targets[rank].part.size;
    *unit = window->targets[rank].part.unit;
    *(void **)base = window->targets[rank].base;
    return OMPI_SUCCESS;
}

#if OMPI_SERIES == 401
typedef char *text_t;
#else
typedef const char *text_t;
#endif

/* MPI_Win_get_info repeats only the hints that some component accepts. */
static text_t accept_hint(opal_infosubscriber_t *win, text_t key, text_t value) { return (void)win, (void)key, value; }

static int select_window(ompi_win_t *win, void **base, size_t size, int unit, ompi_communicator_t *comm, opal_info_t *hints,
                         int flavor, int *model) {
    int ranks = ompi_comm_size(comm);
    window_t *window = calloc(1, sizeof *window + ranks * sizeof *window->targets);
    if (!window) return MPI_ERR_NO_MEM;
    window->ranks = ranks;
    window->rank = ompi_comm_rank(comm);
    window->dynamic = flavor == MPI_WIN_FLAVOR_DYNAMIC;
    window->shared = MPI_WIN_NULL;
    window->comm = MPI_COMM_NULL;
    pthread_mutex_init(&window->touching, NULL);
    /* Unlike a duplicate, it copies none of the program's attributes. */
    int error = ompi_comm_create(comm, comm->c_local_group, &window->comm);
    if (error) return window->comm = MPI_COMM_NULL, delete_window(window), error;
    PMPI_Comm_set_errhandler(window->comm, MPI_ERRORS_RETURN);

    if (flavor == MPI_WIN_FLAVOR_CREATE) window->targets[window->rank].base = *base;
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE) error = allocate(window, size, hints);
    if (flavor == MPI_WIN_FLAVOR_SHARED) error = share_memory(window, window->comm, size, hints, true);
    part_t own = {.size = size, .unit = unit};
    if (!error) error = (window->touched = malloc(ranks * sizeof *window->touched)) ? expose(window, &own) : MPI_ERR_NO_MEM;
    own.failed = error;
    int anothers = meet(window, own);
    if (error || anothers) return delete_window(window), error ? error : anothers;

    for (int rank = 0; rank < ranks && flavor == MPI_WIN_FLAVOR_SHARED; rank++) {
        const target_t *target = &window->targets[rank];
        if (target->part.size && !window->first) window->first = target->base;
        if (target->part.size) window->end = target->base + target->part.size;
    }
    add_rma_calls(&window->module);
    add_epoch_calls(&window->module);
    window->module.osc_win_attach = attach;
    window->module.osc_win_detach = detach;
    window->module.osc_win_shared_query = shared_query;
    window->module.osc_free = free_window;
    win->w_osc_module = &window->module;
    list_window(window, win);
    opal_infosubscribe_subscribe(&win->super, "no_locks", "false", accept_hint);
    if (flavor == MPI_WIN_FLAVOR_SHARED) opal_infosubscribe_subscribe(&win->super, "alloc_shared_noncontig", "false", accept_hint);
    if (!window->dynamic) *base = window->targets[window->rank].base;
    *model = MPI_WIN_UNIFIED;
    return OMPI_SUCCESS;
}

static int query(ompi_win_t *win, void **base, size_t size, int unit, ompi_communicator_t *comm, opal_info_t *hints, int flavor) {
    (void)win, (void)base, (void)size, (void)unit, (void)comm, (void)hints, (void)flavor;
    return engine && !borrowing ? PRIORITY : -1;
}

static int init(bool progress_threads, bool mpi_threads) { return (void)progress_threads, (void)mpi_threads, OMPI_SUCCESS; }

static int finalize(void) { return OMPI_SUCCESS; }

static const ompi_osc_base_component_t component = {
    .osc_version = {OMPI_OSC_BASE_VERSION_3_0_0},
    .osc_init = init,
    .osc_query = query,
    .osc_select = select_window,
    .osc_finalize = finalize,
};
SPINWIRE_COMPONENT(osc, component);
