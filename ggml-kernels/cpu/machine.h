/* What Linux and our control groups allow this process, as /sys and /proc tell it. */
#ifndef INFER_CPU_MACHINE_H
#define INFER_CPU_MACHINE_H

#include "cpu/system.h"

typedef struct machine {
    const char *root; /* the folder that holds sys/ and proc/ */
    processor_set allowed;
} machine;

/* As the calling thread sees it. */
machine infer_machine_here(void);

/* The threads that can run at once: one per allowed processor, within the CPU quota. */
int32_t infer_machine_max_threads(const machine *m);

/* Of those, one per physical core that is at least half as fast as the best. */
int32_t infer_machine_default_threads(const machine *m);

/* The machine's memory, or its container's if that is less; UINT64_MAX if neither is known. */
uint64_t infer_machine_total_bytes(const machine *m);

/* The memory that this process could fill without swapping or passing one of its limits. */
uint64_t infer_machine_free_bytes(const machine *m);

/* Lists the allowed processors of each NUMA node that has any, and returns how many nodes do; 0 if that is
 * unknown or above `capacity`. */
int32_t infer_machine_list_nodes(processor_set *nodes, int32_t capacity, const machine *m);

#endif
