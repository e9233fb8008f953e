// The process that plays every adapter and the network between them, for as long as a command runs:
//
//   adapter SOCKET COMMAND [ARG...]
//
// It reaches its clients' memory through /proc/PID/mem, so it works on while they are stopped.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "commands.h"

// A queue pair moves this much before the next has its turn.
#define SLICE (128 << 10)
#define NOT_READY_PAUSE_NS 640000

struct client {
    int socket, memory, events;
    pid_t pid;
    struct wiring wiring;
    uint64_t requests;
    // When its port will have moved all that it has been asked to.
    int64_t free_at;
};

struct job {
    struct job *next;
    struct work work;
    uint32_t moved, tries;
    // When it was posted, and when its next slice will have crossed the network.
    int64_t posted_at, due_at;
    // Whether it is a read whose bytes were fetched out of turn, into those of its work.
    bool is_fetched;
};

// A channel, a region, a completion queue, a shared receive queue or a queue pair.
struct object {
    enum verb kind;
    uint32_t handle;
    struct client *owner;
    struct command made;
    int descriptor;
    uint32_t produced, consumed;
    bool is_armed, is_busy;
    struct job *first, *last;
    enum ibv_qp_state state;
    struct path path;
    int64_t resumes_at;
    // The last byte of a write that has been acknowledged, and where it has yet to land.
    char late_byte;
    uint64_t late_address;
};

// By handle. None is used twice, so a stale key or number finds nothing.
static struct object **objects;
static uint32_t handles = 1, *busy, busy_count;

static void *checked(void *memory) {
    if (!memory) err(125, "out of memory");
    return memory;
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static struct object *find(uint32_t handle, enum verb kind) {
    struct object *it = handle && handle < handles ? objects[handle] : NULL;
    return it && it->kind == kind ? it : NULL;
}

static bool load(struct client *from, uint64_t address, void *into, size_t length) {
    return pread(from->memory, into, length, (off_t)address) == (ssize_t)length;
}

static bool store(struct client *to, uint64_t address, const void *from, size_t length) {
    return pwrite(to->memory, from, length, (off_t)address) == (ssize_t)length;
}

// A client that has gone, or that reads none, misses it.
static void notify(int descriptor, const void *what, size_t length) {
    ssize_t written = write(descriptor, what, length);
    (void)written;
}

static void raise_event(struct object *about, enum ibv_event_type type) {
    struct ibv_async_event event = {.event_type = type, .element.qp = about->made.object};
    notify(about->owner->events, &event, sizeof event);
}

static void wake(struct object *cq) {
    struct object *channel = find(cq->made.cq.channel, OPEN_CHANNEL);
    if (channel) notify(channel->descriptor, &cq->made.object, sizeof(void *));
    cq->is_armed = false;
}

static void report(struct object *pair, struct entry entry) {
    struct object *cq = find(pair->made.qp.cq, CREATE_CQ);
    if (!cq || cq->state == IBV_QPS_ERR) return;
    uint32_t depth = cq->made.cq.depth, serial = cq->produced + 1;
    if (cq->produced - cq->consumed >= depth) load(cq->owner, cq->made.cq.consumed, &cq->consumed, 4);
    if (cq->produced - cq->consumed >= depth) {
        cq->state = IBV_QPS_ERR;
        raise_event(cq, IBV_EVENT_CQ_ERR);
        return;
    }
    uint64_t place = cq->made.cq.ring + cq->produced++ % depth * sizeof entry;
    entry.completion.qp_num = pair->handle;
    entry.pair = pair->made.object;
    store(cq->owner, place, &entry, offsetof(struct entry, serial));
    store(cq->owner, place + offsetof(struct entry, serial), &serial, sizeof serial);
    if (cq->is_armed) wake(cq);
}

static void drop_first(struct object *queue) {
    struct job *job = queue->first;
    queue->first = job->next;
    free(job);
}

static void finish(struct object *pair, enum ibv_wc_status status) {
    struct work *work = &pair->first->work;
    if (status != IBV_WC_SUCCESS || work->flags & IBV_SEND_SIGNALED)
        report(pair, (struct entry){.completion = {.wr_id = work->id, .status = status}, .position = work->position});
    drop_first(pair);
}

static void stop(struct object *pair) {
    if (pair->state == IBV_QPS_ERR) return;
    pair->state = IBV_QPS_ERR;
    while (pair->first) finish(pair, IBV_WC_WR_FLUSH_ERR);
    if (pair->owner->wiring.reports_last) raise_event(pair, IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void fail(struct object *pair, enum ibv_wc_status status) {
    finish(pair, status);
    stop(pair);
}

static bool allows(struct client *owner, uint32_t key, uint64_t start, uint64_t length, int access) {
    struct object *it = find(key, REGISTER);
    if (length == 0) return true;
    if (!it || it->owner != owner || (it->made.region.access & access) != access) return false;
    uint64_t offset = start - it->made.region.start;
    return offset <= it->made.region.length && length <= it->made.region.length - offset;
}

// Whether a packet with that much payload gets from one queue pair to the other.
static bool carries(struct object *from, struct object *to, uint32_t payload) {
    struct wiring *near = &from->owner->wiring, *far = &to->owner->wiring;
    struct path *out = &from->path, *in = &to->path;
    bool is_addressed = out->is_global ? !memcmp(&out->remote_gid, &in->gid, 16) : out->remote_lid == in->lid;
    bool is_routed = out->is_ethernet == in->is_ethernet && (!out->is_ethernet || !memcmp(&out->gid, &in->gid, 15));
    bool shares_partition = !((out->partition ^ in->partition) & 0x7fff) && (out->partition | in->partition) & 0x8000;
    int packet = payload < (uint32_t)out->mtu ? (int)payload : out->mtu;
    return (to->state == IBV_QPS_RTR || to->state == IBV_QPS_RTS) && out->remote == to->handle &&
           near->fabric == far->fabric && !near->is_down && !far->is_down && is_addressed && is_routed &&
           shares_partition && packet <= far->hears;
}

static void time_out(struct object *pair) {
    pair->first->tries++;
    pair->resumes_at = now_ns() + (4096LL << pair->path.timeout);
}

// Whether the next `length` bytes of a queue pair's oldest request have had their time on the wire.
static bool has_crossed(struct object *pair, uint32_t length) {
    struct job *job = pair->first;
    struct client *near = pair->owner;
    if (!near->wiring.speed) return true;
    if (!job->due_at) {
        int64_t start = near->free_at > job->posted_at ? near->free_at : job->posted_at;
        near->free_at = job->due_at = start + 1000LL * length / near->wiring.speed;
    }
    if (now_ns() < job->due_at) return pair->resumes_at = job->due_at, false;
    return job->due_at = 0, true;
}

// Does some of a queue pair's oldest request, and returns how many bytes that counts as.
static uint32_t step(struct object *pair) {
    static char bytes[SLICE];
    struct job *job = pair->first;
    struct work *work = &job->work;
    struct client *near = pair->owner;
    struct object *peer = find(pair->path.remote, CREATE_QP), *receives = NULL;
    bool reads = work->opcode == IBV_WR_RDMA_READ, sends = work->opcode == IBV_WR_SEND_WITH_IMM;
    bool is_inline = work->flags & IBV_SEND_INLINE;

    if (job->tries > pair->path.retries) return fail(pair, IBV_WC_RETRY_EXC_ERR), 0;
    if (!is_inline && !allows(near, work->key, work->address, work->length, reads ? IBV_ACCESS_LOCAL_WRITE : 0))
        return fail(pair, IBV_WC_LOC_PROT_ERR), 0;
    bool is_lost = near->wiring.loses && ++near->requests % (unsigned)near->wiring.loses == 0;
    if (is_lost || !peer || !carries(pair, peer, reads ? 0 : work->length) ||
        !carries(peer, pair, reads ? work->length : 0))
        return time_out(pair), 0;

    struct client *far = peer->owner;
    uint64_t remote = work->remote_address;
    uint32_t key = work->remote_key;
    int access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (sends) {
        receives = find(peer->made.qp.srq, CREATE_SRQ);
        if (!receives || !receives->first) return pair->resumes_at = now_ns() + NOT_READY_PAUSE_NS, 0;
        remote = receives->first->work.address, key = receives->first->work.key, access = IBV_ACCESS_LOCAL_WRITE;
    }
    bool overflows = sends && (work->length > receives->first->work.length || work->length > SLICE);
    if (overflows || !allows(far, key, remote, work->length, access)) {
        raise_event(peer, IBV_EVENT_QP_ACCESS_ERR);
        stop(peer);
        return fail(pair, sends ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_ACCESS_ERR), 0;
    }

    uint32_t left = work->length - job->moved, length = left < SLICE ? left : SLICE;
    uint64_t here = work->address + job->moved, there = remote + job->moved;
    if (!has_crossed(pair, length)) return 0;
    if (pair->late_address) store(far, pair->late_address, &pair->late_byte, 1);
    char *data = is_inline || job->is_fetched ? work->bytes : bytes;
    bool lags = far->wiring.lags && !reads && !sends && length;
    bool has_moved = (data != bytes || load(reads ? far : near, reads ? there : here, data, length)) &&
                     store(reads ? near : far, reads ? here : there, data, length - lags);
    pair->late_address = has_moved && lags ? there + length - 1 : 0;
    if (pair->late_address) pair->late_byte = data[length - 1];
    if (!has_moved) return time_out(pair), 0;
    job->moved += length, job->tries = 0;
    if (sends) {
        struct ibv_wc done = {.wr_id = receives->first->work.id, .opcode = IBV_WC_RECV, .byte_len = length,
                              .imm_data = work->immediate, .wc_flags = IBV_WC_WITH_IMM};
        report(peer, (struct entry){.completion = done, .receives = receives->made.object});
        drop_first(receives);
    }
    if (job->moved == work->length) finish(pair, IBV_WC_SUCCESS);
    return length + 4096;
}

// Gives each busy queue pair a turn. Returns how many milliseconds may pass before the next.
static int run_pairs(void) {
    int64_t now = now_ns(), next = INT64_MAX;
    uint32_t kept = 0;
    for (uint32_t at = 0; at < busy_count; at++) {
        struct object *pair = find(busy[at], CREATE_QP);
        if (!pair) continue;
        for (uint32_t moved = 0; moved < SLICE && pair->first && pair->resumes_at <= now;) moved += step(pair);
        pair->is_busy = pair->first;
        if (!pair->is_busy) continue;
        busy[kept++] = busy[at];
        if (pair->resumes_at < next) next = pair->resumes_at;
    }
    busy_count = kept;
    return next == INT64_MAX ? -1 : next <= now ? 0 : (int)((next - now) / 1000000 + 1);
}

static int open_in(struct client *client, const char *name, int number, int flags) {
    char path[64];
    snprintf(path, sizeof path, name, client->pid, number);
    return open(path, flags | O_CLOEXEC);
}

static void destroy(struct object *it) {
    while (it->first) drop_first(it);
    if (it->kind == OPEN_CHANNEL) close(it->descriptor);
    objects[it->handle] = NULL;
    free(it);
}

static uint32_t create(struct client *client, struct command *command) {
    if (!(handles & (handles - 1))) {
        objects = checked(reallocarray(objects, 2 * handles, sizeof *objects));
        busy = checked(reallocarray(busy, 2 * handles, sizeof *busy));
    }
    struct object *it = objects[handles] = checked(malloc(sizeof *it));
    *it = (struct object){.kind = command->verb, .handle = handles, .owner = client, .made = *command};
    if (it->kind == OPEN_CHANNEL)
        it->descriptor = open_in(client, "/proc/%d/fd/%d", command->open.descriptor, O_WRONLY | O_NONBLOCK);
    return handles++;
}

// Verbs lets a device serve a read before earlier ones, unless it is fenced. None passes a write.
static void overtake(struct object *pair, struct job *job) {
    struct object *peer = find(pair->path.remote, CREATE_QP);
    struct work *work = &job->work;
    if (!peer || !peer->owner->wiring.overtakes || work->flags & IBV_SEND_FENCE || work->length > MOST_INLINE) return;
    for (struct job *it = pair->first; it; it = it->next)
        if (it->work.opcode != IBV_WR_RDMA_READ) return;
    job->is_fetched = load(peer->owner, work->remote_address, work->bytes, work->length);
}

static void enqueue(struct object *queue, struct work *work) {
    struct job *job = checked(malloc(sizeof *job));
    *job = (struct job){.work = *work, .posted_at = now_ns()};
    *(queue->first ? &queue->last->next : &queue->first) = job;
    queue->last = job;
    if (queue->kind != CREATE_QP) return;
    overtake(queue, job);
    if (queue->state == IBV_QPS_ERR) finish(queue, IBV_WC_WR_FLUSH_ERR);
    else if (!queue->is_busy) queue->is_busy = true, busy[busy_count++] = queue->handle;
}

static uint32_t obey(struct client *client, struct command *command) {
    switch (command->verb) {
    case OPEN:
        client->wiring = command->open.wiring;
        client->memory = open_in(client, "/proc/%d/mem", 0, O_RDWR);
        client->events = open_in(client, "/proc/%d/fd/%d", command->open.descriptor, O_WRONLY | O_NONBLOCK);
        return client->memory >= 0 && client->events >= 0;
    case SET_CABLE:
        client->wiring.is_down = !command->number;
        return 1;
    case SET_PORT:
        client->wiring.is_down = !command->number;
        struct ibv_async_event event = {.element.port_num = 1};
        event.event_type = command->number ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
        notify(client->events, &event, sizeof event);
        return 1;
    case OPEN_CHANNEL: case REGISTER: case CREATE_CQ: case CREATE_SRQ: case CREATE_QP:
        return create(client, command);
    default:
        break;
    }
    struct object *it = command->handle && command->handle < handles ? objects[command->handle] : NULL;
    if (!it || it->owner != client) return 0;
    switch (command->verb) {
    case RESIZE_CQ:
        it->made.cq.ring = command->cq.ring, it->made.cq.depth = command->cq.depth;
        return it->produced;
    case MODIFY_QP:
        if (command->modify.state == IBV_QPS_ERR) stop(it);
        else it->state = command->modify.state, it->path = command->modify.path;
        break;
    case ARM_CQ:
        it->is_armed = true;
        if (it->produced != command->number) wake(it);
        break;
    case DESTROY:
        destroy(it);
        break;
    default:
        enqueue(it, &command->work);
    }
    return 1;
}

static void serve(struct client *client) {
    static struct command commands[MOST_COMMANDS];
    ssize_t length;
    while ((length = recv(client->socket, commands, sizeof commands, MSG_DONTWAIT)) > 0) {
        for (size_t at = 0; at < (size_t)length / sizeof *commands; at++) {
            uint32_t answer = obey(client, &commands[at]);
            if (commands[at].verb < POST_SEND) notify(client->socket, &answer, sizeof answer);
        }
    }
    if (length < 0 && errno == EAGAIN) return;
    for (uint32_t handle = 1; handle < handles; handle++)
        if (objects[handle] && objects[handle]->owner == client) destroy(objects[handle]);
    close(client->socket), close(client->memory), close(client->events);
    free(client);
}

static void watch(int set, int descriptor, void *what) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = what};
    if (epoll_ctl(set, EPOLL_CTL_ADD, descriptor, &event)) err(125, "epoll_ctl");
}

static void welcome(int set, int listener) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0 || getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length)) err(125, "accept");
    struct client *client = checked(malloc(sizeof *client));
    *client = (struct client){.socket = socket, .memory = -1, .events = -1, .pid = peer.pid};
    watch(set, socket, client);
}

int main(int count, char **words) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (count < 3 || strlen(words[1]) >= sizeof address.sun_path) errx(125, "usage: adapter SOCKET COMMAND [ARG...]");
    strcpy(address.sun_path, words[1]);
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), set = epoll_create1(EPOLL_CLOEXEC);
    if (bind(listener, (void *)&address, sizeof address) || chmod(words[1], 0666) || listen(listener, SOMAXCONN))
        err(125, "%s", words[1]);

    // As their ancestor, it may reach its clients' memory under Yama too.
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execvp(words[2], words + 2);
        err(127, "%s", words[2]);
    }
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    signal(SIGPIPE, SIG_IGN);
    watch(set, listener, &listener);
    watch(set, (int)syscall(SYS_pidfd_open, child, 0), &child);
    for (;;) {
        struct epoll_event events[64];
        int ready = epoll_wait(set, events, 64, run_pairs()), status;
        for (int at = 0; at < ready; at++) {
            if (events[at].data.ptr == &listener) welcome(set, listener);
            else if (events[at].data.ptr != &child) serve(events[at].data.ptr);
            else if (waitpid(child, &status, 0) == child)
                return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        }
    }
}
