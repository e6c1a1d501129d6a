/* The threads of one step. They stay in one parallel region, whose phases end at barriers. */
#ifndef INFER_CPU_TEAM_H
#define INFER_CPU_TEAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct team team;

size_t infer_team_bytes(int32_t max_threads);

/* Sets a team up in memory aligned to a cache line, before its threads start. Threads that outnumber the
 * processors wait without spinning. */
team *infer_team_reset(void *memory, int32_t max_threads, bool shares_processors);

/* One thread's view. Start from {team, thread, n_threads}. */
typedef struct team_member {
    team *team;
    int32_t thread, n_threads;
    uint32_t phase;
    int32_t n_emptied; /* shares of this phase's items that the thread has seen run out */
} team_member;

/* Ends the phase: returns once every thread has come, with all their writes visible. */
void infer_team_barrier(team_member *self);

/* Hands out each of the phase's `n_items` to exactly one thread; all threads must ask until it returns false.
 * A thread first walks its own contiguous share, which keeps its memory streams long, then helps its
 * neighbours. A phase has one set of items. */
bool infer_team_next(team_member *self, int64_t *item, int64_t n_items);

#endif
