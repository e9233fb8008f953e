/* Ranks of other jobs, which have the same numbers as ours. */
#include <string.h>

#include "cases.h"

static MPI_Comm start_children(char *role, int children, MPI_Comm parents) {
    MPI_Comm comm;
    MPI_Comm_spawn(program, (char *[]){"--spawned", role, NULL}, children, MPI_INFO_NULL, 0, parents, &comm,
                   MPI_ERRCODES_IGNORE);
    return comm;
}

static void meet(MPI_Comm between, int high) {
    MPI_Comm merged;
    greet_all(between);
    MPI_Intercomm_merge(between, high, &merged);
    greet_all(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&between);
}

/* Twice, so that the parents go on after their first children have left. */
void spawn(void) {
    meet(start_children("child", 2, WORLD), 0);
    meet(start_children("child", 1, WORLD), 0);
    greet_all(WORLD);
}

static void accept_one(MPI_Comm messenger, int to) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm client;
    MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Send(port, sizeof port, MPI_CHAR, to, 0, messenger);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &client);
    meet(client, 0);
    MPI_Close_port(port);
}

static void connect_to_port_from(int from) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm server;
    MPI_Recv(port, sizeof port, MPI_CHAR, from, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &server);
    meet(server, 1);
}

/* Rank 1 connects to rank 0, and then to a job that rank 0 started without it. */
void connect_accept(void) {
    if (rank == 0) {
        char port[MPI_MAX_PORT_NAME];
        accept_one(WORLD, 1);
        MPI_Comm server = start_children("server", 1, MPI_COMM_SELF);
        MPI_Recv(port, sizeof port, MPI_CHAR, 0, 0, server, MPI_STATUS_IGNORE);
        MPI_Send(port, sizeof port, MPI_CHAR, 1, 0, WORLD);
        MPI_Comm_disconnect(&server);
    } else if (rank == 1) {
        connect_to_port_from(0);
        connect_to_port_from(0);
    }
}

void spawned(MPI_Comm parent, const char *role) {
    CHECK(parent != MPI_COMM_NULL);
    if (!strcmp(role, "server")) {
        accept_one(parent, 0);
        MPI_Comm_disconnect(&parent);
    } else {
        greet_all(WORLD);
        meet(parent, 1);
    }
}
