// A libibverbs for tests. It checks calls as a driver would, and passes the work to the adapter.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "commands.h"

#undef ibv_query_port
#undef ibv_reg_mr

#define MOST_DEVICES 16
#define MOST_VALUES 8
#define PAGE 4096
// What mlx5 pins for each place in a send queue, with the longest inline data.
#define REQUEST_BYTES 256
#define TRACE(...) ((void)(getenv("STAND_IN_VERBS_TRACE") && fprintf(stderr, "stand-in: " __VA_ARGS__)))

struct device {
    struct ibv_device public;
    int index;
    // Its part of STAND_IN_VERBS_DEVICES.
    char options[256];
};

struct context {
    struct ibv_context public;
    struct device device;
    struct context *next;
    int events_in;
};

// Events and completions may name a queue after its end, so queues are marked and never freed.
struct cq {
    struct ibv_cq public;
    struct entry *ring;
    uint32_t consumed;
    bool is_gone;
};

struct srq {
    struct ibv_srq public;
    uint32_t depth;
    atomic_uint posted;
};

struct qp {
    struct ibv_qp public;
    struct path path;
    uint32_t depth, posted;
    atomic_uint finished;
    bool is_gone;
};

struct channel {
    struct ibv_comp_channel public;
    uint32_t handle;
};

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static struct context *contexts;
static atomic_bool is_down[MOST_DEVICES], is_cut[MOST_DEVICES];
static atomic_llong pinned, posted_bytes[MOST_DEVICES][2];

static void *refuse(int error) { return errno = error, NULL; }
static struct device *device_of(struct ibv_context *context) { return &((struct context *)context)->device; }

// The values of `name=A+B`, or else of `otherwise`. Returns their number.
static int values(const struct device *device, const char *name, const char *otherwise, char into[][48]) {
    char key[32];
    int count = 0, length = snprintf(key, sizeof key, ",%s=", name);
    const char *found = strstr(device->options, key), *text = found ? found + length : otherwise;
    for (; count < MOST_VALUES && sscanf(text, "%47[^+,]%n", into[count], &length) == 1; count++)
        text += length + (text[length] == '+');
    return count;
}

static int option(const struct device *device, const char *name, int otherwise) {
    char found[MOST_VALUES][48];
    return values(device, name, "", found) ? (int)strtol(found[0], NULL, 0) : otherwise;
}

static bool is_ethernet(const struct device *device) { return !option(device, "infiniband", 0); }

// Charges memory to `ulimit -l`, as the kernel does.
static bool pin(long long bytes) {
    struct rlimit limit;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2] = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    syscall(SYS_capget, &header, sets);
    if ((rlim_t)(pinned += bytes) <= limit.rlim_cur || sets[0].effective & 1 << CAP_IPC_LOCK) return true;
    pinned -= bytes;
    errno = ENOMEM;
    return false;
}

static void tell(struct ibv_context *context, const struct command *commands, size_t count) {
    while (send(context->cmd_fd, commands, count * sizeof *commands, MSG_NOSIGNAL) < 0 && errno == EINTR) {}
}

static uint32_t ask(struct ibv_context *context, struct command command) {
    uint32_t answer = 0;
    pthread_mutex_lock(&context->mutex);
    tell(context, &command, 1);
    while (recv(context->cmd_fd, &answer, sizeof answer, 0) < 0 && errno == EINTR) {}
    pthread_mutex_unlock(&context->mutex);
    return answer;
}

static void destroy(struct ibv_context *context, uint32_t handle, long long bytes) {
    ask(context, (struct command){.verb = DESTROY, .handle = handle});
    pinned -= bytes;
}

// The data path.

static int poll_cq(struct ibv_cq *public, int room, struct ibv_wc *into) {
    struct cq *cq = (struct cq *)public;
    int found = 0;
    while (found < room) {
        struct entry *entry = &cq->ring[cq->consumed % (uint32_t)public->cqe];
        if (__atomic_load_n(&entry->serial, __ATOMIC_ACQUIRE) != cq->consumed + 1) break;
        struct qp *pair = entry->pair;
        if (entry->receives) ((struct srq *)entry->receives)->posted--;
        else pair->finished = entry->position;
        // Drivers discard the completions of a queue pair that is destroyed.
        if (!pair->is_gone) into[found++] = entry->completion;
        __atomic_store_n(&cq->consumed, cq->consumed + 1, __ATOMIC_RELEASE);
    }
    return found;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited) {
    (void)solicited;
    tell(cq->context, &(struct command){.verb = ARM_CQ, .handle = cq->handle, .number = ((struct cq *)cq)->consumed}, 1);
    return 0;
}

static struct work work_of(uint64_t id, const struct ibv_sge *list, int count) {
    struct ibv_sge segment = count ? *list : (struct ibv_sge){0};
    return (struct work){.id = id, .address = segment.addr, .length = segment.length, .key = segment.lkey};
}

static int post_send(struct ibv_qp *public, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    struct qp *pair = (struct qp *)public;
    struct command commands[MOST_COMMANDS];
    size_t count = 0;
    int error = 0;
    for (; request; request = request->next) {
        struct work work = work_of(request->wr_id, request->sg_list, request->num_sge);
        bool is_inline = request->send_flags & IBV_SEND_INLINE;
        if (public->state < IBV_QPS_RTS || (is_inline && work.length > MOST_INLINE)) error = EINVAL;
        if (pair->posted - pair->finished >= pair->depth) error = ENOMEM;
        if (error) break;
        work.opcode = request->opcode, work.flags = request->send_flags, work.immediate = request->imm_data;
        work.remote_address = request->wr.rdma.remote_addr, work.remote_key = request->wr.rdma.rkey;
        work.position = ++pair->posted;
        posted_bytes[device_of(public->context)->index][work.opcode == IBV_WR_SEND_WITH_IMM] += work.length;
        if (work.flags & IBV_SEND_FENCE) TRACE("fence length=%u\n", work.length);
        if (is_inline && work.length) memcpy(work.bytes, (void *)work.address, work.length);
        commands[count++] = (struct command){.verb = POST_SEND, .handle = public->handle, .work = work};
        if (count == MOST_COMMANDS) tell(public->context, commands, count), count = 0;
    }
    if (count) tell(public->context, commands, count);
    *bad = request;
    return error;
}

static int post_srq_recv(struct ibv_srq *public, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    struct srq *queue = (struct srq *)public;
    struct command commands[MOST_COMMANDS];
    size_t count = 0;
    for (; request && queue->posted < queue->depth; request = request->next, queue->posted++) {
        struct work work = work_of(request->wr_id, request->sg_list, request->num_sge);
        commands[count++] = (struct command){.verb = POST_RECEIVE, .handle = public->handle, .work = work};
        if (count == MOST_COMMANDS) tell(public->context, commands, count), count = 0;
    }
    if (count) tell(public->context, commands, count);
    *bad = request;
    return request ? ENOMEM : 0;
}

// Devices.

struct ibv_device **ibv_get_device_list(int *count) {
    const char *text = getenv("STAND_IN_VERBS_DEVICES") ?: "standin0";
    struct ibv_device **list = calloc(1, (MOST_DEVICES + 1) * (sizeof *list + sizeof(struct device)));
    if (!list) return NULL;
    struct device *device = (struct device *)(list + MOST_DEVICES + 1);
    int length;
    for (*count = 0; *count < MOST_DEVICES && sscanf(text, "%255s%n", device->options, &length) == 1; device++) {
        text += length;
        sscanf(device->options, "%63[^,]", device->public.name);
        snprintf(device->public.ibdev_path, IBV_SYSFS_PATH_MAX, "%s/node%d", getenv("STAND_IN_VERBS"),
                 option(device, "node", 0));
        device->public.transport_type = IBV_TRANSPORT_IB;
        list[device->index = (*count)++] = &device->public;
    }
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct context *context = calloc(1, sizeof *context);
    *context = (struct context){.device = *(struct device *)device, .events_in = ends[1]};
    context->public = (struct ibv_context){
        .device = &context->device.public, .cmd_fd = -1, .async_fd = ends[0], .mutex = PTHREAD_MUTEX_INITIALIZER,
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_srq_recv = post_srq_recv},
    };
    pthread_mutex_lock(&contexts_lock);
    context->next = contexts, contexts = context;
    pthread_mutex_unlock(&contexts_lock);
    return &context->public;
}

int ibv_close_device(struct ibv_context *public) {
    struct context *context = (struct context *)public, **link = &contexts;
    pthread_mutex_lock(&contexts_lock);
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    pthread_mutex_unlock(&contexts_lock);
    close(public->cmd_fd), close(public->async_fd), close(context->events_in);
    free(context);
    return 0;
}

static void rewire(int index, enum verb verb, bool works) {
    pthread_mutex_lock(&contexts_lock);
    for (struct context *it = contexts; it; it = it->next)
        if (it->device.index == index && it->public.cmd_fd >= 0)
            ask(&it->public, (struct command){.verb = verb, .number = works});
    pthread_mutex_unlock(&contexts_lock);
}

// For tests: takes the port of this process's device with that index down, or brings it up.
void stand_in_set_port(int index, bool is_up) {
    is_down[index] = !is_up;
    rewire(index, SET_PORT, is_up);
}

// For tests: has that port lose every packet while it stays active, or work again.
void stand_in_set_cable(int index, bool is_whole) {
    is_cut[index] = !is_whole;
    rewire(index, SET_CABLE, is_whole);
}

// For tests: how many bytes this process has posted on that port, in sends or else in reads and writes.
long long stand_in_posted(int index, bool in_sends) { return posted_bytes[index][in_sends]; }

// For tests: how many bytes this process has pinned.
long long stand_in_pinned(void) { return pinned; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *into) {
    struct device *device = device_of(context);
    *into = (struct ibv_device_attr){
        .phys_port_cnt = 1, .max_srq = 1 << 16, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .max_qp_wr = 1 << 15,
        .max_srq_wr = option(device, "receives", 32767), .max_cqe = option(device, "completions", (1 << 22) - 1),
    };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *into) {
    // Four lanes of each speed, in the order of its bit.
    static const int rates[] = {10, 20, 40, 40, 56, 100, 200, 400};
    struct device *device = device_of(context);
    int speed = 0;
    while (speed < 7 && rates[speed] < option(device, "rate", 100)) speed++;
    struct ibv_port_attr state = {
        .state = is_down[device->index] ? IBV_PORT_DOWN : IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096,
        .max_msg_sz = 1 << 30, .gid_tbl_len = 2 * MOST_VALUES + 2, .pkey_tbl_len = MOST_VALUES, .active_width = 2,
        .active_speed = (uint8_t)(1 << speed), .lid = (uint16_t)(is_ethernet(device) ? 0 : device->index + 1),
        .flags = option(device, "needs_grh", 0) ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memcpy(into, &state, offsetof(struct ibv_port_attr, port_cap_flags2));
    return port == 1 ? 0 : EINVAL;
}

// On Ethernet each address has an entry for both versions of RoCE, and the link-local one is first.
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *into, size_t room, uint32_t flags,
                             size_t size) {
    (void)room, (void)flags, (void)size;
    struct device *device = device_of(context);
    char addresses[MOST_VALUES][48];
    uint32_t count = is_ethernet(device) ? 2 + 2 * (uint32_t)values(device, "ip", "192.0.2.1", addresses) : 1;
    for (uint32_t at = 0; at < count; at++) {
        into[at] = (struct ibv_gid_entry){.gid_index = at, .port_num = 1};
        into[at].gid_type = count == 1 ? IBV_GID_TYPE_IB : at % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
        uint8_t *raw = into[at].gid.raw;
        if (at < 2) raw[0] = 0xfe, raw[1] = 0x80, raw[15] = (uint8_t)(device->index + 1);
        else raw[10] = raw[11] = 0xff, inet_pton(AF_INET, addresses[at / 2 - 1], raw + 12);
    }
    return count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *into) {
    (void)port;
    char keys[MOST_VALUES][48];
    *into = index < values(device_of(context), "pkeys", "0xffff", keys) ? htons((uint16_t)strtol(keys[index], NULL, 0)) : 0;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    while (read(context->async_fd, event, sizeof *event) == sizeof *event) {
        enum ibv_event_type type = event->event_type;
        bool is_about_pair = type == IBV_EVENT_QP_LAST_WQE_REACHED || type == IBV_EVENT_QP_ACCESS_ERR;
        if (is_about_pair && ((struct qp *)event->element.qp)->is_gone) continue;
        if (type != IBV_EVENT_CQ_ERR || !((struct cq *)event->element.cq)->is_gone) return 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { (void)event; }

// A device that is only looked at never calls the adapter.
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct device *device = device_of(context);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/adapter.socket", getenv("STAND_IN_VERBS"));
    context->cmd_fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (context->cmd_fd < 0 || connect(context->cmd_fd, (void *)&address, sizeof address)) return NULL;
    struct wiring wiring = {
        .fabric = option(device, "fabric", 0), .hears = option(device, "hears", INT_MAX),
        .loses = option(device, "loses", 0), .reports_last = option(device, "reports_last", 1),
        .speed = option(device, "speed", 0), .overtakes = option(device, "overtakes", 0),
        .lags = option(device, "lags", 0), .is_down = is_cut[device->index],
    };
    if (!ask(context, (struct command){.verb = OPEN, .open = {wiring, context->async_fd}})) return refuse(EACCES);
    struct ibv_pd *domain = calloc(1, sizeof *domain);
    domain->context = context;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) { return free(domain), 0; }

// Memory.

static size_t whole_pages(void *start, size_t length) { return ((uintptr_t)start % PAGE + length + PAGE - 1) / PAGE * PAGE; }

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access) {
    bool writes = access & IBV_ACCESS_LOCAL_WRITE;
    size_t pages = whole_pages(start, length);
    TRACE("reg_mr length=%zu relaxed=%d\n", length, !!(access & IBV_ACCESS_RELAXED_ORDERING));
    if (length == 0 || (access & IBV_ACCESS_REMOTE_WRITE && !writes)) return refuse(EINVAL);
    if (!pin((long long)pages)) return NULL;
    if (option(device_of(domain->context), "populates", 1) &&
        madvise((char *)start - (uintptr_t)start % PAGE, pages, writes ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) {
        pinned -= (long long)pages;
        return refuse(EFAULT);
    }
    struct ibv_mr *region = calloc(1, sizeof *region);
    uint32_t key = ask(domain->context, (struct command){.verb = REGISTER, .region = {(uintptr_t)start, length, access}});
    *region = (struct ibv_mr){.context = domain->context, .addr = start, .length = length, .lkey = key, .rkey = key};
    return region;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    TRACE("dereg_mr length=%zu\n", region->length);
    destroy(region->context, region->lkey, (long long)whole_pages(region->addr, region->length));
    return free(region), 0;
}

// Queues.

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct channel *channel = calloc(1, sizeof *channel);
    channel->public = (struct ibv_comp_channel){.context = context, .fd = ends[0]};
    channel->handle = ask(context, (struct command){.verb = OPEN_CHANNEL, .open.descriptor = ends[0]});
    close(ends[1]);
    return &channel->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    destroy(channel->context, ((struct channel *)channel)->handle, 0);
    close(channel->fd);
    return free(channel), 0;
}

static long long ring_bytes(int depth) { return depth * (long long)sizeof(struct entry); }

static struct entry *new_ring(int depth) {
    if (!pin(ring_bytes(depth))) return NULL;
    return mmap(NULL, (size_t)ring_bytes(depth), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user, struct ibv_comp_channel *channel,
                             int vector) {
    (void)user, (void)vector;
    struct entry *ring = new_ring(depth);
    if (!ring) return NULL;
    struct cq *cq = calloc(1, sizeof *cq);
    *cq = (struct cq){.public = {.context = context, .cqe = depth}, .ring = ring};
    struct command command = {.verb = CREATE_CQ, .object = cq};
    command.cq.ring = (uintptr_t)ring, command.cq.consumed = (uintptr_t)&cq->consumed;
    command.cq.depth = (uint32_t)depth, command.cq.channel = ((struct channel *)channel)->handle;
    cq->public.handle = ask(context, command);
    return &cq->public;
}

int ibv_resize_cq(struct ibv_cq *public, int depth) {
    struct cq *cq = (struct cq *)public;
    TRACE("resize_cq depth=%d\n", depth);
    if (!option(device_of(public->context), "resizes", 1)) return EOPNOTSUPP;
    struct entry *ring = new_ring(depth);
    if (!ring) return ENOMEM;
    struct command command = {.verb = RESIZE_CQ, .handle = public->handle};
    command.cq.ring = (uintptr_t)ring, command.cq.depth = (uint32_t)depth;
    uint32_t produced = ask(public->context, command);
    for (uint32_t at = cq->consumed; at != produced; at++) ring[at % (uint32_t)depth] = cq->ring[at % (uint32_t)public->cqe];
    munmap(cq->ring, (size_t)ring_bytes(public->cqe));
    pinned -= ring_bytes(public->cqe);
    cq->ring = ring, public->cqe = depth;
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *public) {
    struct cq *cq = (struct cq *)public;
    destroy(public->context, public->handle, ring_bytes(public->cqe));
    cq->is_gone = true;
    return munmap(cq->ring, (size_t)ring_bytes(public->cqe));
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    *user = NULL;
    return read(channel->fd, cq, sizeof *cq) == sizeof *cq ? 0 : -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { (void)cq, (void)count; }

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted) {
    struct srq *queue = calloc(1, sizeof *queue);
    queue->public = (struct ibv_srq){.context = domain->context, .srq_context = wanted->srq_context};
    queue->public.handle = ask(domain->context, (struct command){.verb = CREATE_SRQ, .object = queue});
    queue->depth = wanted->attr.max_wr;
    return &queue->public;
}

int ibv_destroy_srq(struct ibv_srq *queue) { return destroy(queue->context, queue->handle, 0), 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    if (wanted->cap.max_inline_data > MOST_INLINE) return refuse(EINVAL);
    if (!pin(wanted->cap.max_send_wr * REQUEST_BYTES)) return NULL;
    TRACE("create_qp device=%s\n", domain->context->device->name);
    struct qp *pair = calloc(1, sizeof *pair);
    struct command command = {.verb = CREATE_QP, .object = pair, .qp = {wanted->send_cq->handle, wanted->srq->handle}};
    uint32_t number = ask(domain->context, command);
    pair->public = (struct ibv_qp){.context = domain->context, .send_cq = wanted->send_cq, .handle = number, .qp_num = number};
    pair->depth = wanted->cap.max_send_wr;
    return &pair->public;
}

static int route(struct qp *pair, struct ibv_qp_attr *wanted) {
    struct device *device = device_of(pair->public.context);
    struct ibv_ah_attr *to = &wanted->ah_attr;
    struct ibv_gid_entry gids[2 * MOST_VALUES + 2];
    ssize_t count = _ibv_query_gid_table(pair->public.context, gids, 0, 0, 0);
    TRACE("route device=%s gid=%d global=%d level=%d class=%d pkey=%#x\n", device->public.name, to->grh.sgid_index,
          to->is_global, to->sl, to->grh.traffic_class, pair->path.partition);
    bool needs_grh = is_ethernet(device) || option(device, "needs_grh", 0);
    if ((needs_grh && !to->is_global) || to->grh.sgid_index >= count || to->sl > 15) return EINVAL;
    // The kernel finds a neighbour's Ethernet address inside this call.
    int resolving_ms = option(device, "resolves_ms", 0);
    if (resolving_ms) usleep(1000 * (unsigned)resolving_ms);
    pair->path = (struct path){
        .is_global = to->is_global, .is_ethernet = is_ethernet(device), .mtu = 128 << wanted->path_mtu,
        .lid = device->index + 1, .remote_lid = to->dlid, .partition = pair->path.partition,
        .remote = wanted->dest_qp_num, .gid = gids[to->grh.sgid_index].gid, .remote_gid = to->grh.dgid,
    };
    return 0;
}

int ibv_modify_qp(struct ibv_qp *public, struct ibv_qp_attr *wanted, int mask) {
    (void)mask;
    struct qp *pair = (struct qp *)public;
    enum ibv_qp_state state = wanted->qp_state;
    if (state != IBV_QPS_ERR && state != public->state + 1) return EINVAL;
    if (state == IBV_QPS_INIT) {
        __be16 key;
        ibv_query_pkey(public->context, 1, wanted->pkey_index, &key);
        pair->path.partition = ntohs(key);
    } else if (state == IBV_QPS_RTR && route(pair, wanted)) {
        return EINVAL;
    } else if (state == IBV_QPS_RTS) {
        TRACE("start timeout=%d\n", wanted->timeout);
        pair->path.timeout = wanted->timeout, pair->path.retries = wanted->retry_cnt;
    }
    public->state = state;
    if (state >= IBV_QPS_RTS)
        ask(public->context, (struct command){.verb = MODIFY_QP, .handle = public->handle, .modify = {state, pair->path}});
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *public) {
    struct qp *pair = (struct qp *)public;
    destroy(public->context, public->handle, pair->depth * REQUEST_BYTES);
    pair->is_gone = true;
    return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_WR_FLUSH_ERR: return "Work Request Flushed Error";
    case IBV_WC_RETRY_EXC_ERR: return "transport retry counter exceeded";
    case IBV_WC_REM_ACCESS_ERR: return "remote access error";
    case IBV_WC_LOC_PROT_ERR: return "local protection error";
    default: return "remote invalid request error";
    }
}
