/* MPI's puts, gets and accumulates: their checks, and their arithmetic in the engine's terms. */
#include "window.h"

/* It is Open MPI's own arithmetic, and needs no communicator. */
int mca_coll_base_reduce_local(const void *in, void *in_and_out, int count, ompi_datatype_t *type, MPI_Op op, void *module);

#define BUFFER(name) ((buffer_t){(char *)name, name##_count, name##_type})
#define LOCAL(name) void *name, int name##_count, ompi_datatype_t *name##_type
#define REMOTE int rank, ptrdiff_t displacement, int remote_count, ompi_datatype_t *remote_type
#define THE_REMOTE rank, displacement, remote_count, remote_type

static const buffer_t NO_BUFFER;

/* Finds the target's buffer, and checks that the epoch and the window's size allow `len` bytes of it. */
static inline int locate(window_t *window, REMOTE, size_t len, buffer_t *remote) {
    target_t *target = &window->targets[rank];
    if (OPAL_UNLIKELY(!__atomic_load_n(&target->ready, __ATOMIC_ACQUIRE))) {
        int error = enter_epoch(window, target);
        if (error) return error;
    }
    ptrdiff_t offset, low, high;
    bool overflows = __builtin_mul_overflow(displacement, target->part.unit, &offset);
    *remote = (buffer_t){(char *)offset, remote_count, remote_type};
    if (OPAL_UNLIKELY(len > bytes_of(*remote))) return MPI_ERR_TRUNCATE;
    span_of(*remote, &low, &high);
    overflows |= __builtin_add_overflow(offset, high, &high);
    bool fits = !overflows && offset + low >= 0 && (size_t)high <= target->part.size;
    if (OPAL_LIKELY(fits) || window->dynamic || !len) return OMPI_SUCCESS;
    fits = !overflows && window->first && target->base && offset + low >= window->first - target->base &&
           high <= window->end - target->base;
    return fits ? OMPI_SUCCESS : MPI_ERR_RMA_RANGE;
}

static inline int write_to(window_t *window, int rank, spinwire_access_t how, buffer_t remote, buffer_t origin,
                           MPI_Request *request) {
    target_t *target = &window->targets[rank];
    size_t len = bytes_of(origin);
    if (OPAL_UNLIKELY(request || !is_whole(origin) || !is_whole(remote) || len > SPINWIRE_MOST_OPERANDS))
        return write_data(window, target, how, remote, origin, len, request);
    how.start = first_byte(origin), how.len = len, how.offset = (uintptr_t)first_byte(remote);
    start_access(window, target, &target->tally, &how);
    return OMPI_SUCCESS;
}

static inline int put(const LOCAL(origin), REMOTE, ompi_win_t *win, MPI_Request *request) {
    buffer_t remote;
    size_t len = bytes_of(BUFFER(origin));
    int error = locate(window_of(win), THE_REMOTE, len, &remote);
    if (OPAL_UNLIKELY(error || !len)) return error;
    return write_to(window_of(win), rank, (spinwire_access_t){.kind = SPINWIRE_PUT}, remote, BUFFER(origin), request);
}

static inline int get(LOCAL(result), REMOTE, ompi_win_t *win, MPI_Request *request) {
    window_t *window = window_of(win);
    buffer_t remote;
    size_t len = remote_count * remote_type->super.size;
    int error = len > bytes_of(BUFFER(result)) ? MPI_ERR_TRUNCATE : locate(window, THE_REMOTE, len, &remote);
    if (OPAL_UNLIKELY(error || !len)) return error;
    spinwire_access_t how = {.kind = SPINWIRE_GET};
    return read_data(window, &window->targets[rank], how, remote, NO_BUFFER, BUFFER(result), len, request);
}

static inline ompi_datatype_t *basic_type(ompi_datatype_t *type) {
    return OPAL_LIKELY(ompi_datatype_is_predefined(type)) ? type : ompi_datatype_get_single_predefined_type_from_args(type);
}

/* False if the engine has no such arithmetic. */
static inline bool find_arithmetic(MPI_Op op, ompi_datatype_t *basic, spinwire_access_t *how) {
    /* The two parts of a pair must change together. */
    if (basic && !is_scalar(basic)) return false;
    if (op == MPI_REPLACE || op == MPI_NO_OP) {
        how->op = op == MPI_REPLACE ? SPINWIRE_SWAP : SPINWIRE_READ;
        how->element = SPINWIRE_U8;
        return true;
    }
    return basic && name_arithmetic(op, basic, &how->op, &how->element);
}

/* Products of complex numbers, long doubles and pairs: the origin does the arithmetic, under a lock. */
RARE static int accumulate_under_lock(window_t *window, target_t *target, MPI_Op op, buffer_t remote, buffer_t operands,
                                      buffer_t result, size_t len) {
    ompi_datatype_t *basic = basic_type(remote.type);
    if (!basic) return MPI_ERR_TYPE;
    size_t count = len / basic->super.size, room = count * (basic->super.ub - basic->super.lb);
    if (count > INT_MAX) return MPI_ERR_COUNT;
    buffer_t old = {calloc(2, room), count, basic}, new = {old.start + room, count, basic};
    if (!old.start) return MPI_ERR_NO_MEM;
    int error = take_lock(window, target, offsetof(control_t, accumulates), EXCLUSIVE);
    if (error) return free(old.start), error;
    error = read_data(window, target, (spinwire_access_t){.kind = SPINWIRE_GET}, remote, NO_BUFFER, old, len, NULL);
    int late = await_tally(&target->tally);
    if (!error && !late && operands.type) {
        error = copy_data(new, operands, len);
        if (!error && op != MPI_REPLACE) error = mca_coll_base_reduce_local(old.start, new.start, count, basic, op, NULL);
        /* A read takes no lock, and could see half of a put. */
        spinwire_access_t store = {.kind = SPINWIRE_ATOMIC, .op = SPINWIRE_SWAP, .element = SPINWIRE_U8};
        if (!error) error = write_data(window, target, store, remote, new, len, NULL);
        late = flush_target(target);
    }
    return_lock(window, target, offsetof(control_t, accumulates), EXCLUSIVE);
    if (!error && !late && result.type) error = copy_data(result, old, len);
    free(old.start);
    return error ? error : late;
}

static inline int accumulate(const LOCAL(origin), REMOTE, MPI_Op op, ompi_win_t *win, MPI_Request *request) {
    window_t *window = window_of(win);
    buffer_t remote;
    size_t len = bytes_of(BUFFER(origin));
    int error = locate(window, THE_REMOTE, len, &remote);
    if (OPAL_UNLIKELY(error || !len)) return error;
    spinwire_access_t how = {.kind = SPINWIRE_ATOMIC};
    if (OPAL_LIKELY(find_arithmetic(op, basic_type(remote_type), &how)))
        return write_to(window, rank, how, remote, BUFFER(origin), request);
    return accumulate_under_lock(window, &window->targets[rank], op, remote, BUFFER(origin), NO_BUFFER, len);
}

static inline int fetch(const LOCAL(origin), LOCAL(result), REMOTE, MPI_Op op, ompi_win_t *win, MPI_Request *request) {
    window_t *window = window_of(win);
    buffer_t remote, operands = op == MPI_NO_OP ? NO_BUFFER : BUFFER(origin);
    size_t len = operands.type ? bytes_of(operands) : remote_count * remote_type->super.size;
    int error = len > bytes_of(BUFFER(result)) ? MPI_ERR_TRUNCATE : locate(window, THE_REMOTE, len, &remote);
    if (OPAL_UNLIKELY(error || !len)) return error;
    spinwire_access_t how = {.kind = SPINWIRE_FETCH};
    if (OPAL_LIKELY(find_arithmetic(op, basic_type(remote_type), &how)))
        return read_data(window, &window->targets[rank], how, remote, operands, BUFFER(result), len, request);
    return accumulate_under_lock(window, &window->targets[rank], op, remote, operands, BUFFER(result), len);
}

static int osc_compare_and_swap(const void *new, const void *expected, void *result, ompi_datatype_t *type, int rank,
                                ptrdiff_t displacement, ompi_win_t *win) {
    window_t *window = window_of(win);
    buffer_t remote;
    size_t len = type->super.size;
    int error = locate(window, rank, displacement, 1, type, len, &remote);
    if (error) return error;
    /* The standard allows only integers, so their bits decide. */
    if (!is_contiguous(type, 1) || (len != 1 && len != 2 && len != 4 && len != 8)) return MPI_ERR_TYPE;
    spinwire_access_t how = {.offset = (uintptr_t)remote.start, .kind = SPINWIRE_FETCH, .op = SPINWIRE_COMPARE_SWAP,
                             .element = integer_element(len, false)};
    return swap_if_equal(window, &window->targets[rank], how, new, expected, (buffer_t){result, 1, type});
}

#define THE(name) name, name##_count, name##_type

HOT static int osc_put(const LOCAL(origin), REMOTE, ompi_win_t *win) { return put(THE(origin), THE_REMOTE, win, NULL); }

static int osc_get(LOCAL(result), REMOTE, ompi_win_t *win) { return get(THE(result), THE_REMOTE, win, NULL); }

HOT static int osc_accumulate(const LOCAL(origin), REMOTE, MPI_Op op, ompi_win_t *win) {
    return accumulate(THE(origin), THE_REMOTE, op, win, NULL);
}

/* It returns all of the target's buffer, even if the operands are for only the start of it. */
static int fetch_all(const LOCAL(origin), LOCAL(result), REMOTE, MPI_Op op, ompi_win_t *win, MPI_Request *request) {
    if (op != MPI_NO_OP && bytes_of(BUFFER(origin)) < remote_count * remote_type->super.size) {
        int error = fetch(THE(origin), THE(result), THE_REMOTE, MPI_NO_OP, win, NULL);
        if (error || (error = await_tally(&window_of(win)->targets[rank].tally))) return error;
    }
    return fetch(THE(origin), THE(result), THE_REMOTE, op, win, request);
}

static int osc_get_accumulate(const LOCAL(origin), LOCAL(result), REMOTE, MPI_Op op, ompi_win_t *win) {
    return fetch_all(THE(origin), THE(result), THE_REMOTE, op, win, NULL);
}

static int osc_fetch_and_op(const void *origin, void *result, ompi_datatype_t *type, int rank, ptrdiff_t displacement,
                            MPI_Op op, ompi_win_t *win) {
    return fetch(origin, 1, type, result, 1, type, rank, displacement, 1, type, op, win, NULL);
}

/* A call that ends at once leaves the handle as it is here. */
static inline MPI_Request *ended(MPI_Request *request) { return *request = &ompi_request_empty, request; }

static int osc_rput(const LOCAL(origin), REMOTE, ompi_win_t *win, MPI_Request *request) {
    return put(THE(origin), THE_REMOTE, win, ended(request));
}

static int osc_rget(LOCAL(result), REMOTE, ompi_win_t *win, MPI_Request *request) {
    return get(THE(result), THE_REMOTE, win, ended(request));
}

static int osc_raccumulate(const LOCAL(origin), REMOTE, MPI_Op op, ompi_win_t *win, MPI_Request *request) {
    return accumulate(THE(origin), THE_REMOTE, op, win, ended(request));
}

static int osc_rget_accumulate(const LOCAL(origin), LOCAL(result), REMOTE, MPI_Op op, ompi_win_t *win, MPI_Request *request) {
    return fetch_all(THE(origin), THE(result), THE_REMOTE, op, win, ended(request));
}

void add_rma_calls(ompi_osc_base_module_t *module) {
    module->osc_put = osc_put;
    module->osc_get = osc_get;
    module->osc_accumulate = osc_accumulate;
    module->osc_get_accumulate = osc_get_accumulate;
    module->osc_fetch_and_op = osc_fetch_and_op;
    module->osc_compare_and_swap = osc_compare_and_swap;
    module->osc_rput = osc_rput;
    module->osc_rget = osc_rget;
    module->osc_raccumulate = osc_raccumulate;
    module->osc_rget_accumulate = osc_rget_accumulate;
}
