/* A PMIx library whose fences time out, as Slurm's do when a host is late. */
#include <stdint.h>
#include <stdlib.h>

enum { UINT32 = 14, TIMEOUT = -24 };
struct value { uint16_t type; union { uint32_t number; void *room[3]; }; };

int PMIx_Init(void) { return 0; }
int PMIx_Put(void) { return 0; }
int PMIx_Commit(void) { return 0; }
int PMIx_Finalize(void) { return 0; }
const char *PMIx_Error_string(void) { return "TIMEOUT"; }

/* The job's size is all that is asked for before the first fence. */
int PMIx_Get(void *who, char *key, void *info, size_t count, struct value **value) {
    (void)who, (void)key, (void)info, (void)count;
    *value = malloc(sizeof **value);
    **value = (struct value){.type = UINT32, .number = 2};
    return 0;
}

int PMIx_Fence_nb(void *who, size_t ranks, void *info, size_t count, void (*ended)(int, void *), void *context) {
    (void)who, (void)ranks, (void)info, (void)count;
    ended(TIMEOUT, context);
    return 0;
}
