/* One access to one range of a window: through the engine, or with this rank's own loads and stores. */
#include "window.h"

/* Past this many open accesses to one rank, the next waits, so that a flood takes bounded memory. */
enum { MOST_OPEN = 4096 };

static inline int open_count(const tally_t *tally) { return __atomic_load_n(&tally->open, __ATOMIC_ACQUIRE); }

RARE void end_access(spinwire_tally_t *ended) {
    tally_t *tally = (tally_t *)ended;
    /* A waiter may free the tally as soon as it is down to zero. */
    void (*finish)(tally_t *) = tally->finish;
    if (!add(&tally->open, -1) && finish) finish(tally);
}

int await_tally(tally_t *tally) {
    for (unsigned turns = 0; open_count(tally);) take_turn(&turns);
    if (OPAL_LIKELY(!__atomic_load_n(&tally->engine.failure, __ATOMIC_RELAXED))) return OMPI_SUCCESS;
    int failure = __atomic_exchange_n(&tally->engine.failure, 0, __ATOMIC_RELAXED);
    return failure ? error_code(failure) : OMPI_SUCCESS;
}

int wait_for_others(window_t *window, unsigned *turns) {
    take_turn(turns);
    int failure = spinwire_loss_in(engine, index_of(window->comm));
    return failure ? error_code(failure) : OMPI_SUCCESS;
}

RARE static void submit(target_t *target, tally_t *tally, const spinwire_access_t *access) {
    add(&tally->open, 1);
    if (spinwire_access(engine, &tally->engine, access) == SPINWIRE_ENDED) end_access(&tally->engine);
    /* A tally that has its own `finish` counts as one in its target's. */
    for (unsigned turns = 0; open_count(tally) > MOST_OPEN || open_count(&target->tally) > MOST_OPEN;) take_turn(&turns);
}

static inline void send_access(target_t *target, tally_t *tally, const spinwire_access_t *access) {
    bool writes = access->kind == SPINWIRE_PUT || access->kind == SPINWIRE_ATOMIC;
    if (!writes || !spinwire_try_write(engine, &tally->engine, access)) submit(target, tally, access);
}

RARE static void apply_here(window_t *window, tally_t *tally, const spinwire_access_t *access, char *place) {
    bool *busy = &window->controls[tally->engine.rank].busy;
    for (unsigned turns = 0, spins = 0; __atomic_test_and_set(busy, __ATOMIC_ACQUIRE);) {
        /* Its holder is in the middle of one atomic, unless it has lost its CPU or died. */
        while (__atomic_load_n(busy, __ATOMIC_RELAXED) && ++spins % 1024) continue;
        if (spins % 1024 || !wait_for_others(window, &turns)) continue;
        tally->engine.failure = spinwire_loss_in(engine, tally->engine.comm);
        return;
    }
    char old[SPINWIRE_MOST_OPERANDS];
    size_t len = access->op == SPINWIRE_COMPARE_SWAP ? access->len / 2 : access->len;
    /* Global Arrays reads all its data this way. With no operands, the result can go straight to its place. */
    bool only_reads = access->op == SPINWIRE_READ;
    if (access->kind == SPINWIRE_FETCH) memmove(only_reads ? access->start : old, place, len);
    if (!only_reads && !spinwire_apply(access, place, len)) tally->engine.failure = SPINWIRE_UNDEFINED;
    __atomic_clear(busy, __ATOMIC_RELEASE);
    if (access->kind == SPINWIRE_FETCH && !only_reads) memcpy(access->start, old, len);
}

void start_access(window_t *window, target_t *target, tally_t *tally, spinwire_access_t *access) {
    if (target->base) {
        char *place = target->base + access->offset;
        if (access->kind == SPINWIRE_PUT) return (void)memmove(place, access->start, access->len);
        if (access->kind == SPINWIRE_GET) return (void)memmove(access->start, place, access->len);
        if (window->controls) return apply_here(window, tally, access, place);
    }
    /* The engine keeps the refusal of an atomic that fetches for the next flush too. */
    if (access->kind != SPINWIRE_GET && (access->kind != SPINWIRE_FETCH || window->dynamic))
        __atomic_store_n(&target->written, true, __ATOMIC_RELAXED);
    access->key = target->part.key;
    send_access(target, tally, access);
}

void start_control(window_t *window, target_t *target, tally_t *tally, spinwire_access_t *access) {
    if (window->controls) return apply_here(window, tally, access, (char *)&window->controls[tally->engine.rank] + access->offset);
    access->key = target->part.control_key;
    send_access(target, tally, access);
}

void start_flush(target_t *target) {
    /* With threads the flag stays, since another's flush may not cover this one's writes. */
    if (!__atomic_load_n(&target->written, __ATOMIC_RELAXED)) return;
    if (!threaded()) target->written = false;
    submit(target, &target->tally, &(spinwire_access_t){.kind = SPINWIRE_FLUSH});
}
