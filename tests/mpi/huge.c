/* One message of more than 4 GiB. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cases.h"

/* The period does not divide 4 GiB, so an offset that wraps shows. */
enum { PERIOD = 257 << 16, PERIODS = 256 };
static const size_t bytes = (size_t)PERIOD * PERIODS;

void huge(void) {
    if (rank > 1) return;
    unsigned char *period = pattern(PERIOD, 0);
    unsigned char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(data != MAP_FAILED);
    if (rank == 0) {
        /* The same pages over and over, so that only the receiver needs the memory. */
        int file = memfd_create("period", 0);
        CHECK(file >= 0 && write(file, period, PERIOD) == PERIOD);
        for (size_t at = 0; at < bytes; at += PERIOD)
            CHECK(mmap(data + at, PERIOD, PROT_READ, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0) != MAP_FAILED);
        close(file);
        MPI_Send(data, bytes / sizeof(uint64_t), MPI_UINT64_T, 1, 0, WORLD);
    } else {
        MPI_Status statuses[2];
        madvise(data, bytes, MADV_HUGEPAGE);
        MPI_Probe(0, 0, WORLD, &statuses[0]);
        MPI_Recv(data, bytes / sizeof(uint64_t), MPI_UINT64_T, 0, 0, WORLD, &statuses[1]);
        for (int i = 0; i < 2; i++) {
            int count;
            MPI_Get_count(&statuses[i], MPI_UINT64_T, &count);
            CHECK(count * sizeof(uint64_t) == bytes);
        }
        for (size_t at = 0; at < bytes; at += PERIOD) CHECK(!memcmp(data + at, period, PERIOD));
    }
    munmap(data, bytes);
    free(period);
}
