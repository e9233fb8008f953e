/* Joins the tap devices net0 and net1, and holds each packet for so many microseconds on its way.
 *
 * It stands in for netem, which a kernel may lack. It closes its output once both devices exist. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

/* With segmentation offload, a packet is up to 64 KiB after its virtio and Ethernet headers. */
enum { LONGEST_PACKET = 65 << 10, MOST_HELD = 4096, BURST = 4, NANOSECONDS = 1000000000 };

struct packet {
    STAILQ_ENTRY(packet) link;
    int64_t due;
    int destination;
    ssize_t length;
    char bytes[LONGEST_PACKET];
};

/* The packet that was freed last is used first, since it is still in the cache. */
static STAILQ_HEAD(, packet) held = STAILQ_HEAD_INITIALIZER(held), spare = STAILQ_HEAD_INITIALIZER(spare);

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NANOSECONDS + time.tv_nsec;
}

static struct pollfd make_device(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    strcpy(request.ifr_name, name);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) || ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4))
        err(1, "cannot make %s through /dev/net/tun", name);
    return (struct pollfd){.fd = device, .events = POLLIN};
}

/* Takes only a few, so that a busy sender does not hold up the packets that are due. */
static void take(int source, int destination, int64_t delay) {
    for (int i = 0; i < BURST; i++) {
        struct packet *packet = STAILQ_FIRST(&spare);
        if (!packet || (packet->length = read(source, packet->bytes, LONGEST_PACKET)) <= 0) return;
        STAILQ_REMOVE_HEAD(&spare, link);
        packet->due = now() + delay;
        packet->destination = destination;
        STAILQ_INSERT_TAIL(&held, packet, link);
    }
}

/* Returns how long it is until the next packet is due, or a second if none is held. */
static int64_t deliver(void) {
    struct packet *packet;
    while ((packet = STAILQ_FIRST(&held))) {
        int64_t early = packet->due - now();
        if (early > 0) return early;
        /* A device that is down drops the packet, as a network would. */
        (void)!write(packet->destination, packet->bytes, packet->length);
        STAILQ_REMOVE_HEAD(&held, link);
        STAILQ_INSERT_HEAD(&spare, packet, link);
    }
    return NANOSECONDS;
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: relay MICROSECONDS");
    static struct packet packets[MOST_HELD];
    for (int i = 0; i < MOST_HELD; i++) STAILQ_INSERT_TAIL(&spare, &packets[i], link);
    struct pollfd devices[] = {make_device("net0"), make_device("net1")};
    close(STDOUT_FILENO);
    prctl(PR_SET_TIMERSLACK, 1);
    for (int64_t delay = 1000 * atoll(argv[1]);;) {
        int64_t wait = deliver();
        ppoll(devices, STAILQ_EMPTY(&spare) ? 0 : 2, &(struct timespec){wait / NANOSECONDS, wait % NANOSECONDS}, NULL);
        take(devices[0].fd, devices[1].fd, delay);
        take(devices[1].fd, devices[0].fd, delay);
    }
}
