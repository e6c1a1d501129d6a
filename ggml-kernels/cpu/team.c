#include "cpu/team.h"

#include <stdalign.h>
#include <string.h>

#include "cpu/system.h"

enum {
    CACHE_LINE = 64,
    /* A waiter spins through the usual gaps between threads, about 100 µs, and then sleeps. Yielding instead
     * would hand a whole time slice to any other busy program, at every barrier. */
    N_SPINS = 4096,
    MAX_SHARES_VISITED = 8 /* bounds the cache misses at the end of a phase on large machines */
};

typedef struct share {
    alignas(CACHE_LINE) _Atomic int64_t n_taken[2]; /* by the parity of the phase */
} share;

struct team {
    alignas(CACHE_LINE) atomic_int n_arrived;
    alignas(CACHE_LINE) atomic_uint phase;
    atomic_int n_sleeping;
    int n_spins;
    share shares[];
};

size_t infer_team_bytes(int32_t max_threads) {
    return sizeof(team) + (size_t)max_threads * sizeof(share);
}

team *infer_team_reset(void *memory, int32_t max_threads, bool shares_processors) {
    team *t = memset(memory, 0, infer_team_bytes(max_threads));
    t->n_spins = shares_processors ? 0 : N_SPINS;
    return t;
}

static void wait_for_next_phase(team *t, unsigned phase) {
    for (int n_spins = t->n_spins; atomic_load_explicit(&t->phase, memory_order_acquire) == phase;) {
        if (n_spins-- > 0) {
            cpu_relax();
            continue;
        }
        atomic_fetch_add(&t->n_sleeping, 1);
        infer_cpu_sleep_on(&t->phase, phase);
        atomic_fetch_sub(&t->n_sleeping, 1);
    }
}

void infer_team_barrier(team_member *self) {
    team *t = self->team;
    unsigned phase = self->phase++;
    self->n_emptied = 0;
    /* The next phase's counter was last used in the previous one, which everyone has left. */
    atomic_store_explicit(&t->shares[self->thread].n_taken[self->phase % 2], 0, memory_order_relaxed);

    if (atomic_fetch_add(&t->n_arrived, 1) + 1 < self->n_threads) {
        wait_for_next_phase(t, phase);
        return;
    }
    atomic_store_explicit(&t->n_arrived, 0, memory_order_relaxed);
    atomic_store(&t->phase, self->phase);
    if (atomic_load(&t->n_sleeping) > 0)
        infer_cpu_wake_all(&t->phase);
}

bool infer_team_next(team_member *self, int64_t *item, int64_t n_items) {
    for (; self->n_emptied < self->n_threads && self->n_emptied < MAX_SHARES_VISITED; self->n_emptied++) {
        int32_t owner = (self->thread + self->n_emptied) % self->n_threads;
        _Atomic int64_t *n_taken = &self->team->shares[owner].n_taken[self->phase % 2];
        *item =
            n_items * owner / self->n_threads + atomic_fetch_add_explicit(n_taken, 1, memory_order_relaxed);
        if (*item < n_items * (owner + 1) / self->n_threads)
            return true;
    }
    return false;
}
