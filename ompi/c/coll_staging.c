/* From a program's buffers to memory with no gaps, which is all that the engine's collectives take. */
#include "coll.h"

/* The bytes of its first so many blocks. */
static inline size_t bytes_before(const side_t *side, int block) {
    size_t count = side->count * block;
    for (int i = 0; side->counts && i < block; i++) count += side->counts[i];
    return count * side->type->super.size;
}

static inline bool has_gaps(const side_t *side) {
    return side->type && !is_contiguous(side->type, side->counts ? SIZE_MAX : side->count * side->blocks);
}

/* Copies between a side and its blocks side by side. False if there is no memory. */
static bool copy_side(const side_t *side, char *copy, void (*way)(void *, size_t, char *, size_t)) {
    const opal_datatype_t *type = &side->type->super;
    for (int i = 0; i < (side->places ? side->blocks : 1); i++) {
        size_t len = side->places ? side->counts[i] * type->size : bytes_before(side, side->blocks);
        if (!len) continue;
        const char *start = (const char *)side->buffer + (side->places ? side->places[i] * (type->ub - type->lb) : 0);
        void *cursor = new_cursor(start, len / type->size, side->type);
        if (!cursor) return false;
        way(cursor, 0, copy, len);
        free_cursor(cursor);
        copy += len;
    }
    return true;
}

/* It takes no pointer into the call, which can therefore stay in registers. */
RARE static char *make_copy(side_t side, bool is_filled) {
    size_t len = bytes_before(&side, side.blocks);
    char *copy = malloc(len + 1);
    if (!copy || !is_filled) return copy;
    if (!side.places && !has_gaps(&side)) return memcpy(copy, (const char *)side.buffer + side.type->super.true_lb, len);
    if (copy_side(&side, copy, pack)) return copy;
    free(copy);
    return NULL;
}

static inline spinwire_blocks_t blocks_of(const side_t *side, char *copy) {
    if (!side->type) return (spinwire_blocks_t){0};
    if (copy) return (spinwire_blocks_t){copy, side->counts, NULL, side->type->super.size};
    return (spinwire_blocks_t){(char *)side->buffer + side->type->super.true_lb, side->counts, side->places, side->type->super.size};
}

static inline char *own_block(const side_t *side, const spinwire_blocks_t *blocks, int rank) {
    return blocks->start + (blocks->places ? blocks->places[rank] * (ptrdiff_t)blocks->unit : (ptrdiff_t)bytes_before(side, rank));
}

/* A program may free its counts and places once a non-blocking call has returned. */
RARE static bool keep_lists(staging_t *staging) {
    side_t *result = &staging->result;
    size_t len = result->blocks * sizeof(int);
    if (!(staging->lists = malloc(2 * len))) return false;
    result->counts = memcpy(staging->lists, result->counts, len);
    if (result->places) result->places = memcpy(staging->lists + result->blocks, result->places, len);
    return true;
}

bool stage(const call_t *call, int rank, staging_t *staging, spinwire_collective_t *collective) {
    const side_t *input = &call->input, *output = &call->output;
    staging->input = staging->output = NULL;
    bool is_overwritten = call->in_place && (call->kind == ALL_TO_ALL || call->kind == REDUCE_SCATTER);
    if (OPAL_UNLIKELY(is_overwritten || has_gaps(input)) && !(staging->input = make_copy(*input, true))) return false;
    if (OPAL_UNLIKELY(has_gaps(output))) {
        bool is_source = call->kind == BROADCAST && rank == call->root;
        /* A block that varies may be shorter than its room, whose rest must stay as it is. */
        if (!(staging->output = make_copy(*output, is_source || call->in_place || call->varies))) return free(staging->input), false;
        staging->result = is_source ? (side_t){0} : *output;
        staging->lists = NULL;
        if (staging->result.counts && !keep_lists(staging)) return free(staging->input), free(staging->output), false;
        if (!is_source) OMPI_DATATYPE_RETAIN(output->type);
    }
    /* The side that has just this rank's own block, unless that is in place. */
    bool is_output = call->kind == SCATTER || call->kind == REDUCE_SCATTER ? output->type != NULL : !input->type;
    *collective = (spinwire_collective_t){
        blocks_of(input, staging->input), blocks_of(output, staging->output),
        is_output ? own_bytes(output, rank) : own_bytes(input, rank),
        call->root, call->kind, call->reduction, call->element, call->varies};
    if (call->in_place && !input->type) collective->input.start = own_block(output, &collective->output, rank);
    if (call->in_place && call->kind == SCATTER) collective->output.start = own_block(input, &collective->input, rank);
    return true;
}

RARE static bool put_result(staging_t *staging, bool succeeded) {
    bool copied = true;
    if (staging->result.type) {
        copied = !succeeded || copy_side(&staging->result, staging->output, unpack);
        OMPI_DATATYPE_RELEASE(staging->result.type);
    }
    free(staging->lists);
    free(staging->output);
    return copied;
}

bool unstage(staging_t *staging, bool succeeded) {
    if (OPAL_UNLIKELY(staging->input)) free(staging->input);
    return OPAL_LIKELY(!staging->output) || put_result(staging, succeeded);
}
