/* MPI without MPI_Init and MPI_COMM_WORLD. */
#include "cases.h"

#ifdef HAS_MPI_4
static MPI_Session open_session(MPI_Group *world) {
    MPI_Session session;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", "MPI_THREAD_MULTIPLE");
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Info_free(&info);
    MPI_Group_from_session_pset(session, "mpi://WORLD", world);
    MPI_Group_rank(*world, &rank);
    MPI_Group_size(*world, &ranks);
    return session;
}

static MPI_Comm join(MPI_Group group, const char *name) {
    MPI_Comm comm;
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    return comm;
}

static MPI_Comm comms[THREADS];
static void greet_on_own(int thread) { greet_all(comms[thread]); }

/* Each rank first makes another number of communicators, so that their local numbers differ. */
void sessions(void) {
    MPI_Group world, self, sides[2];
    MPI_Session session = open_session(&world);
    MPI_Comm private[16], between;
    CHECK(2 * ranks <= COUNT(private));
    MPI_Group_from_session_pset(session, "mpi://SELF", &self);
    private[0] = join(self, (const char[]){'a' + rank, 0});
    for (int i = 1; i <= 2 * rank; i++) MPI_Comm_dup(private[0], &private[i]);

    comms[0] = join(world, "first");
    comms[1] = join(world, "second");
    /* The first messages on both are sent before either is received. */
    int values[2] = {10, 11}, value;
    MPI_Request requests[2];
    for (int i = 0; i < 2; i++) MPI_Isend(&values[i], 1, MPI_INT, (rank + 1) % ranks, 0, comms[i], &requests[i]);
    for (int i = 1; i >= 0; i--) {
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], MPI_STATUS_IGNORE);
        CHECK(value == values[i]);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(comms[0]);
    MPI_Comm_dup(comms[0], &comms[2]);
    MPI_Comm_split(comms[1], 0, -rank, &comms[3]);
    in_threads(greet_on_own);

    MPI_Group_incl(world, 1, (int[]){0}, &sides[0]);
    MPI_Group_excl(world, 1, (int[]){0}, &sides[1]);
    MPI_Intercomm_create_from_groups(sides[rank > 0], 0, sides[rank == 0], 0, "between", MPI_INFO_NULL,
                                     MPI_ERRORS_ARE_FATAL, &between);
    greet_all(between);
    MPI_Barrier(comms[0]);

    MPI_Comm_free(&between);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&comms[i]);
    for (int i = 0; i <= 2 * rank; i++) {
        CHECK(nothing_waits(private[i]));
        MPI_Comm_free(&private[i]);
    }
    MPI_Group groups[] = {world, self, sides[0], sides[1]};
    for (int i = 0; i < COUNT(groups); i++) MPI_Group_free(&groups[i]);
    MPI_Session_finalize(&session);
}

/* The library ends and starts again, and one rank may do so before another has ended. */
void sessions_twice(void) {
    for (int round = 0; round < 2; round++) {
        MPI_Group world;
        MPI_Session session = open_session(&world);
        MPI_Comm comm = join(world, round ? "again" : "once");
        greet_all(comm);
        MPI_Comm_free(&comm);
        MPI_Group_free(&world);
        MPI_Session_finalize(&session);
    }
}

/* Sessions end with no barrier. A rank that has finalized is not dead, and matches nothing more. */
void sessions_left(void) {
    MPI_Group world;
    MPI_Session session = open_session(&world);
    MPI_Comm comm = join(world, "left");
    if (rank == 0) {
        int value = 1, found;
        MPI_Request request;
        await_flag("finalized");
        for (double end = MPI_Wtime() + 0.2; MPI_Wtime() < end; CHECK(!found))
            MPI_Iprobe(1, 0, comm, &found, MPI_STATUS_IGNORE);
        CHECK(nothing_waits(comm));
        MPI_Irecv(&value, 1, MPI_INT, 1, 0, comm, &request);
        CHECK(cancels(&request));
        MPI_Isend(&value, 1, MPI_INT, 1, 0, comm, &request);
        CHECK(cancels(&request));
    }
    MPI_Comm_free(&comm);
    MPI_Group_free(&world);
    MPI_Session_finalize(&session);
    if (rank == 1) raise_flag("finalized");
}
#endif
