/* The check at start-up: a few small programs, on two backends. It catches a faulty compiler, driver,
 * hypervisor or kernel before it garbles a reply. */
#ifndef INFER_SELF_CHECK_H
#define INFER_SELF_CHECK_H

#include "backend.h"

typedef enum problem_kind {
    PROBLEM_PRODUCTS,   /* one for each type, with its extreme codes; at 16 bits, after a norm and before SiLU
                         */
    PROBLEM_EXPERTS,    /* of the first type */
    PROBLEM_MASKED_MLP, /* of the first type. Half of its neurons are quiet, in two of three rows */
    PROBLEM_ATTENTION,
    PROBLEM_LAYER /* of a transformer, in the first type: a chain in which each op waits for the one before */
} problem_kind;

/* What a PROBLEM_ATTENTION may have. */
enum {
    WITH_SCORE_STEPS = 1 << 0, /* sinks, a cap and a growing scale */
    WITH_MUTUAL_CACHE = 1 << 1,
    WITH_LATENT_CACHE = 1 << 2, /* whose values are the last 8/9 of a key */
    WITH_BORROWER = 1 << 3      /* a second op, on every third row */
};

enum {
    MAX_PROBLEM_TYPES = 12,
    MAX_PROBLEM_STEPS = 4,
    MAX_PROBLEM_LENGTH = 12 * PAGE_SLOTS
};

#define HALF_FULL(kind, twin) ((tensor_type)(((kind) + 1) << 16 | (twin) << 8 | FULL_CAPACITY / 2))

typedef struct check_problem {
    problem_kind kind;
    const tensor_type *types;
    size_t n_types; /* a sparse one is HALF_FULL */
    int32_t size;   /* the columns of a matrix, or the width of a head */
    int32_t activation_bits;
    float tolerance;                      /* as a share of a token's largest output */
    int32_t step_rows[MAX_PROBLEM_STEPS]; /* up to the first 0; with a cache, they continue one sequence */
    int32_t n_outputs;                    /* a product's rows, or an MLP's neurons; 0 for a few */
    bool has_map;                         /* products see their input through a column map */
    uint8_t extras;                       /* of attention */
    row_type rows;                        /* of attention's keys and values */
} check_problem;

/* All zero if the backends agree. */
typedef struct check_verdict {
    const char *mismatch; /* names the first op on which they do not */
    device_fault fault;
    bool lacks_memory;
} check_verdict;

static inline bool check_passed(const check_verdict *verdict) {
    return !verdict->mismatch && !verdict->fault && !verdict->lacks_memory;
}

check_verdict infer_compare_backends(const backend *tested, const backend *trusted,
                                     const check_problem *problems, size_t n_problems, host_memory memory);

#endif
