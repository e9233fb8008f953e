/* Copies between a datatype with gaps and the transport's buffers, in parts that are cut anywhere.
 *
 * Open MPI's convertor cannot do that: it packs only whole elements, and unpacks part of one through a
 * buffer that the largest do not fit. So a cursor walks the same description itself. That is a list of
 * entries, each a run of evenly spaced blocks, or the start or end of a loop around those between. */
#include "pml.h"

#include "opal/datatype/opal_datatype_internal.h"

typedef struct {
    size_t count, len;
    ptrdiff_t stride;
    char *next;
} blocks_t;

typedef struct {
    /* Its first entry, how many passes are still to come, and the base of this one. */
    size_t first, passes;
    ptrdiff_t extent;
    char *base;
} loop_t;

typedef struct {
    ompi_datatype_t *type;
    char *buffer;
    size_t count;
    /* How many bytes of the message lie before it. */
    size_t offset;
    /* What is left of the present run, and how much of its next block is done. */
    blocks_t run;
    size_t done;
    /* The entry after the run, and the loops that are open there. The outermost is over `count`. */
    size_t entry, depth;
    loop_t loops[];
} cursor_t;

static void rewind_cursor(cursor_t *cursor) {
    const opal_datatype_t *type = &cursor->type->super;
    ptrdiff_t extent = type->ub - type->lb;
    cursor->offset = cursor->done = cursor->entry = cursor->depth = 0;
    cursor->loops[0] = (loop_t){0, cursor->count - 1, extent, cursor->buffer};
    /* If only the space between its items makes the gaps, it is all one run. */
    size_t blocks = type->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS ? cursor->count : 0;
    cursor->run = (blocks_t){blocks, type->size, extent, cursor->buffer + type->true_lb};
}

RARE void *new_cursor(const void *buffer, size_t count, ompi_datatype_t *type) {
    cursor_t *cursor = malloc(sizeof *cursor + (type->super.loops + 1) * sizeof *cursor->loops);
    if (!cursor) return NULL;
    OMPI_DATATYPE_RETAIN(type);
    cursor->type = type;
    cursor->buffer = (char *)buffer;
    cursor->count = count;
    rewind_cursor(cursor);
    return cursor;
}

RARE void free_cursor(void *cursor) {
    OMPI_DATATYPE_RELEASE(((cursor_t *)cursor)->type);
    free(cursor);
}

/* There is one, since the engine never asks for bytes past the message's end. */
static inline void next_run(cursor_t *cursor) {
    const dt_type_desc_t *description = &cursor->type->super.opt_desc;
    for (;;) {
        loop_t *loop = &cursor->loops[cursor->depth];
        const dt_elem_desc_t *entry = &description->desc[cursor->entry];
        if (cursor->entry++ == description->used || entry->elem.common.type == OPAL_DATATYPE_END_LOOP) {
            if (!loop->passes--) cursor->depth--;
            else cursor->entry = loop->first, loop->base += loop->extent;
        } else if (entry->elem.common.type == OPAL_DATATYPE_LOOP) {
            if (!entry->loop.loops) cursor->entry += entry->loop.items;
            else cursor->loops[++cursor->depth] = (loop_t){cursor->entry, entry->loop.loops - 1, entry->loop.extent, loop->base};
        } else if (entry->elem.common.flags & OPAL_DATATYPE_FLAG_DATA && entry->elem.count && entry->elem.blocklen) {
            size_t len = entry->elem.blocklen * opal_datatype_basicDatatypes[entry->elem.common.type]->size;
            cursor->run = (blocks_t){entry->elem.count, len, entry->elem.extent, loop->base + entry->elem.disp};
            return;
        }
    }
}

char *next_block(void *cursor, size_t *len) {
    blocks_t *run = &((cursor_t *)cursor)->run;
    if (!run->count) next_run(cursor);
    char *block = run->next;
    size_t blocks = run->stride == (ptrdiff_t)run->len ? run->count : 1;
    *len = blocks * run->len;
    run->count -= blocks;
    run->next += run->stride;
    return block;
}

typedef enum { PACK, UNPACK, SKIP } way_t;

#define INLINE static inline __attribute__((always_inline))

INLINE void copy_blocks(way_t way, char *block, ptrdiff_t stride, char *part, size_t count, size_t len) {
#pragma GCC unroll 4
    for (; count; count--, block += stride, part += len) {
        if (way == PACK) memcpy(part, block, len);
        if (way == UNPACK) memcpy(block, part, len);
    }
}

/* For short blocks, a call of memcpy would cost more than the copy. */
INLINE void copy_run(way_t way, const blocks_t *run, char *part, size_t count) {
    switch (run->len) {
#define CASE(len) case len: return copy_blocks(way, run->next, run->stride, part, count, len)
        CASE(1); CASE(2); CASE(4); CASE(8); CASE(12); CASE(16); CASE(24); CASE(32);
    default: return copy_blocks(way, run->next, run->stride, part, count, run->len);
    }
}

INLINE void advance(way_t way, cursor_t *cursor, char *part, size_t len) {
    blocks_t *run = &cursor->run;
    cursor->offset += len;
    while (len) {
        if (!run->count) next_run(cursor);
        size_t blocks = 0, bytes;
        if (cursor->done || len < run->len) {
            bytes = run->len - cursor->done < len ? run->len - cursor->done : len;
            copy_blocks(way, run->next + cursor->done, 0, part, 1, bytes);
            if ((cursor->done += bytes) == run->len) cursor->done = 0, blocks = 1;
        } else {
            blocks = run->count * run->len <= len ? run->count : len / run->len;
            bytes = blocks * run->len;
            copy_run(way, run, part, blocks);
        }
        run->count -= blocks;
        run->next += (ptrdiff_t)blocks * run->stride;
        len -= bytes;
        if (way != SKIP) part += bytes;
    }
}

static void seek(cursor_t *cursor, size_t offset) {
    if (offset < cursor->offset) rewind_cursor(cursor);
    advance(SKIP, cursor, NULL, offset - cursor->offset);
}

void pack(void *cursor, size_t offset, char *part, size_t len) {
    seek(cursor, offset);
    advance(PACK, cursor, part, len);
}

void unpack(void *cursor, size_t offset, char *part, size_t len) {
    seek(cursor, offset);
    advance(UNPACK, cursor, part, len);
}
