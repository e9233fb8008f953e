/* Messages that a matched probe has claimed. */
#include <stdlib.h>

#include "cases.h"

static const int sizes[] = SIZES;

static void claim_and_receive(int mode, int bytes, int gaps_out, int gaps_in, int immediate) {
    unsigned char *out = blank(2 * bytes), *in = blank(2 * bytes);
    MPI_Datatype even = even_bytes(bytes), type = gaps_in ? even : MPI_BYTE;
    MPI_Request send, receive;
    MPI_Message message;
    MPI_Status status;
    (gaps_out ? fill_even : fill)(out, bytes, rank);
    modes[mode].isend(out, gaps_out ? 1 : bytes, gaps_out ? even : MPI_BYTE, next, 3, WORLD, &send);
    if (immediate) {
        for (int found = 0; !found;) MPI_Improbe(MPI_ANY_SOURCE, 3, WORLD, &found, &message, &status);
        CHECK(describes(&status, previous, 3, bytes));
        MPI_Imrecv(in, gaps_in ? 1 : bytes, type, &message, &receive);
        MPI_Wait(&receive, &status);
    } else {
        MPI_Mprobe(previous, 3, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, gaps_in ? 1 : bytes, type, &message, &status);
    }
    CHECK(message == MPI_MESSAGE_NULL && describes(&status, previous, 3, bytes));
    CHECK((gaps_in ? holds_even : holds)(in, bytes, previous));
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Type_free(&even);
    free(out);
    free(in);
}

void claimed_gaps(void) {
    for (int i = 0; i < COUNT(sizes); i++)
        for (int gaps = 1; gaps < 4; gaps++)
            for (int immediate = 0; immediate < 2; immediate++)
                claim_and_receive(STANDARD, sizes[i], gaps & 1, gaps >> 1, immediate);
}

void claimed_synchronous(void) {
    for (int i = 0; i < COUNT(sizes); i++) {
        claim_and_receive(SYNCHRONOUS, sizes[i], 0, 0, 0);
        claim_and_receive(SYNCHRONOUS, sizes[i], 0, 1, 1);
        if (ranks == 1) continue;
        unsigned char *data = pattern(sizes[i], rank);
        MPI_Message message;
        if (rank == 0) MPI_Ssend(data, sizes[i], MPI_BYTE, 1, 0, WORLD);
        if (rank == 1) {
            MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
            MPI_Mrecv(data, sizes[i], MPI_BYTE, &message, MPI_STATUS_IGNORE);
            CHECK(holds(data, sizes[i], 0));
        }
        free(data);
    }
}
