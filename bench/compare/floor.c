/* The floor: two pinned processes that move the bytes with no library, headers or matching.
 *
 *   floor tcp|shm CPU CPU MILLISECONDS SIZE:WINDOW...
 *
 * Over TCP a whole window is one write. In shared memory a small message is copied through a slot
 * whose first word announces it, and each process copies half of a large one straight across. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

enum { LINE = 64, LARGEST_IN_SLOT = 16 << 10, SLOTS = 2 * WIDEST, SLOT_BYTES = LARGEST_IN_SLOT + LINE };

struct slot {
    atomic_ulong number;
    char payload[SLOT_BYTES - sizeof(atomic_ulong)];
};

/* One direction. Every round ends with a reply, so a writer never laps its reader. */
static struct lane {
    struct slot *slots;
    unsigned long passed;
} lanes[2];

static int connection;
static pid_t other;
static void (*move)(int sending, char *data, struct shape shape);

static void over_tcp(int sending, char *data, struct shape shape) {
    for (char *end = data + shape.size * shape.window; data < end;) {
        ssize_t moved = sending ? send(connection, data, end - data, MSG_DONTWAIT)
                                : recv(connection, data, end - data, MSG_DONTWAIT);
        if (moved == 0 || (moved < 0 && errno != EAGAIN)) err(1, "the connection ended");
        if (moved > 0) data += moved;
    }
}

static void through_slot(int sending, char *data, size_t size) {
    struct lane *lane = &lanes[sending == leads];
    unsigned long number = ++lane->passed;
    struct slot *slot = &lane->slots[number % SLOTS];
    if (sending) {
        memcpy(slot->payload, data, size);
        atomic_store_explicit(&slot->number, number, memory_order_release);
    } else {
        while (atomic_load_explicit(&slot->number, memory_order_acquire) != number) continue;
        memcpy(data, slot->payload, size);
    }
}

/* Forking left `data` at the same address in both processes. */
static void copy_half(int sending, char *data, size_t size) {
    struct iovec half = {sending ? data : data + size / 2, sending ? size / 2 : size - size / 2};
    if ((sending ? process_vm_writev : process_vm_readv)(other, &half, 1, &half, 1, 0) != (ssize_t)half.iov_len)
        err(1, "cannot copy between the processes");
}

static void over_shm(int sending, char *data, struct shape shape) {
    int direct = shape.size > LARGEST_IN_SLOT;
    if (direct) through_slot(sending, data, 0);
    for (int i = 0; i < shape.window; i++) (direct ? copy_half : through_slot)(sending, data + i * shape.size, shape.size);
    if (!direct) return;
    /* Each tells the other that its half is done. */
    through_slot(1, data, 0);
    through_slot(0, data, 0);
}

static long leaders(long number) {
    long echo = 0;
    move(leads, (char *)&number, (struct shape){sizeof number, 1});
    move(!leads, (char *)&echo, (struct shape){sizeof echo, 1});
    return number;
}

static void ping_pong(struct shape shape) {
    shape.window = 1;
    move(leads, memory, shape);
    move(!leads, memory, shape);
}

static void stream(struct shape shape) {
    char reply = 0;
    move(leads, memory, shape);
    move(!leads, &reply, (struct shape){1, 1});
}

static void connect_over_loopback(int ends[2]) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof at;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&at, length) || listen(listener, 1) ||
        getsockname(listener, (struct sockaddr *)&at, &length) || connect(ends[0], (struct sockaddr *)&at, length) ||
        (ends[1] = accept(listener, NULL, NULL)) < 0)
        err(1, "cannot connect over loopback");
    for (int end = 0; end < 2; end++) setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static void pin(const char *cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(atoi(cpu), &only);
    if (sched_setaffinity(0, sizeof only, &only)) err(1, "cannot run on CPU %s", cpu);
}

int main(int argc, char **argv) {
    if (argc < 6) errx(2, "usage: floor tcp|shm CPU CPU MILLISECONDS SIZE:WINDOW...");
    move = strcmp(argv[1], "tcp") ? over_shm : over_tcp;
    int ends[2];
    connect_over_loopback(ends);
    for (int lane = 0; lane < 2; lane++) {
        lanes[lane].slots = mmap(NULL, SLOTS * SLOT_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (lanes[lane].slots == MAP_FAILED) err(1, "mmap");
    }

    pid_t parent = getpid(), child = fork();
    if (child < 0) err(1, "cannot start the second process");
    leads = child > 0;
    other = leads ? child : parent;
    connection = ends[leads];
    close(ends[!leads]);
    /* Under Yama a child needs leave to reach into its parent. */
    prctl(leads ? PR_SET_PTRACER : PR_SET_PDEATHSIG, leads ? child : SIGKILL);
    pin(argv[3 - leads]);
    memset(memory, 1, sizeof memory);
    sweep(argv + 4, ping_pong, stream);
    wait(NULL);
}
