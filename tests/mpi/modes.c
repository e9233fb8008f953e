/* The four send modes, and the buffer of buffered sends. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cases.h"

static const int sizes[] = SIZES;
enum { BLOCKING, IMMEDIATE, PERSISTENT, FORMS };

static void pass_on(int mode, int form, int bytes, int posted_first) {
    int seed = mode * FORMS + form;
    unsigned char *out = pattern(bytes, seed + rank), *in = blank(bytes + 1);
    MPI_Request send = MPI_REQUEST_NULL, receive;
    MPI_Status status;
    attach(1, bytes);
    if (posted_first) {
        MPI_Irecv(in, bytes + 1, MPI_BYTE, previous, seed, WORLD, &receive);
        await_next();
    }
    if (form == BLOCKING) modes[mode].send(out, bytes, MPI_BYTE, next, seed, WORLD);
    if (form == IMMEDIATE) modes[mode].isend(out, bytes, MPI_BYTE, next, seed, WORLD, &send);
    if (form == PERSISTENT) {
        modes[mode].init(out, bytes, MPI_BYTE, next, seed, WORLD, &send);
        MPI_Start(&send);
    }
    if (!posted_first) {
        /* A buffered send ends without its receiver. */
        if (mode == BUFFERED) {
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            memset(out, 0, bytes);
            await_next();
        }
        MPI_Probe(previous, seed, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in, bytes + 1, MPI_BYTE, previous, seed, WORLD, &receive);
    }
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    memset(out, 0, bytes);
    MPI_Wait(&receive, &status);
    CHECK(describes(&status, previous, seed, bytes) && holds(in, bytes, seed + previous) && in[bytes] == 0);
    CHECK((send != MPI_REQUEST_NULL) == (form == PERSISTENT));
    if (form == PERSISTENT) MPI_Request_free(&send);
    detach();
    free(out);
    free(in);
}

void send_modes(void) {
    for (int mode = 0; mode < MODES; mode++)
        for (int form = 0; form < FORMS; form++)
            for (int i = 0; i < COUNT(sizes); i++) {
                pass_on(mode, form, sizes[i], 1);
                if (mode == BUFFERED || (mode != READY && form != BLOCKING)) pass_on(mode, form, sizes[i], 0);
            }
}

void replace(void) {
    for (int i = 0; i < COUNT(sizes); i++) {
        int bytes = sizes[i];
        unsigned char *data = pattern(bytes, rank), *spread = blank(2 * bytes);
        MPI_Datatype even = even_bytes(bytes);
        MPI_Status status;
        MPI_Sendrecv_replace(data, bytes, MPI_BYTE, next, i, previous, i, WORLD, &status);
        CHECK(describes(&status, previous, i, bytes) && holds(data, bytes, previous));
        fill_even(spread, bytes, rank);
        MPI_Sendrecv_replace(spread, 1, even, next, i, MPI_ANY_SOURCE, i, WORLD, &status);
        CHECK(describes(&status, previous, i, bytes) && holds_even(spread, bytes, previous));
        MPI_Type_free(&even);
        free(data);
        free(spread);
    }
}

/* The receiver is late, so a detach that does not wait wipes messages that have not left. */
void buffer_detach(void) {
    if (rank == 0) {
        attach(COUNT(sizes), LARGEST);
        for (int i = 0; i < COUNT(sizes); i++) {
            unsigned char *data = pattern(sizes[i], i);
            MPI_Bsend(data, sizes[i], MPI_BYTE, 1, i, WORLD);
            explicit_bzero(data, sizes[i]);
            free(data);
        }
        tell(1);
        detach();
    } else if (rank == 1) {
        hear(0);
        usleep(100000);
        for (int i = COUNT(sizes) - 1; i >= 0; i--) expect_pattern(0, i, sizes[i], i);
    }
}

/* A send that finds no room fails, sends nothing and leaves later ones working. */
void buffer_overflow(void) {
    if (rank == 1) expect_pattern(0, 0, 1000, 0);
    if (rank != 0) return;
    unsigned char *data = pattern(LARGEST, 0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    attach(1, 1000);
    CHECK(class_of(MPI_Bsend(data, LARGEST, MPI_BYTE, 1, 0, WORLD)) == MPI_ERR_BUFFER);
    CHECK(MPI_Bsend(data, 1000, MPI_BYTE, 1, 0, WORLD) == MPI_SUCCESS);
    detach();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(data);
}

/* The room of a message that was received comes back without a detach. */
void buffer_reuse(void) {
    for (int i = 0; i < COUNT(sizes); i++) {
        unsigned char *data = blank(sizes[i]);
        attach(3, sizes[i]);
        for (int round = 0; round < 10; round++) {
            fill(data, sizes[i], round);
            MPI_Bsend(data, sizes[i], MPI_BYTE, next, 0, WORLD);
            expect_pattern(previous, 0, sizes[i], round);
            await_next();
        }
        detach();
        free(data);
    }
}

/* Plain Open MPI needs no attached room for a short message, so programs attach too little. */
void buffer_short(void) {
    enum { MESSAGES = 300, BYTES = 3000 };
    if (rank == 0) {
        unsigned char data[BYTES];
        attach(10, BYTES);
        for (int i = 0; i < MESSAGES; i++) {
            fill(data, BYTES, i);
            MPI_Bsend(data, BYTES, MPI_BYTE, 1, 0, WORLD);
        }
        raise_flag("sent");
        detach();
    } else if (rank == 1) {
        usleep(200000);
        for (int i = 0; i < MESSAGES; i++) expect_pattern(0, 0, BYTES, i);
        await_flag("sent");
    }
}
