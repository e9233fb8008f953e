/* The helpers that cases.h declares. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cases.h"

const struct mode modes[MODES] = {
    [STANDARD] = {MPI_Send, MPI_Isend, MPI_Send_init},
    [SYNCHRONOUS] = {MPI_Ssend, MPI_Issend, MPI_Ssend_init},
    [BUFFERED] = {MPI_Bsend, MPI_Ibsend, MPI_Bsend_init},
    [READY] = {MPI_Rsend, MPI_Irsend, MPI_Rsend_init},
};

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "FAILED on rank %d, %s:%d: %s\n", rank, file, line, what);
    _Exit(1);
}

unsigned char *blank(size_t bytes) {
    unsigned char *data = calloc(bytes + 1, 1);
    CHECK(data);
    return data;
}

/* It has no short period, so a fragment in the wrong place shows. */
static unsigned char byte_at(size_t position, int seed) {
    return ((unsigned)position * 2654435761u + (unsigned)(seed + 1) * 2246822519u) >> 24;
}

void fill(unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) data[at] = byte_at(at, seed);
}

unsigned char *pattern(size_t bytes, int seed) {
    unsigned char *data = blank(bytes);
    fill(data, bytes, seed);
    return data;
}

int holds(const unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) {
        if (data[at] == byte_at(at, seed)) continue;
        fprintf(stderr, "byte %zu of %zu is %d, not %d (seed %d)\n", at, bytes, data[at], byte_at(at, seed), seed);
        return 0;
    }
    return 1;
}

int describes(const MPI_Status *status, int source, int tag, int bytes) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    if (status->MPI_SOURCE == source && status->MPI_TAG == tag && count == bytes) return 1;
    fprintf(stderr, "source, tag and length are %d, %d, %d, not %d, %d, %d\n", status->MPI_SOURCE, status->MPI_TAG,
            count, source, tag, bytes);
    return 0;
}

void send_pattern(int to, int tag, int bytes, int seed) {
    unsigned char *data = pattern(bytes, seed);
    MPI_Send(data, bytes, MPI_BYTE, to, tag, WORLD);
    /* The buffer is ours again, so this must not reach the receiver. */
    explicit_bzero(data, bytes);
    free(data);
}

void expect_pattern(int from, int tag, int bytes, int seed) {
    unsigned char *data = blank(bytes + 1);
    MPI_Status status;
    MPI_Recv(data, bytes + 1, MPI_BYTE, from, tag, WORLD, &status);
    CHECK(describes(&status, from, tag, bytes) && holds(data, bytes, seed) && data[bytes] == 0);
    free(data);
}

int is_blank(const unsigned char *data, size_t bytes) {
    return bytes == 0 || (data[0] == 0 && !memcmp(data, data + 1, bytes - 1));
}

int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

void tell(int to) { MPI_Send(NULL, 0, MPI_BYTE, to, GO, WORLD); }
void hear(int from) { MPI_Recv(NULL, 0, MPI_BYTE, from, GO, WORLD, MPI_STATUS_IGNORE); }

void await_next(void) {
    MPI_Sendrecv(NULL, 0, MPI_BYTE, previous, GO, NULL, 0, MPI_BYTE, next, GO, WORLD, MPI_STATUS_IGNORE);
}

void raise_flag(const char *name) { CHECK(!symlink("raised", name)); }

void await_flag(const char *name) {
    while (unlink(name)) usleep(1000);
}

int cancels(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

int nothing_waits(MPI_Comm comm) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, MPI_STATUS_IGNORE);
    return !found;
}

void attach(int messages, size_t bytes) {
    /* MPICH needs more than its stated overhead when a length is odd. */
    size_t room = messages * ((bytes + 15) / 16 * 16 + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(blank(room), room);
}

void detach(void) {
    void *buffer;
    int room;
    MPI_Buffer_detach(&buffer, &room);
    explicit_bzero(buffer, room);
    free(buffer);
}

MPI_Datatype even_bytes(int bytes) {
    MPI_Datatype type;
    MPI_Type_vector(bytes, 1, 2, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

void fill_even(unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) data[2 * at] = byte_at(at, seed);
}

int holds_even(const unsigned char *data, size_t bytes, int seed) {
    for (size_t at = 0; at < bytes; at++) {
        if (data[2 * at] == byte_at(at, seed) && data[2 * at + 1] == 0) continue;
        fprintf(stderr, "byte %zu of %zu and its gap are %d and %d, not %d and 0 (seed %d)\n", at, bytes, data[2 * at],
                data[2 * at + 1], byte_at(at, seed), seed);
        return 0;
    }
    return 1;
}

struct thread {
    pthread_t id;
    void (*body)(int);
    int number;
};

static void *run_thread(void *argument) {
    struct thread *thread = argument;
    thread->body(thread->number);
    return NULL;
}

void in_threads(void (*body)(int)) {
    struct thread started[THREADS];
    for (int i = 0; i < THREADS; i++) {
        started[i] = (struct thread){.body = body, .number = i};
        CHECK(!pthread_create(&started[i].id, NULL, run_thread, &started[i]));
    }
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(started[i].id, NULL));
}
