/* With H = xᵀx plus some damping, a row with errors e loses e H eᵀ. Factoring H = Lᵀ D L, with L a lower
 * triangle, makes that the loss of feedback.h: L holds the pulls and D the costs. No inverse is needed. */
#include "quantize/gptq.h"

#include <omp.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "formats/rotation.h"
#include "quantize/algebra.h"
#include "quantize/feedback.h"

enum {
    RUN_ROWS = 64,       /* go through the algebra together, on one thread */
    RUNS_PER_THREAD = 4, /* between reports of progress */
    MAX_DAMPING_TRIES = 4,
    PRUNING_STAGES = 4,
    STEPS_PER_STAGE = 3
};

/* The factored loss. Its arrays are in the order of rounding. */
typedef struct row_loss {
    int32_t n;
    int32_t *columns;
    float *damping, *costs;
    float *pulls;      /* [n][n] */
    float unit;        /* what the moments were multiplied by */
    float *importance; /* the diagonal of H, by the row's own columns */
} row_loss;

/* ---- The columns as they are stored ---- */

static bool is_transformed(const gptq_job *job) {
    return job->map || job->type->is_rotated;
}

typedef enum row_kind {
    ROW_OF_INPUTS,
    ROW_OF_WEIGHTS
} row_kind;

/* Maps and rotates a row, in place. `spare` is as long. */
static void transform(float *row, float *spare, row_kind kind, const gptq_job *job) {
    const size_t n = (size_t)job->inputs->n_cols;
    if (job->map) {
        memcpy(spare, row, n * sizeof *row);
        for (size_t c = 0; c < n; c++) {
            const float value = spare[(size_t)job->map[c]], factor = job->map[n + c];
            row[c] = kind == ROW_OF_INPUTS ? value * factor : value / factor;
        }
    }
    if (job->type->is_rotated)
        rotate_row(row, row, n);
}

static void put_in_order(float *row, float *spare, const row_loss *loss) {
    memcpy(spare, row, (size_t)loss->n * sizeof *row);
    for (int32_t j = 0; j < loss->n; j++)
        row[j] = spare[loss->columns[j]];
}

/* Of `spares`, which has a row for each thread. */
static float *own_spare(float *spares, size_t n) {
    return spares + (size_t)omp_get_thread_num() * n;
}

/* All of xᵀx, for the inputs as the stored columns meet them. */
static void load_squares(float *matrix, float *spares, const gptq_job *job) {
    const size_t n = (size_t)job->inputs->n_cols;
    memcpy(matrix, job->inputs->squares, n * n * sizeof *matrix);
    infer_algebra_transpose(matrix, (int32_t)n, job->n_threads);
    for (size_t row = 0; row < n; row++)
        memcpy(matrix + row * n, job->inputs->squares + row * n, row * sizeof *matrix);
    for (int side = 0; side < 2 && is_transformed(job); side++) {
#pragma omp parallel for num_threads(job->n_threads)
        for (size_t row = 0; row < n; row++)
            transform(matrix + row * n, own_spare(spares, n), ROW_OF_INPUTS, job);
        infer_algebra_transpose(matrix, (int32_t)n, job->n_threads);
    }
}

/* ---- The order of rounding ---- */

/* Columns that matter most go first, when most others are left to make up for them. Blocks and groups stay
 * together, each ranked by the total of its columns. */
typedef struct rank {
    float keys[3]; /* of the block, the group and the column */
    int32_t indexes[3];
} rank;

static int compare_ranks(const void *left, const void *right) {
    const rank *a = left, *b = right;
    for (int level = 0; level < 3; level++) {
        if (a->keys[level] != b->keys[level])
            return a->keys[level] > b->keys[level] ? -1 : 1;
        if (a->indexes[level] != b->indexes[level])
            return a->indexes[level] < b->indexes[level] ? -1 : 1;
    }
    return 0;
}

static void choose_order(row_loss *loss, rank *ranks, const float *diagonal, const int32_t sizes[3]) {
    for (int level = 0; level < 3; level++) {
        for (int32_t first = 0; first < loss->n; first += sizes[level]) {
            float total = 0;
            for (int32_t c = first; c < first + sizes[level]; c++)
                total += diagonal[c];
            for (int32_t c = first; c < first + sizes[level]; c++)
                ranks[c].keys[level] = total, ranks[c].indexes[level] = first;
        }
    }
    qsort(ranks, (size_t)loss->n, sizeof *ranks, compare_ranks);
    for (int32_t j = 0; j < loss->n; j++)
        loss->columns[j] = ranks[j].indexes[2];
}

/* ---- Factoring ---- */

static int compare_floats(const void *left, const void *right) {
    const float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Damping keeps weights near their own values in the directions that the text says little about, so fewer
 * tokens need more of it. It follows the median column, as a few huge ones would swamp the mean. */
static void choose_damping(row_loss *loss, float *sorted, const float *diagonal, const gptq_job *job) {
    const size_t n = (size_t)loss->n;
    memcpy(sorted, diagonal, n * sizeof *sorted);
    qsort(sorted, n, sizeof *sorted, compare_floats);
    const float typical = fmaxf(sorted[n / 2], 0x1p-24f * sorted[n - 1]);
    loss->unit = typical > 0x1p-100f ? 1 / typical : 0;
    const float least = 0.02f, per_column_and_token = 0.3f, of_own_column = 0.002f;
    const float share = least + per_column_and_token * (float)n / (float)(job->inputs->n_tokens + 1);
    for (size_t j = 0; j < n; j++)
        loss->damping[j] = share + of_own_column * diagonal[loss->columns[j]] * loss->unit;
}

/* Moves row columns[n - 1 - r] to row r, and likewise the columns. Cholesky then starts from the column that
 * is rounded last, as Lᵀ D L requires. */
static void arrange_backwards(float *matrix, float *spares, const row_loss *loss, int32_t n_threads) {
    const size_t n = (size_t)loss->n;
    for (int side = 0; side < 2; side++) {
#pragma omp parallel for num_threads(n_threads)
        for (size_t r = 0; r < n; r++) {
            float *row = matrix + r * n, *spare = own_spare(spares, n);
            memcpy(spare, row, n * sizeof *row);
            for (size_t j = 0; j < n; j++)
                row[n - 1 - j] = spare[loss->columns[j]] * (side == 0 ? loss->unit : 1);
        }
        infer_algebra_transpose(matrix, loss->n, n_threads);
    }
    for (size_t j = 0; j < n; j++)
        matrix[(n - 1 - j) * (n + 1)] += loss->damping[j];
}

/* From the Cholesky factor of the backward matrix. */
static void extract_pulls(row_loss *loss, int32_t n_threads) {
    const size_t n = (size_t)loss->n;
    for (float *low = loss->pulls, *high = low + n * n - 1; low < high; low++, high--) {
        const float swapped = *low;
        *low = *high;
        *high = swapped;
    }
    infer_algebra_transpose(loss->pulls, loss->n, n_threads);
    for (size_t j = 0; j < n; j++) {
        float *row = loss->pulls + j * n;
        const float root = row[j];
        loss->costs[j] = root * root;
        for (size_t i = 0; i <= j; i++)
            row[i] /= root;
    }
}

static infer_status factor_loss(row_loss *loss, arena *memory, const gptq_job *job, const encoder *e,
                                infer_error *error) {
    const size_t n = (size_t)job->inputs->n_cols;
    *loss = (row_loss){(int32_t)n,
                       infer_arena_alloc(memory, n, sizeof(int32_t)),
                       infer_arena_alloc(memory, n, sizeof(float)),
                       infer_arena_alloc(memory, n, sizeof(float)),
                       infer_arena_alloc(memory, n * n, sizeof(float)),
                       .importance = infer_arena_alloc(memory, n, sizeof(float))};
    float *spares = infer_arena_alloc(memory, (size_t)job->n_threads * n, sizeof *spares),
          *diagonal = loss->costs;
    rank *ranks = infer_arena_alloc(memory, n, sizeof *ranks);
    if (!loss->columns || !loss->damping || !loss->costs || !loss->pulls || !loss->importance || !spares ||
        !ranks)
        return FAIL_MEMORY(error, "calibration");
    load_squares(loss->pulls, spares, job);
    for (size_t c = 0; c < n; c++)
        diagonal[c] = loss->pulls[c * (n + 1)];
    choose_order(loss, ranks, diagonal, (int32_t[]){job->type->block_size, e->group_size, 1});
    choose_damping(loss, spares, diagonal, job);
    for (size_t j = 0; j < n; j++)
        loss->importance[loss->columns[j]] = diagonal[loss->columns[j]] * loss->unit + loss->damping[j];

    /* Rounding may leave a matrix of nearly equal columns short of positive definite. */
    for (int try = 0; try < MAX_DAMPING_TRIES; try++) {
        arrange_backwards(loss->pulls, spares, loss, job->n_threads);
        if (infer_algebra_cholesky(loss->pulls, loss->n, job->n_threads)) {
            extract_pulls(loss, job->n_threads);
            return INFER_OK;
        }
        load_squares(loss->pulls, spares, job);
        for (size_t j = 0; j < n; j++)
            loss->damping[j] *= 10;
    }
    return FAIL(error, INFER_ERROR_FORMAT, "the inputs of %s are too large to calibrate on",
                job->source->tensors[job->tensor].name);
}

/* ---- A run of rows ---- */

typedef struct run {
    const gptq_job *job;
    const row_loss *loss;
    const encoder *e;
    int64_t first_row; /* in the job */
    int32_t n_rows;
    float *weights, *goals; /* [n_rows][n] */
    float *carried;         /* [n_rows][block] */
    float *spare;           /* [n] */

    /* Only for a sparse type. */
    float *directions; /* [n_rows][n] */
    bool *is_pruned;   /* [n_rows][n], by the rows' own columns */
    uint32_t *keys;    /* [n] */
    uint8_t *twin_rows;
} run;

/* Of one thread. */
static bool allocate_run(run *r, arena *memory) {
    const size_t n = (size_t)r->loss->n;
    r->weights = infer_arena_alloc(memory, RUN_ROWS * n, sizeof(float));
    r->goals = infer_arena_alloc(memory, RUN_ROWS * n, sizeof(float));
    r->carried = infer_arena_alloc(memory, RUN_ROWS, MAX_BLOCK_SIZE * sizeof(float));
    r->spare = infer_arena_alloc(memory, n, sizeof(float));
    if (!r->weights || !r->goals || !r->carried || !r->spare)
        return false;
    if (!type_is_sparse(r->job->type))
        return true;
    r->directions = infer_arena_alloc(memory, RUN_ROWS * n, sizeof(float));
    r->is_pruned = infer_arena_alloc(memory, RUN_ROWS * n, sizeof(bool));
    r->keys = infer_arena_alloc(memory, n, sizeof(uint32_t));
    r->twin_rows = infer_arena_alloc(memory, RUN_ROWS, type_row_bytes(type_dense(r->job->type), n));
    return r->directions && r->is_pruned && r->keys && r->twin_rows;
}

/* rows = rows H⁻¹ */
static void divide_by_loss(float *rows, const run *r) {
    const row_loss *loss = r->loss;
    const int32_t n = loss->n;
    infer_algebra_divide(rows, r->n_rows, loss->pulls, n, false);
    for (size_t i = 0; i < (size_t)r->n_rows * (size_t)n; i += (size_t)n)
        for (int32_t j = 0; j < n; j++)
            rows[i + j] /= loss->costs[j];
    infer_algebra_divide(rows, r->n_rows, loss->pulls, n, true);
}

/* goals = (the wanted outputs)ᵀ x */
static void load_goals(const run *r) {
    const input_moments *m = r->job->inputs;
    const int32_t n = m->n_cols;
    if (m->goal == GOAL_INPUTS) {
        infer_algebra_multiply(r->goals, r->weights, r->n_rows, m->with_goal, n, n, n);
        return;
    }
    for (int64_t col = 0; col < n; col++)
        for (int64_t row = 0; row < r->n_rows; row++)
            r->goals[row * n + col] = m->with_goal[col * m->goal_cols + r->first_row + row];
}

/* weights = (goals + damping * weights) H⁻¹ */
static void solve_for_goals(const run *r) {
    const row_loss *loss = r->loss;
    const int32_t n = loss->n;
    for (size_t i = 0; i < (size_t)r->n_rows * (size_t)n; i += (size_t)n)
        for (int32_t j = 0; j < n; j++)
            r->weights[i + j] = r->goals[i + j] * loss->unit + loss->damping[j] * r->weights[i + j];
    divide_by_loss(r->weights, r);
}

/* ---- Pruning ----
 *
 * Feedback lets only later columns make up for a pruned weight, and most of those are pruned too. So first
 * all that stay do. The best weights with zeros in the columns P are w - v H⁻¹, for the v that is zero
 * outside P and brings them to zero there. Conjugate gradients approach it. Any such v changes the loss of
 * rows with those zeros by a constant, so a few steps do no harm, and feedback then deals with what is left
 * in P. */

/* `weights` has the rows' own columns. */
static void mark_pruned(const run *r, const float *weights, float share) {
    const prune_rows rows = {
        weights, r->loss->importance, (size_t)r->n_rows, (size_t)r->loss->n, r->job->type->sparse.kind,
        r->keys};
    infer_prune_mark(r->is_pruned, &rows, r->job->pruning.pattern, share);
}

/* `left` measures what the row has in P. It is 0 before the first step. */
static void turn_direction(double *left, const run *r, size_t start) {
    const row_loss *loss = r->loss;
    const float *weights = r->weights + start;
    float *direction = r->directions + start, *steepest = r->spare;
    double now_left = 0;
    for (int32_t j = 0; j < loss->n; j++) {
        const int32_t column = loss->columns[j];
        steepest[j] = r->is_pruned[start + (size_t)column] ? loss->importance[column] * weights[j] : 0;
        now_left += (double)steepest[j] * weights[j];
    }
    for (int32_t j = 0; j < loss->n; j++)
        direction[j] = steepest[j] + (*left > 0 ? (float)(now_left / *left) * direction[j] : 0);
    *left = now_left;
}

static void take_step(const run *r, const float *effects, size_t start, double left) {
    const size_t end = start + (size_t)r->loss->n;
    double curvature = 0;
    for (size_t i = start; i < end; i++)
        curvature += (double)r->directions[i] * effects[i];
    const float length = (float)(left / curvature);
    for (size_t i = start; i < end && length > 0 && isfinite(length); i++)
        r->weights[i] -= length * effects[i];
}

static void empty_pruned_columns(const run *r) {
    const size_t n = (size_t)r->loss->n, n_rows = (size_t)r->n_rows;
    float *effects = r->goals;
    double left[RUN_ROWS] = {0};
    for (int step = 0; step < STEPS_PER_STAGE; step++) {
        for (size_t row = 0; row < n_rows; row++)
            turn_direction(&left[row], r, row * n);
        divide_by_loss(memcpy(effects, r->directions, n_rows * n * sizeof *effects), r);
        for (size_t row = 0; row < n_rows; row++)
            take_step(r, effects, row * n, left[row]);
    }
}

/* In stages, so that a weight which has grown to make up for others is judged as such. */
static void prune_run(const run *r) {
    const size_t n = (size_t)r->loss->n;
    float *unordered = r->goals;
    for (int stage = 1; stage <= PRUNING_STAGES; stage++) {
        if (prune_changes_weights(&r->job->pruning)) {
            for (size_t i = 0; i < (size_t)r->n_rows * n; i += n)
                for (size_t j = 0; j < n; j++)
                    unordered[i + (size_t)r->loss->columns[j]] = r->weights[i + j];
            const float to_go = 1 - (float)stage / PRUNING_STAGES;
            mark_pruned(r, unordered, r->job->pruning.share * (1 - to_go * to_go));
        }
        empty_pruned_columns(r);
    }
}

/* ---- Rounding ---- */

static void write_header(uint8_t *out, float *weights, const run *r) {
    const size_t n = (size_t)r->loss->n;
    for (size_t j = 0; j < n; j++)
        r->spare[r->loss->columns[j]] = weights[j];
    const float scale = infer_fit_row_scale(r->e, r->spare, n);
    memcpy(out, &scale, sizeof scale);
    for (size_t j = 0; j < n; j++)
        weights[j] = scale > 0 ? weights[j] / scale : 0;
}

/* Each block's weights give way to their errors, which one product carries to the next block. */
static void round_run(uint8_t *out, const run *r) {
    const type_info *type = type_dense(r->job->type);
    const int32_t n = r->loss->n, size = r->job->type->block_size;
    const size_t row_bytes = type_row_bytes(type, (size_t)n);
    for (size_t row = 0; row < (size_t)r->n_rows && type_header_bytes(type); row++)
        write_header(out + row * row_bytes, r->weights + row * (size_t)n, r);
    for (int32_t first = 0; first < n; first += size) {
        const float *pulls = r->loss->pulls + (size_t)first * (size_t)n;
        infer_algebra_multiply(r->carried, r->weights, r->n_rows, pulls, size, first, n);
        const block_loss part = {r->loss->columns + first, r->loss->costs + first, pulls + first, (size_t)n};
        uint8_t *blocks = out + type_row_bytes(type, (size_t)(part.columns[0] / size * size));
        for (size_t row = 0; row < (size_t)r->n_rows; row++)
            infer_feedback_encode(blocks + row * row_bytes, r->weights + row * (size_t)n + first,
                                  r->carried + row * (size_t)size,
                                  r->is_pruned ? r->is_pruned + row * (size_t)n : NULL, type, r->e, &part);
    }
}

static infer_status encode_run(uint8_t *out, const run *r, infer_error *error) {
    const gptq_job *job = r->job;
    const size_t n = (size_t)r->loss->n;
    const bool has_goal = job->inputs->goal != GOAL_NONE;
    TRY(source_read_spaced_rows(r->weights, job->source, job->tensor,
                                job->first_row + r->first_row * job->row_step, r->n_rows, job->row_step,
                                error));
    if (r->is_pruned) {
        memset(r->is_pruned, false, (size_t)r->n_rows * n);
        if (job->pruning.pattern == PRUNE_ZEROS) /* before they move */
            mark_pruned(r, r->weights, 0);
    }
    if (has_goal)
        load_goals(r);
    for (size_t i = 0; i < (size_t)r->n_rows * n; i += n) {
        transform(r->weights + i, r->spare, ROW_OF_WEIGHTS, job);
        put_in_order(r->weights + i, r->spare, r->loss);
        if (has_goal) {
            transform(r->goals + i, r->spare, ROW_OF_INPUTS, job);
            put_in_order(r->goals + i, r->spare, r->loss);
        }
    }
    if (has_goal)
        solve_for_goals(r);
    out += (size_t)r->first_row * type_row_bytes(job->type, n);
    if (!r->is_pruned) {
        round_run(out, r);
        return INFER_OK;
    }
    prune_run(r);
    round_run(r->twin_rows, r);
    return infer_convert_compact(out, job->type, r->twin_rows, &job->source->tensors[job->tensor],
                                 (size_t)r->n_rows, error);
}

/* ---- All rows ---- */

static infer_status encode_batch(uint8_t *out, const run *by_thread, int64_t first_row, int64_t end_row,
                                 infer_error *error) {
    infer_error fault = {INFER_OK};
#pragma omp parallel for schedule(dynamic) num_threads(by_thread->job->n_threads)
    for (int64_t row = first_row; row < end_row; row += RUN_ROWS) {
        run r = by_thread[omp_get_thread_num()];
        r.first_row = row;
        r.n_rows = (int32_t)(end_row - row < RUN_ROWS ? end_row - row : RUN_ROWS);
        infer_error own;
        if (encode_run(out, &r, &own) != INFER_OK) {
#pragma omp critical
            fault = own;
        }
    }
    return fault.status == INFER_OK ? INFER_OK : FAIL(error, fault.status, "%s", fault.message);
}

static infer_status encode_rows(uint8_t *out, arena *memory, const gptq_job *job, infer_error *error) {
    encoder e = {.group_size = SPARSE_GROUP_COLS}; /* all that floats need */
    row_loss loss;
    if (type_dense(job->type)->codes.bits > 0)
        infer_fit_start(&e, type_dense(job->type), true);
    TRY(factor_loss(&loss, memory, job, &e, error));
    run *by_thread = infer_arena_alloc(memory, (size_t)job->n_threads, sizeof *by_thread);
    if (!by_thread)
        return FAIL_MEMORY(error, "calibration");
    for (run *r = by_thread; r < by_thread + job->n_threads; r++) {
        *r = (run){job, &loss, &e};
        if (!allocate_run(r, memory))
            return FAIL_MEMORY(error, "calibration");
    }
    const int64_t batch_rows = (int64_t)RUN_ROWS * RUNS_PER_THREAD * job->n_threads;
    for (int64_t row = 0, end; row < job->n_rows; row = end) {
        end = job->n_rows - row < batch_rows ? job->n_rows : row + batch_rows;
        TRY(encode_batch(out, by_thread, row, end, error));
        job->source->discard(job->source, job->tensor);
        if (job->on_progress)
            TRY(job->on_progress(job->user, (end - row) * loss.n, error));
    }
    return INFER_OK;
}

infer_status infer_gptq_encode(uint8_t *out, const gptq_job *job, infer_error *error) {
    TRY(infer_algebra_start(error));
    arena memory = {0};
    const infer_status status = encode_rows(out, &memory, job, error);
    infer_arena_release(&memory);
    return status;
}
