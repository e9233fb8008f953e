/* Derived datatypes. MPI_Pack tells where each byte of a message lies, without sending anything. */
#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

enum { GAP = 0xa5, MARGIN = 64 };

/* `count` of `type` at `buffer` hold `bytes`, the nth of which is memory[places[n]]. */
struct layout {
    const char *name;
    MPI_Datatype type;
    int count, bytes, derived;
    void *buffer;
    unsigned char *memory;
    size_t span;
    unsigned *places;
    int padded_element; /* The size of an element that ends in bytes that need not be copied, or 0. */
};

/* An x87 long double has 10 bytes of value. */
enum { PADDING = LDBL_MANT_DIG == 64 ? sizeof(long double) - 10 : 0 };

static int is_padding(const struct layout *layout, int at) {
    return layout->padded_element && at % layout->padded_element >= layout->padded_element - PADDING;
}

static void allow_padding(struct layout *layout, int element) {
    layout->padded_element = element;
    for (int at = 0; at < layout->bytes; at++)
        if (is_padding(layout, at)) layout->places[at] = layout->places[at - 1] + 1;
}

static void find_places(struct layout *layout) {
    unsigned char *packed = blank(layout->bytes);
    layout->places = (unsigned *)blank(layout->bytes * sizeof *layout->places);
    for (int shift = 0; layout->span >> shift; shift += 8) {
        int position = 0;
        for (size_t at = 0; at < layout->span; at++) layout->memory[at] = at >> shift;
        MPI_Pack(layout->buffer, layout->count, layout->type, packed, layout->bytes, &position, WORLD);
        CHECK(position == layout->bytes);
        for (int at = 0; at < layout->bytes; at++) layout->places[at] |= (unsigned)packed[at] << shift;
    }
    memset(layout->memory, GAP, layout->span);
    free(packed);
}

/* It takes over a derived type. With `absolute`, the type holds addresses, for MPI_BOTTOM. */
static struct layout lay_out(const char *name, MPI_Datatype type, int count, int absolute) {
    struct layout layout = {.name = name, .type = type, .count = count};
    MPI_Aint unused, extent, first, length;
    int size, ignored, combiner;
    MPI_Type_get_envelope(type, &ignored, &ignored, &ignored, &combiner);
    MPI_Type_get_extent(type, &unused, &extent);
    MPI_Type_get_true_extent(type, &first, &length);
    MPI_Type_size(type, &size);
    MPI_Aint reach = (count - 1) * extent;
    layout.derived = combiner != MPI_COMBINER_NAMED;
    layout.bytes = size * count;
    layout.span = length + labs(reach) + 2 * MARGIN;
    layout.memory = blank(layout.span);
    layout.buffer = layout.memory + MARGIN - first - (reach < 0 ? reach : 0);
    if (absolute) {
        MPI_Aint address;
        MPI_Get_address(layout.buffer, &address);
        MPI_Type_create_hindexed(1, &count, &address, type, &layout.type);
        if (layout.derived) MPI_Type_free(&type);
        layout.buffer = MPI_BOTTOM, layout.count = 1, layout.derived = 1;
    }
    if (layout.derived) MPI_Type_commit(&layout.type);
    find_places(&layout);
    return layout;
}

static void discard(struct layout *layout) {
    if (layout->derived) MPI_Type_free(&layout->type);
    free(layout->memory);
    free(layout->places);
}

static MPI_Datatype resized(MPI_Datatype type, MPI_Aint lower, MPI_Aint extent) {
    MPI_Datatype result;
    MPI_Type_create_resized(type, lower, extent, &result);
    MPI_Type_free(&type);
    return result;
}

/* Each of these holds `dozens` times twelve ints, so any may receive from any. */
enum { SHAPES = 16 };
static struct layout shape(int which, int dozens) {
    MPI_Datatype type, inner;
    int ints = 12 * dozens;
    switch (which) {
    case 0: return lay_out("contiguous", MPI_INT, ints, 0);
    case 1: return lay_out("packed", MPI_PACKED, ints * sizeof(int), 0);
    case 2:
        MPI_Type_vector(4 * dozens, 3, 5, MPI_INT, &type);
        return lay_out("vector", type, 1, 0);
    case 3:
        MPI_Type_vector(2, ints / 2, ints / 2 + 7, MPI_INT, &type);
        return lay_out("two long blocks", type, 1, 0);
    case 4:
        MPI_Type_indexed(5, (int[]){3, 0, 1, 6, 2}, (int[]){14, 30, 0, 5, 2}, MPI_INT, &type);
        return lay_out("indexed out of order", type, dozens, 0);
    case 5:
        MPI_Type_create_hindexed(1, (int[]){12}, (MPI_Aint[]){20}, MPI_INT, &type);
        return lay_out("contiguous from a lower bound", type, dozens, 0);
    case 6:
        MPI_Type_contiguous(12, MPI_INT, &type);
        return lay_out("gaps only between elements", resized(type, -8, 60), dozens, 0);
    case 7:
        MPI_Type_vector(6 * dozens, 2, -3, MPI_INT, &type);
        return lay_out("negative stride", type, 1, 0);
    case 8:
        MPI_Type_contiguous(12, MPI_INT, &type);
        return lay_out("negative extent", resized(type, 0, -48), dozens, 0);
    case 9:
        MPI_Type_create_hindexed(2, (int[]){5, 7}, (MPI_Aint[]){-44, 4}, MPI_INT, &type);
        return lay_out("negative lower bound", type, dozens, 0);
    case 10: return lay_out("contiguous from MPI_BOTTOM", MPI_INT, ints, 1);
    case 11:
        MPI_Type_vector(4, 3, 4, MPI_INT, &type);
        return lay_out("gaps from MPI_BOTTOM", type, dozens, 1);
    case 12:
        MPI_Type_create_subarray(3, (int[]){dozens + 2, 4, 6}, (int[]){dozens, 3, 4}, (int[]){1, 1, 2}, MPI_ORDER_C,
                                 MPI_INT, &type);
        return lay_out("subarray", type, 1, 0);
    case 13:
        MPI_Type_vector(dozens, 1, 12, MPI_INT, &type);
        return lay_out("transposed", resized(type, 0, sizeof(int)), 12, 0);
    case 14:
        MPI_Type_dup(MPI_INT, &type);
        for (int depth = 1; depth < 12; depth++) {
            inner = type;
            MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_INT, inner}, &type);
            MPI_Type_free(&inner);
        }
        return lay_out("nested structures", type, dozens, 0);
    default:
        /* Loops in loops, past the five levels that Open MPI's convertor has room for in itself. */
        MPI_Type_contiguous(3, MPI_INT, &type);
        for (int left = ints / 3, depth = 0; left > 1; depth++) {
            int blocks = left % 2 || depth == 9 ? left : 2;
            MPI_Aint lower, extent;
            inner = type;
            MPI_Type_get_extent(inner, &lower, &extent);
            MPI_Type_create_hvector(blocks, 1, extent + 4, inner, &type);
            MPI_Type_free(&inner);
            left /= blocks;
        }
        return lay_out("nested vectors", type, 1, 0);
    }
}

static void load(struct layout *layout, int seed) {
    unsigned char *stream = pattern(layout->bytes, seed);
    for (int at = 0; at < layout->bytes; at++) layout->memory[layout->places[at]] = stream[at];
    free(stream);
}

/* True if the first `bytes` hold the pattern and all other memory is untouched. It wipes them. */
static int unload(struct layout *layout, int bytes, int seed) {
    unsigned char *stream = pattern(bytes, seed), *memory = layout->memory;
    for (int at = 0; at < bytes; at++) {
        if (!is_padding(layout, at)) stream[at] = memory[layout->places[at]];
        memory[layout->places[at]] = GAP;
    }
    int right = holds(stream, bytes, seed);
    int untouched = memory[0] == GAP && !memcmp(memory, memory + 1, layout->span - 1);
    if (!untouched) fputs("a gap was written\n", stderr);
    free(stream);
    return right && untouched;
}

/* `way` chooses between a neighbour and oneself, and between a posted and a late receive. */
enum { LATE = 1, TO_SELF = 2, WAYS = 4 };
static void transfer(struct layout *out, struct layout *in, int way) {
    static int seed;
    int to = way & TO_SELF ? rank : next, from = way & TO_SELF ? rank : previous;
    int fits = out->bytes <= in->bytes, bytes = fits ? out->bytes : in->bytes;
    MPI_Request send, receive;
    MPI_Status status;
    load(out, ++seed + rank);
    if (!(way & LATE)) {
        MPI_Irecv(in->buffer, in->count, in->type, from, 0, WORLD, &receive);
        await_next();
    }
    MPI_Isend(out->buffer, out->count, out->type, to, 0, WORLD, &send);
    int code;
    if (way & LATE) {
        MPI_Probe(from, 0, WORLD, &status);
        CHECK(describes(&status, from, 0, out->bytes));
        code = MPI_Recv(in->buffer, in->count, in->type, from, 0, WORLD, &status);
    } else {
        code = MPI_Wait(&receive, &status);
    }
    CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    int right = fits ? code == MPI_SUCCESS && describes(&status, from, 0, bytes) : class_of(code) == MPI_ERR_TRUNCATE;
    if (right && unload(in, bytes, seed + from)) return;
    fprintf(stderr, "%d bytes, %s, into %d bytes, %s; way %d, error %d\n", out->bytes, out->name, in->bytes, in->name,
            way, code);
    fail(__FILE__, __LINE__, "the transfer");
}

/* From 48 bytes to 3 MiB. */
static const int dozens[] = {1, 7, 192, 2048, 65536};

void layouts(void) {
    for (int i = 0; i < COUNT(dozens); i++) {
        struct layout out[SHAPES], in[SHAPES];
        for (int k = 0; k < SHAPES; k++) out[k] = shape(k, dozens[i]), in[k] = shape(k, dozens[i]);
        for (int from = 0; from < SHAPES; from++)
            for (int to = 0; to < SHAPES; to++) {
                /* Every pair in every way would take too long at the larger sizes. */
                int chosen = from == 0 || to == 0 || to == (from + 1) % SHAPES;
                for (int way = 0; way < WAYS; way++)
                    if (dozens[i] < 1000 || ((chosen || dozens[i] < 10000) && way == (from + to / 2) % WAYS))
                        transfer(&out[from], &in[to], way);
            }
        for (int k = 0; k < SHAPES; k++) discard(&out[k]), discard(&in[k]);
    }
}

static struct layout pairs(const char *name, MPI_Datatype members[2], MPI_Aint first, MPI_Aint second,
                           MPI_Aint extent, int count) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){first, second}, members, &type);
    return lay_out(name, resized(type, 0, extent), count, 0);
}

/* Elements of odd sizes, so that fragments end inside a number. */
void mixed_elements(void) {
    static const int counts[] = {1, 3, 1001, 120001};
    MPI_Datatype families[][3] = {
        {MPI_CHAR, MPI_DOUBLE, MPI_DATATYPE_NULL},
        {MPI_DOUBLE, MPI_INT, MPI_DOUBLE_INT},
        {MPI_SHORT, MPI_INT, MPI_SHORT_INT},
        {MPI_CHAR, MPI_LONG_DOUBLE, MPI_DATATYPE_NULL},
    };
    for (int family = 0; family < COUNT(families); family++)
        for (int i = 0; i < COUNT(counts); i++) {
            MPI_Datatype *members = families[family];
            int count = counts[i], a, b;
            MPI_Type_size(members[0], &a);
            MPI_Type_size(members[1], &b);
            struct layout ends[2][4];
            for (int end = 0; end < 2; end++) {
                ends[end][0] = members[2] == MPI_DATATYPE_NULL ? pairs("padded", members, 0, b, 2 * b, count)
                                                               : lay_out("predefined", members[2], count, 0);
                ends[end][1] = pairs("tight", members, 0, a, a + b, count);
                ends[end][2] = pairs("swapped", members, b + 1, 0, a + b + 2, count);
                ends[end][3] = lay_out("packed", MPI_PACKED, count * (a + b), 0);
                for (int k = 0; k < 4 && members[1] == MPI_LONG_DOUBLE; k++) allow_padding(&ends[end][k], a + b);
            }
            for (int pair = 0; pair < 16; pair++)
                for (int way = 0; way < WAYS; way++)
                    if (count < 10000 || way == (pair % 5 == 0 ? pair / 5 : pair % 2))
                        transfer(&ends[0][pair / 4], &ends[1][pair % 4], way);
            for (int k = 0; k < 8; k++) discard(&ends[k / 4][k % 4]);
        }
}

/* Sends `extra` more ints than each shape holds, from contiguous memory and from gaps. */
static void mismatch(int extra) {
    for (int i = 0; i < COUNT(dozens); i++) {
        int size = dozens[i] < 10000 ? dozens[i] : 12288, ints = 12 * size + extra;
        MPI_Datatype alternate;
        MPI_Type_vector(ints, 1, 2, MPI_INT, &alternate);
        struct layout out[] = {lay_out("contiguous", MPI_INT, ints, 0), lay_out("alternate", alternate, 1, 0)};
        for (int k = 0; k < SHAPES; k++) {
            struct layout in = shape(k, size);
            for (int way = 0; way < WAYS; way++) transfer(&out[(k + way / 2 + i) % 2], &in, way);
            discard(&in);
        }
        discard(&out[0]), discard(&out[1]);
    }
}

/* The message ends in the middle of the receive's type, and of a block. */
void short_messages(void) { mismatch(-5); }

void truncated_layouts(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    mismatch(1);
    mismatch(30000);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* No bytes, by an empty type or by a count of zero, still make a message. */
void empty_types(void) {
    MPI_Datatype empty, even = even_bytes(4);
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    unsigned char out[8] = {1, 2, 3, 4, 5, 6, 7, 8}, in[8] = {0};
    const struct {
        MPI_Datatype type;
        int count;
    } ends[] = {{empty, 5}, {empty, 0}, {even, 0}, {MPI_INT, 0}, {even, 1}};
    for (int from = 0; from < COUNT(ends) - 1; from++)
        for (int to = 0; to < COUNT(ends); to++)
            for (int mode = STANDARD; mode <= SYNCHRONOUS; mode++) {
                MPI_Request send;
                MPI_Status status;
                modes[mode].isend(from == 3 ? NULL : out, ends[from].count, ends[from].type, next, to, WORLD, &send);
                MPI_Recv(to == 3 ? NULL : in, ends[to].count, ends[to].type, previous, to, WORLD, &status);
                MPI_Wait(&send, MPI_STATUS_IGNORE);
                CHECK(describes(&status, previous, to, 0) && is_blank(in, sizeof in));
            }
    MPI_Type_free(&empty);
    MPI_Type_free(&even);
}

/* New types take the memory of the freed ones before any data moves. */
void freed_types(void) {
    for (int round = 0; round < 2 * COUNT(dozens); round++) {
        struct layout out = shape(4, dozens[round / 2]), in = shape(14, dozens[round / 2]);
        MPI_Request requests[2];
        load(&out, rank);
        for (int step = 0; step < 2; step++) {
            int sends = step == round % 2;
            struct layout *end = sends ? &out : &in;
            if (sends) MPI_Isend(out.buffer, out.count, out.type, next, 0, WORLD, &requests[step]);
            else MPI_Irecv(in.buffer, in.count, in.type, previous, 0, WORLD, &requests[step]);
            MPI_Type_free(&end->type);
            end->type = even_bytes(3);
            MPI_Barrier(WORLD);
        }
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(unload(&in, in.bytes, previous));
        discard(&out), discard(&in);
    }
}
