/* What a look at this rank needs of Open MPI's objects. It runs on another thread, beside the rank's own,
 * so a name or a lock that is just changing may be shown either way. */
#include "window.h"

#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)

const void *awaited_transfer;

static window_t *windows;
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;

static void copy_name(char to[SPINWIRE_NAME], const char *name) { snprintf(to, SPINWIRE_NAME, "%.63s", name ? name : ""); }

/* Open MPI 4's ompi_group_get_proc_name searches its table of processes with no lock, and changes the group. */
static uint32_t job_rank(ompi_group_t *group, int member) {
    if (!OMPI_GROUP_IS_DENSE(group)) return member;
    ompi_proc_t *proc = __atomic_load_n(&group->grp_proc_pointers[member], __ATOMIC_ACQUIRE);
    return (ompi_proc_is_sentinel(proc) ? ompi_proc_sentinel_to_name((uintptr_t)proc) : proc->super.proc_name).vpid;
}

uint32_t describe_communicator(void *communicator, char name[SPINWIRE_NAME]) {
    ompi_communicator_t *comm = communicator;
    copy_name(name, comm->c_name);
    uint32_t leader = UINT32_MAX;
    ompi_group_t *groups[] = {comm->c_local_group, comm->c_remote_group};
    for (int i = 0; i < 2; i++)
        if (ompi_group_size(groups[i]) && job_rank(groups[i], 0) < leader) leader = job_rank(groups[i], 0);
    return leader;
}

void list_window(window_t *window, ompi_win_t *win) {
    pthread_mutex_lock(&listing);
    window->win = win;
    if ((window->older = windows)) windows->newer = window;
    windows = window;
    pthread_mutex_unlock(&listing);
}

void unlist_window(window_t *window) {
    if (!window->win) return;
    pthread_mutex_lock(&listing);
    *(window->newer ? &window->newer->older : &windows) = window->older;
    if (window->older) window->older->newer = window->newer;
    pthread_mutex_unlock(&listing);
}

void describe_windows(void *to, void (*tell)(void *to, const spinwire_window_t *)) {
    pthread_mutex_lock(&listing);
    for (window_t *window = windows; window; window = window->older) {
        spinwire_window_t it = {.comm = index_of(window->comm), .waits = PEEK(window->waits), .target = -1};
        copy_name(it.name, window->win->w_name);
        tell(to, &it);

        it.state = SPINWIRE_HELD;
        if (PEEK(window->hold_on_all) == SHARED) tell(to, &it);
        for (int rank = 0; rank < window->ranks && PEEK(window->locks); rank++) {
            hold_t hold = PEEK(window->targets[rank].hold);
            it.target = job_rank(window->comm->c_local_group, rank);
            it.is_exclusive = hold == EXCLUSIVE;
            if (hold == SHARED || hold == EXCLUSIVE) tell(to, &it);
        }

        hold_t wanted = PEEK(window->wanted);
        int rank = PEEK(window->wanted_rank);
        it.state = SPINWIRE_AWAITED;
        it.target = rank < 0 ? -1 : (int)job_rank(window->comm->c_local_group, rank);
        it.is_exclusive = wanted != SHARED;
        if (wanted != UNLOCKED) tell(to, &it);
    }
    pthread_mutex_unlock(&listing);
}
