/* Accesses whose buffers have gaps, or that have a request.
 *
 * Each block of the target's buffer is one access. A local buffer with gaps goes through a copy. */
#include "window.h"

/* A get fetches the gaps too, if that is less than this for each block. An access costs about as much. */
enum { WORTH_AN_ACCESS = 512 };

/* The accesses of one call, and what is left to do when they have ended. */
typedef struct {
    tally_t tally;
    target_t *target;
    request_t *request;
    /* If `len` is not zero, that much is to be copied. The task retains both types. */
    buffer_t to, from;
    size_t len;
    _Alignas(16) char room[];
} task_t;

int copy_data(buffer_t to, buffer_t from, size_t len) {
    if (is_whole(to) && is_whole(from)) return memmove(first_byte(to), first_byte(from), len), OMPI_SUCCESS;
    void *sink = is_whole(to) ? NULL : new_cursor(to.start, to.count, to.type);
    void *source = is_whole(from) ? NULL : new_cursor(from.start, from.count, from.type);
    bool ready = (sink || is_whole(to)) && (source || is_whole(from));
    if (ready && !sink) pack(source, 0, first_byte(to), len);
    else if (ready && !source) unpack(sink, 0, first_byte(from), len);
    for (size_t at = 0, part; ready && sink && source && at < len; at += part) {
        char packed[4096];
        part = len - at < sizeof packed ? len - at : sizeof packed;
        pack(source, at, packed, part);
        unpack(sink, at, packed, part);
    }
    if (sink) free_cursor(sink);
    if (source) free_cursor(source);
    return ready ? OMPI_SUCCESS : MPI_ERR_NO_MEM;
}

static void finish_task(tally_t *tally) {
    task_t *task = (task_t *)tally;
    int failure = tally->engine.failure;
    if (task->len) {
        if (!failure && copy_data(task->to, task->from, task->len)) failure = SPINWIRE_NO_MEMORY;
        OMPI_DATATYPE_RELEASE(task->to.type);
        OMPI_DATATYPE_RELEASE(task->from.type);
    }
    if (task->request) end_outside(task->request, failure);
    if (failure) __atomic_store_n(&task->target->tally.engine.failure, failure, __ATOMIC_RELAXED);
    end_access(&task->target->tally.engine);
    free(task);
}

/* It stays open until `close_task`. */
static task_t *open_task(window_t *window, target_t *target, size_t room, MPI_Request *handle) {
    task_t *task = malloc(sizeof *task + room);
    request_t *request = task && handle ? start_outside(window->comm) : NULL;
    if (!task || (handle && !request)) return free(task), NULL;
    spinwire_tally_t whom = {.rank = target->tally.engine.rank, .comm = target->tally.engine.comm};
    *task = (task_t){.tally = {whom, 1, finish_task}, .target = target, .request = request};
    if (handle) *handle = &request->super;
    add(&target->tally.open, 1);
    return task;
}

static void copy_at_end(task_t *task, buffer_t to, buffer_t from, size_t len) {
    OMPI_DATATYPE_RETAIN(to.type);
    OMPI_DATATYPE_RETAIN(from.type);
    task->to = to, task->from = from, task->len = len;
}

static int close_task(task_t *task, int error) {
    if (task) end_access(&task->tally.engine);
    return error;
}

static void start_range(window_t *window, target_t *target, tally_t *tally, spinwire_access_t how, size_t len) {
    size_t most = how.kind == SPINWIRE_PUT || how.kind == SPINWIRE_GET ? len : SPINWIRE_MOST_OPERANDS;
    for (; len; len -= how.len, how.offset += how.len, how.start = (char *)how.start + how.len) {
        how.len = len < most ? len : most;
        start_access(window, target, tally, &how);
    }
}

/* The local bytes lie together, from `how.start` on. */
static int start_blocks(window_t *window, target_t *target, task_t *task, spinwire_access_t how, buffer_t remote, size_t len) {
    tally_t *tally = task ? &task->tally : &target->tally;
    how.offset = (uintptr_t)first_byte(remote);
    if (is_whole(remote)) return start_range(window, target, tally, how, len), OMPI_SUCCESS;
    void *cursor = new_cursor(remote.start, remote.count, remote.type);
    if (!cursor) return MPI_ERR_NO_MEM;
    for (size_t block; len; len -= block, how.start = (char *)how.start + block) {
        how.offset = (uintptr_t)next_block(cursor, &block);
        if (block > len) block = len;
        start_range(window, target, tally, how, block);
    }
    free_cursor(cursor);
    return OMPI_SUCCESS;
}

static inline buffer_t seen_from(char *base, buffer_t remote) {
    return (buffer_t){base + (ptrdiff_t)remote.start, remote.count, remote.type};
}

int write_data(window_t *window, target_t *target, spinwire_access_t how, buffer_t remote, buffer_t origin, size_t len,
               MPI_Request *request) {
    if (target->base && how.kind == SPINWIRE_PUT) return copy_data(seen_from(target->base, remote), origin, len);
    task_t *task = NULL;
    size_t room = is_whole(origin) ? 0 : len;
    if ((room || request) && !(task = open_task(window, target, room, request))) return MPI_ERR_NO_MEM;
    how.start = room ? task->room : first_byte(origin);
    int error = room ? copy_data(plain(task->room, len), origin, len) : OMPI_SUCCESS;
    return close_task(task, error ? error : start_blocks(window, target, task, how, remote, len));
}

/* In a dynamic window the gaps may not be attached. */
static bool is_dense(const window_t *window, buffer_t remote, size_t span) {
    void *cursor = window->dynamic || is_whole(remote) ? NULL : new_cursor(remote.start, remote.count, remote.type);
    if (!cursor) return false;
    size_t blocks = 0, block;
    for (size_t left = bytes_of(remote); left && blocks * WORTH_AN_ACCESS < span; left -= block, blocks++) next_block(cursor, &block);
    free_cursor(cursor);
    return blocks * WORTH_AN_ACCESS >= span;
}

int read_data(window_t *window, target_t *target, spinwire_access_t how, buffer_t remote, buffer_t operands,
              buffer_t result, size_t len, MPI_Request *request) {
    if (target->base && how.kind == SPINWIRE_GET) return copy_data(result, seen_from(target->base, remote), len);
    ptrdiff_t low, high;
    span_of(remote, &low, &high);
    bool with_gaps = how.kind == SPINWIRE_GET && is_dense(window, remote, high - low);
    /* Operands may wait to be sent, and programs give many calls one result that they never read. */
    bool in_place = is_whole(result) && (!operands.type || window->controls);
    size_t room = with_gaps ? (size_t)(high - low) : in_place ? 0 : len;
    task_t *task = NULL;
    if ((room || request) && !(task = open_task(window, target, room, request))) return MPI_ERR_NO_MEM;
    how.start = room ? task->room : first_byte(result);
    if (with_gaps) {
        copy_at_end(task, result, (buffer_t){task->room - low, remote.count, remote.type}, len);
        return close_task(task, start_blocks(window, target, task, how, plain(remote.start + low, room), room));
    }
    if (room) copy_at_end(task, result, plain(task->room, len), len);
    /* The engine puts the old values in the place of the operands. */
    int error = operands.type ? copy_data(plain(how.start, len), operands, len) : OMPI_SUCCESS;
    return close_task(task, error ? error : start_blocks(window, target, task, how, remote, len));
}

int swap_if_equal(window_t *window, target_t *target, spinwire_access_t how, const void *new, const void *expected,
                  buffer_t result) {
    size_t len = bytes_of(result);
    task_t *task = open_task(window, target, 2 * len, NULL);
    if (!task) return MPI_ERR_NO_MEM;
    how.start = memcpy(task->room, new, len);
    how.len = 2 * len;
    memcpy(task->room + len, expected, len);
    copy_at_end(task, result, plain(task->room, len), len);
    start_access(window, target, &task->tally, &how);
    return close_task(task, OMPI_SUCCESS);
}
