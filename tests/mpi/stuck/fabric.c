/* Two libfabric processes that disagree about a tag. One spins on its queue, and the other sleeps on it.
 * An argument names the variable in which each gets a rank, as from a launcher. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

#define OK(call) if (call) return fprintf(stderr, "%s failed\n", #call), 1

int main(int count, char **words) {
    static char data[1 << 20], names[2][64];
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int me = fork() == 0;
    alarm(60);
    if (count > 1) setenv(words[1], me ? "1" : "0", 1);

    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->ep_attr->type = FI_EP_RDM;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) || fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL) || fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &cq, NULL) || fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0) || fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(ep));
    OK(fi_getname(&ep->fid, names[me], &(size_t){64}));
    OK(write(ends[me], names[me], 64) != 64 || read(ends[me], names[!me], 64) != 64);
    OK(fi_av_insert(av, names, 2, NULL, 0, NULL) != 2);

    OK(me ? fi_trecv(ep, data, sizeof data, NULL, 0, 0x12340000, 0xff, NULL) : fi_tsend(ep, data, sizeof data, NULL, 1, 5, NULL));
    FILE *ready = fopen("pids", "a");
    fprintf(ready, "%d\n", getpid());
    fclose(ready);
    struct fi_cq_entry entry;
    while ((me ? fi_cq_sread(cq, &entry, 1, NULL, -1) : fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) continue;
    struct fi_cq_err_entry error = {0};
    OK(fi_cq_readerr(cq, &error, 0) != 1);
    printf("error: %s\n", fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
    return 1;
}
