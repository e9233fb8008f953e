/* A zeroed window of any kind on MPI_COMM_WORLD. */
#include "cases.h"

enum { CREATED, ALLOCATED, SHARED, DYNAMIC, FLAVORS };

typedef struct {
    MPI_Win win;
    unsigned char *memory;
    int flavor, unit;
    /* Each rank's first displacement, and its unit. */
    MPI_Aint (*parts)[2];
} window_t;

window_t open_window(int flavor, size_t bytes, int unit);
void close_window(window_t *window);
/* The displacement of a byte of a rank's memory. */
MPI_Aint at(const window_t *window, int target, size_t offset);
/* A shared window needs all ranks on one host. */
void in_each_flavor(void (*run)(int flavor));
