#include "sequences.h"

#include <stdio.h>

#include "mirror.h"

enum {
    MAX_HEADS = 8,
    N_TAKEN_BACK = 5
};

typedef struct sequence {
    int32_t first_row, length, n_done;
    page_list lists[MAX_HEADS];
    const page_list *layer;
} sequence;

typedef struct feeder {
    rig step; /* with values of one step's size */
    const sequence_set *set;
    sequence sequences[MAX_SEQUENCES];
    int32_t n_lists; /* of a sequence */
    void **page_memory;
    int32_t n_pages;
    int32_t *positions, *selected_rows;
    bool is_compact[MAX_VALUES]; /* in a step, the value has the selected rows alone */
    program program;
} feeder;

int32_t count_rows(const sequence_set *set) {
    int32_t n_rows = 0;
    for (int s = 0; s < MAX_SEQUENCES; s++)
        n_rows += set->lengths[s];
    return n_rows;
}

static int32_t count_pages(const cache_spec *cache, int32_t length) {
    return cache->kind == CACHE_RECURRENT ? 1 : (length + N_TAKEN_BACK + PAGE_SLOTS - 1) / PAGE_SLOTS;
}

static void deal_pages(feeder *f) {
    rig *r = &f->step;
    int32_t n_pages = 0;
    for (int s = 0; s < MAX_SEQUENCES; s++)
        n_pages += f->n_lists * count_pages(&r->cache, f->set->lengths[s]);
    f->n_pages = n_pages;
    int32_t *ids = take_memory(r, (size_t)n_pages, sizeof *ids);
    f->page_memory = take_memory(r, (size_t)n_pages, sizeof(void *));
    for (int32_t id = 0; id < n_pages; id++) {
        uint32_t place = random_below(r, (uint32_t)id + 1);
        ids[id] = ids[place];
        ids[place] = id;
        f->page_memory[id] = take_device_memory(r, r->device->page_bytes(r->device, &r->cache));
    }
    for (int32_t s = 0, first_row = 0; s < MAX_SEQUENCES; first_row += f->set->lengths[s++]) {
        sequence *q = &f->sequences[s];
        *q = (sequence){first_row, f->set->lengths[s], .layer = q->lists};
        for (int32_t head = 0; head < f->n_lists; head++, ids += count_pages(&r->cache, q->length))
            q->lists[head].pages = ids;
    }
}

/* A GPU keeps its own table of pages, so there it is the contents that must go. */
static void give_up_page(feeder *f, int32_t id) {
    const rig *r = &f->step;
    if (r->gpu)
        mirror_fill_with_nan(r->mirror, f->page_memory[id], r->device->page_bytes(r->device, &r->cache));
    else
        f->page_memory[id] = NULL;
}

static void advance(feeder *f, sequence *q, int32_t n_rows) {
    const cache_spec *cache = &f->step.cache;
    q->n_done += n_rows;
    const int32_t too_old = cache->kind == CACHE_WINDOW ? position_of(f->set, q->n_done) - cache->window : -1;
    for (page_list *list = q->lists; list < q->lists + f->n_lists && cache->kind != CACHE_RECURRENT; list++) {
        list->end_slot = q->n_done;
        for (; position_of(f->set, list->first_slot + PAGE_SLOTS - 1) <= too_old;
             list->first_slot += PAGE_SLOTS)
            give_up_page(f, *list->pages++);
    }
}

/* Between the step's values and the whole ones, in either direction. */
static void copy_rows(const feeder *f, const rig *whole, const int32_t *n_rows, bool is_to_step) {
    for (int32_t id = 1; id < whole->n_values; id++)
        for (int32_t s = 0, row = 0; s < MAX_SEQUENCES; s++) {
            const sequence *q = &f->sequences[s];
            for (int32_t slot = q->n_done; slot < q->n_done + n_rows[s]; slot++) {
                if (f->is_compact[id] && !is_selected(f->set, slot))
                    continue;
                float *part = row_of(&f->step, id, row++), *all = row_of(whole, id, q->first_row + slot);
                memcpy(is_to_step ? part : all, is_to_step ? all : part,
                       (size_t)whole->values[id].width * sizeof(float));
            }
        }
}

/* Runs n_rows[s] of each sequence. Without `whole` to take them from and return them to, they are NaNs. */
static void run_step(feeder *f, const rig *whole, const int32_t *n_rows, bool is_op_by_op) {
    rig *r = &f->step;
    batch_segment segments[MAX_SEQUENCES];
    step_batch batch = {.positions = f->positions,
                        .selected_rows = f->selected_rows,
                        .segments = segments,
                        .page_memory = f->page_memory,
                        .n_pages = f->n_pages};
    for (int32_t id = 1; id < r->n_values; id++)
        fill_with_nan(r, id);
    for (int s = 0; s < MAX_SEQUENCES; s++) {
        const sequence *q = &f->sequences[s];
        if (n_rows[s] == 0)
            continue;
        segments[batch.n_segments++] = (batch_segment){batch.n_rows, n_rows[s], &q->layer};
        for (int32_t slot = q->n_done; slot < q->n_done + n_rows[s]; slot++) {
            if (is_selected(f->set, slot))
                f->selected_rows[batch.n_selected++] = batch.n_rows;
            f->positions[batch.n_rows++] = position_of(f->set, slot);
        }
    }
    if (whole)
        copy_rows(f, whole, n_rows, true);
    batch.n_ops = is_op_by_op;
    for (; batch.first_op < (is_op_by_op ? f->program.n_ops : 1); batch.first_op++)
        run_program(r, &f->program, &batch);
    if (!whole)
        return;
    copy_rows(f, whole, n_rows, false);
    for (int s = 0; s < MAX_SEQUENCES; s++)
        advance(f, &f->sequences[s], n_rows[s]);
}

static int32_t next_rows(const sequence *q, schedule plan) {
    const int32_t n_left = q->length - q->n_done;
    if (n_left <= plan.n_decoded)
        return n_left > 0;
    return n_left - plan.n_decoded < plan.chunk_rows ? n_left - plan.n_decoded : plan.chunk_rows;
}

void run_sequences(rig *r, const op *ops, int32_t n_ops, const sequence_set *set, schedule plan) {
    feeder f = {fork_scenario(r), set, .n_lists = r->cache.kind == CACHE_RECURRENT ? 1 : r->cache.n_heads};
    assert_true(f.n_lists <= MAX_HEADS);
    deal_pages(&f);
    const int32_t n_extra = plan.takes_back ? N_TAKEN_BACK : 0;
    f.step.options.n_threads = plan.n_threads;
    f.step.options.max_rows = 0;
    for (int s = 0; s < MAX_SEQUENCES && set->lengths[s]; s++)
        f.step.options.max_rows += next_rows(&f.sequences[s], plan) + n_extra;
    f.step.options.max_selected = f.step.options.max_rows;
    for (int32_t id = 1; id < r->n_values; id++)
        add_value(&f.step, r->values[id].width);
    f.positions = take_memory(&f.step, (size_t)f.step.options.max_rows, sizeof *f.positions);
    f.selected_rows = take_memory(&f.step, (size_t)f.step.options.max_rows, sizeof *f.selected_rows);
    for (const op *node = ops; node < ops + n_ops; node++)
        for (int i = 0; i < MAX_OP_VALUES && node->on_selected_rows; i++)
            f.is_compact[node->inputs[i]] = f.is_compact[node->outputs[i]] = true;
    f.program = build_program(&f.step, ops, n_ops);

    for (int32_t step = 0, n_left = count_rows(set); n_left > 0; step++) {
        int32_t n_rows[MAX_SEQUENCES] = {0}, n_tried[MAX_SEQUENCES] = {0};
        for (int s = 0; s < MAX_SEQUENCES && (s <= step || plan.starts_together); s++) {
            n_rows[s] = next_rows(&f.sequences[s], plan);
            n_tried[s] = n_rows[s] ? n_rows[s] + n_extra : 0;
            n_left -= n_rows[s];
        }
        if (plan.takes_back)
            run_step(&f, NULL, n_tried, plan.is_op_by_op);
        run_step(&f, r, n_rows, plan.is_op_by_op);
    }
    end_scenario(&f.step);
}

void expect_same_on_schedules(rig *r, const op *ops, int32_t n_ops, const sequence_set *set,
                              const schedule *plans, size_t n_plans) {
    const int32_t out = ops[n_ops - 1].outputs[0];
    const size_t n = count_floats(r, out);
    float *expected = memcpy(take_memory(r, n, sizeof(float)), row_of(r, out, 0), n * sizeof(float));
    for (const schedule *plan = plans; plan < plans + n_plans; plan++) {
        char way[64];
        snprintf(way, sizeof way, "chunks of %d on %d threads", plan->chunk_rows, plan->n_threads);
        fill_with_nan(r, out);
        run_sequences(r, ops, n_ops, set, *plan);
        for (int32_t row = 0; row < r->options.max_rows && r->gpu; row++)
            expect_row_again(r, way, out, row, row_of(r, out, row));
        if (is_real_gpu(r)) {
            memcpy(expected, row_of(r, out, 0), n * sizeof(float));
            run_sequences(r, ops, n_ops, set, *plan);
        }
        if (!r->gpu || is_real_gpu(r))
            expect_same_bits(r, way, row_of(r, out, 0), expected, n);
    }
}
