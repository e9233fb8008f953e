/* What the cases share. Each runs on every rank of MPI_COMM_WORLD, which has at least two
 * unless the case only uses the ring. */
#include <mpi.h>
#include <stddef.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD

/* Open MPI 5 has sessions and partitioned requests, but calls itself MPI 3.1. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_MPI_4 1
#endif

/* Sizes on both sides of the inject, eager and fragment limits. */
#define SIZES {0, 1, 8, 63, 257, 4096, 8193, 65537, 300001, LARGEST}
enum { LARGEST = (2 << 20) + 3 };
enum { UNUSED_TAG = 999, GO = 998 };

/* `next` and `previous` are the neighbours in a ring. */
extern int rank, ranks, next, previous;
extern char *program;

_Noreturn void fail(const char *file, int line, const char *what);

/* Zeroed memory, and memory whose bytes depend on `seed` and their position. */
unsigned char *blank(size_t bytes);
unsigned char *pattern(size_t bytes, int seed);
void fill(unsigned char *data, size_t bytes, int seed);
int holds(const unsigned char *data, size_t bytes, int seed);

/* Blocking transfers of a pattern. The receive checks its length and bytes. */
void send_pattern(int to, int tag, int bytes, int seed);
void expect_pattern(int from, int tag, int bytes, int seed);
int describes(const MPI_Status *status, int source, int tag, int bytes);
int is_blank(const unsigned char *data, size_t bytes);
int class_of(int code);

/* An empty message tagged GO. It arrives after all that was sent to that rank before. */
void tell(int to), hear(int from);
/* No rank leaves before `next` has entered. */
void await_next(void);
/* The same outside MPI, through a file in the working folder. Waiting takes the flag down. */
void raise_flag(const char *name), await_flag(const char *name);

/* Cancels and waits. True if the cancel succeeded. */
int cancels(MPI_Request *request);
/* True if a probe of any source and tag finds nothing. */
int nothing_waits(MPI_Comm comm);

/* Each rank sends to every peer, and checks the sources that wildcards report. */
void greet_all(MPI_Comm comm);

/* Room for buffered sends. Detaching wipes it, so a message that had not left shows. */
void attach(int messages, size_t bytes), detach(void);

/* The calls of each send mode. */
enum { STANDARD, SYNCHRONOUS, BUFFERED, READY, MODES };
extern const struct mode {
    int (*send)(const void *, int, MPI_Datatype, int, int, MPI_Comm);
    int (*isend)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
    int (*init)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
} modes[MODES];

/* A type for the even bytes of twice as many, and a pattern in them. The odd ones stay zero. */
MPI_Datatype even_bytes(int bytes);
void fill_even(unsigned char *data, size_t bytes, int seed);
int holds_even(const unsigned char *data, size_t bytes, int seed);

void probe(void), matched_probe(void), cancel(void), synchronous(void), truncation(void);
void ordering(void), datatypes(void), huge(void);
void send_modes(void), replace(void), buffer_detach(void), buffer_overflow(void), buffer_reuse(void);
void persistent(void), persistent_buffered(void), start_all(void), inactive(void), partitioned(void);
void null_peer(void), error_in_status(void), mixed_requests(void), get_status(void), freed_requests(void);
void buffer_short(void), failure_forgotten(void);
void claimed_gaps(void), claimed_synchronous(void);
void layouts(void), mixed_elements(void), short_messages(void), truncated_layouts(void), empty_types(void);
void freed_types(void);
void tags(void), wildcard_collectives(void), many_communicators(void), stale(void);
void freed_communicator(void), sources(void), shared_host(void), probed_stream(void);
void fence(void), lock(void), atomics(void), windows(void), dynamic(void);
void window_layouts(void), window_post_and_start(void), window_requests(void), window_locks(void);
void window_passive(void), window_threads(void), window_arithmetic(void), window_contention(void);
void many_windows(void), many_regions(void), window_errors(void), window_lives(void), window_flood(void);
void window_nested_locks(void), window_loose_ends(void), windows_at_exit(void), dead_target(void);
void collectives(void), communicators(void);
void collective_forms(void), empty_collectives(void), reduction_types(void), open_collectives(void);
void untouched_arguments(void), failure_freed(void);
void thread_collectives(void), dead_in_collective(void);
void threads(void), thread_probes(void), thread_requests(void), thread_cancels(void);
void sessions(void), sessions_twice(void), sessions_left(void);
void spawn(void), connect_accept(void), spawned(MPI_Comm parent, const char *role);
void freed_at_exit(void), buffered_at_exit(void), pending_at_exit(void);
void unsend_first(void), unsend(void), unsend_away(void), unsend_matched(void), unsend_race(void);
void unsend_threads(void), unsend_freed(void);
void flood(void), flood_memory(void), flood_late_tag(void), flood_third_rank(void), flood_mutual(void);
void flood_offered(void), spread(void);
void computing(void), computing_root(void), computing_burst(void), computing_large(void), crowded(void);
void long_wait(void), pollers(void);
void killed(void), dead_peer(void), dead_stranger(void);
void broken_links(void);

/* Runs `body` in THREADS threads at once, and gives each its number. */
enum { THREADS = 4 };
void in_threads(void (*body)(int));
