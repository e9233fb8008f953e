/* What the cases share. Each runs on every rank of MPI_COMM_WORLD, which has at least two. */
#include <mpi.h>
#include <stddef.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD

/* Sizes on both sides of the inject, eager and fragment limits. */
#define SIZES {0, 1, 8, 63, 257, 4096, 8193, 65537, 300001, LARGEST}
enum { LARGEST = (2 << 20) + 3 };

/* `next` and `previous` are the neighbours in a ring. */
extern int rank, ranks, next, previous;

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

void probe(void), matched_probe(void), cancel(void), synchronous(void), truncation(void);
void ordering(void), datatypes(void);
void fence(void), lock(void), atomics(void), windows(void), dynamic(void);
void collectives(void), communicators(void);
void threads(void), flood(void), computing(void), crowded(void), killed(void);
