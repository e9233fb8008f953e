/* A fair lock for readers and writers, made of atomics on a target's control words.
 *
 * One atomic takes a ticket and reads how many have been returned, so a free lock costs one round trip.
 * A reader waits for the writers that came before it, and a writer for everyone who did. Writers that
 * are only against readers do not wait for each other. */
#include "window.h"

/* A waiter looks again after this many turns for each rank that is ahead of it. */
enum { TURNS_PER_RANK = 8 };

static spinwire_access_t on_lock(spinwire_kind_t kind, uint8_t op, const ticket_lock_t *words, size_t place) {
    return (spinwire_access_t){(void *)words, sizeof *words, .offset = place, .kind = kind, .op = op, .element = SPINWIRE_U32};
}

static int fetch(window_t *window, target_t *target, size_t place, uint8_t op, ticket_lock_t *words) {
    tally_t tally = {.engine = {.rank = target->tally.engine.rank, .comm = target->tally.engine.comm}};
    spinwire_access_t access = on_lock(SPINWIRE_FETCH, op, words, place);
    start_control(window, target, &tally, &access);
    return await_tally(&tally);
}

/* For looks. The lock for accumulates is held only within a call, so no program can hang on it. */
RARE static void note_wait(window_t *window, target_t *target, size_t place, hold_t hold) {
    __atomic_add_fetch(&window->waits, 1, __ATOMIC_RELAXED);
    if (place == offsetof(control_t, accumulates)) return;
    int rank = place == offsetof(control_t, whole) ? -1 : target - window->targets;
    __atomic_store_n(&window->wanted_rank, rank, __ATOMIC_RELAXED);
    __atomic_store_n(&window->wanted, hold, __ATOMIC_RELAXED);
}

int take_lock(window_t *window, target_t *target, size_t place, hold_t hold) {
    ticket_lock_t seen = {.taken = {hold == SHARED, hold != SHARED}};
    int error = fetch(window, target, place, SPINWIRE_SUM, &seen);
    const tickets_t before = seen.taken;
    bool has_waited = false;
    for (unsigned turns = 0; !error;) {
        uint32_t writers = hold == AGAINST_READERS ? 0 : before.writers - seen.returned.writers;
        uint32_t readers = hold == SHARED ? 0 : before.readers - seen.returned.readers;
        if (!writers && !readers) break;
        if (!has_waited) note_wait(window, target, place, hold), has_waited = true;
        for (uint32_t left = writers * TURNS_PER_RANK + 1; left && !error; left--) error = wait_for_others(window, &turns);
        if (!error) error = fetch(window, target, place, SPINWIRE_READ, &seen);
    }
    if (has_waited) __atomic_store_n(&window->wanted, UNLOCKED, __ATOMIC_RELAXED);
    return error;
}

void return_lock(window_t *window, target_t *target, size_t place, hold_t hold) {
    static const ticket_lock_t by_reader = {.returned.readers = 1}, by_writer = {.returned.writers = 1};
    spinwire_access_t access = on_lock(SPINWIRE_ATOMIC, SPINWIRE_SUM, hold == SHARED ? &by_reader : &by_writer, place);
    __atomic_store_n(&target->was_locked, true, __ATOMIC_RELAXED);
    start_control(window, target, &target->tally, &access);
    if (!window->controls) spinwire_push(engine);
}
