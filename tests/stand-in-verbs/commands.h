// What the stand-in libibverbs and its adapter say to each other. Each open device has a socket, and
// each packet on it is an array of commands. Those before POST_SEND are answered with one number.
#pragma once

#include <infiniband/verbs.h>
#include <stdint.h>

#define MOST_INLINE 220
#define MOST_COMMANDS 32

enum verb {
    OPEN,
    SET_PORT,
    SET_CABLE,
    OPEN_CHANNEL,
    REGISTER,
    CREATE_CQ,
    RESIZE_CQ,
    CREATE_SRQ,
    CREATE_QP,
    MODIFY_QP,
    DESTROY,
    POST_SEND,
    POST_RECEIVE,
    ARM_CQ,
};

// How a device is wired. README.md describes the fields.
struct wiring {
    int fabric, hears, loses, reports_last, speed, overtakes, lags, is_down;
};

struct path {
    int is_global, is_ethernet, mtu, lid, remote_lid, partition;
    uint32_t remote, timeout, retries;
    union ibv_gid gid, remote_gid;
};

struct work {
    uint64_t id, address, remote_address;
    uint32_t opcode, flags, length, key, remote_key, immediate;
    // How many requests its queue has had, with this one.
    uint32_t position;
    char bytes[MOST_INLINE];
};

struct command {
    enum verb verb;
    uint32_t handle;
    // The library's object, which comes back in completions and events.
    void *object;
    union {
        struct {
            struct wiring wiring;
            int descriptor;
        } open;
        struct {
            uint64_t start, length;
            int access;
        } region;
        struct {
            uint64_t ring, consumed;
            uint32_t depth, channel;
        } cq;
        struct {
            uint32_t cq, srq;
        } qp;
        struct {
            enum ibv_qp_state state;
            struct path path;
        } modify;
        struct work work;
        uint32_t number;
    };
};

// The adapter writes these into the library's memory, the serial number last.
struct entry {
    struct ibv_wc completion;
    void *pair, *receives;
    uint32_t position, serial;
};
