#include "cluster/joint.h"

#include <omp.h>

#include "cache_rows.h"
#include "cluster/remote.h"
#include "cluster/task.h"
#include "integers.h"

/* ORDER_OPEN_PROGRAM is  key | run_options | for each layer, its cache_spec and any basis.
 *
 * ORDER_STEP is  key | step_header | tokens | positions | selected rows | marks | token types | the addresses
 * of new pages | segments. A segment is its batch_segment, any adapter_mix, and each of the rank's page_lists
 * with its ids. */
typedef struct step_header {
    step_batch batch; /* whose pointers only tell what follows */
    size_t n_known_pages;
    size_t n_lists, n_ids; /* of all segments */
} step_header;

static size_t basis_bytes(const cache_spec *cache) {
    return cache->key_basis ? (size_t)cache->n_heads * 2 * (size_t)cache->key_size * sizeof(float) : 0;
}

/* With those that the step will fill. */
static size_t count_ids(const cache_spec *cache, const page_list *list, const batch_segment *segment) {
    return cache->kind == CACHE_RECURRENT
               ? 1
               : (size_t)divide_up(list->end_slot - list->first_slot + segment->n_rows, PAGE_SLOTS);
}

bool infer_joint_init(joint_program *out, const model_share *share, const cache_spec *caches,
                      int32_t max_rows, const infer_allocator *allocator) {
    *out = (joint_program){share, allocator, infer_alloc(allocator, (size_t)share->n_layers, sizeof *caches),
                           infer_alloc(allocator, (size_t)max_rows, sizeof *out->table_rows)};
    for (int32_t layer = 0; out->caches && layer < share->n_layers; layer++) {
        const span heads = share->lists[layer][share->cluster->info.rank];
        cache_spec *cache = &out->caches[layer];
        *cache = caches[layer];
        cache->n_heads = cache->kind == CACHE_RECURRENT ? cache->n_heads : heads.count;
        cache->key_basis = basis_of_head(cache->key_basis, cache->key_size, heads.first);
    }
    return out->caches && out->table_rows;
}

/* ---- The leader's orders ---- */

static void order_program(const joint_program *j, int32_t rank, const cache_spec *caches,
                          const run_options *options) {
    infer_cluster *c = j->share->cluster;
    infer_letter_order(c, rank, ORDER_OPEN_PROGRAM);
    LETTER_PUT(c, (object_key){(object_key)j});
    LETTER_PUT(c, *options);
    for (const cache_spec *cache = caches; cache < caches + j->share->n_layers; cache++) {
        LETTER_PUT(c, *cache);
        infer_letter_put(c, cache->key_basis, basis_bytes(cache));
    }
    infer_letter_send(c);
}

infer_status infer_joint_open(joint_program *j, const cache_spec *caches, const run_options *options,
                              infer_error *error) {
    infer_cluster *c = j->share->cluster;
    if (!is_leader(c))
        return INFER_OK;
    cluster_lock(c);
    for (int32_t rank = LEADER + 1; rank < c->info.n_ranks; rank++)
        order_program(j, rank, caches, options);
    infer_error verdict;
    infer_task_begin(c);
    j->is_open = infer_task_end(c, INFER_OK, &verdict) == INFER_OK;
    infer_cluster_unlock(c, NULL);
    return j->is_open ? INFER_OK : FAIL(error, verdict.status, "%s", verdict.message);
}

void infer_joint_close(joint_program *j) {
    infer_release(j->allocator, j->caches);
    infer_release(j->allocator, j->table_rows);
    if (!j->is_open)
        return;
    infer_cluster *c = j->share->cluster;
    cluster_lock(c);
    infer_letter_order_all(c, ORDER_CLOSE_PROGRAM, &(object_key){(object_key)j}, sizeof(object_key));
    infer_cluster_unlock(c, NULL);
}

static step_header measure_step(const joint_program *j, int32_t rank, const cache_spec *caches,
                                const step_batch *batch) {
    step_header header = {*batch, (size_t)j->n_sent_pages};
    for (const batch_segment *s = batch->segments; s < batch->segments + batch->n_segments; s++)
        for (int32_t layer = 0; layer < j->share->n_layers; layer++) {
            const span heads = j->share->lists[layer][rank];
            header.n_lists += (size_t)heads.count;
            for (int32_t head = heads.first; head < heads.first + heads.count; head++)
                header.n_ids += count_ids(&caches[layer], &s->lists[layer][head], s);
        }
    return header;
}

static void put_segment(const model_share *share, int32_t rank, const cache_spec *caches,
                        const batch_segment *segment) {
    infer_cluster *c = share->cluster;
    LETTER_PUT(c, *segment);
    if (segment->adapters)
        LETTER_PUT(c, *segment->adapters);
    for (int32_t layer = 0; layer < share->n_layers; layer++) {
        const span heads = share->lists[layer][rank];
        for (int32_t head = heads.first; head < heads.first + heads.count; head++) {
            const page_list *list = &segment->lists[layer][head];
            LETTER_PUT(c, *list);
            infer_letter_put(c, list->pages, count_ids(&caches[layer], list, segment) * sizeof *list->pages);
        }
    }
}

static void order_step(const joint_program *j, int32_t rank, const cache_spec *caches,
                       const step_batch *batch) {
    infer_cluster *c = j->share->cluster;
    const step_header header = measure_step(j, rank, caches, batch);
    const size_t n_rows = (size_t)batch->n_rows;
    infer_letter_order(c, rank, ORDER_STEP);
    LETTER_PUT(c, (object_key){(object_key)j});
    LETTER_PUT(c, header);
    infer_letter_put(c, batch->tokens, n_rows * sizeof(int32_t));
    infer_letter_put(c, batch->positions, n_rows * sizeof(int32_t));
    infer_letter_put(c, batch->selected_rows, (size_t)batch->n_selected * sizeof(int32_t));
    infer_letter_put(c, batch->is_sparse, batch->is_sparse ? n_rows * sizeof(bool) : 0);
    infer_letter_put(c, batch->token_types, batch->token_types ? n_rows * sizeof(int32_t) : 0);
    for (int32_t id = j->n_sent_pages; id < batch->n_pages; id++)
        LETTER_PUT(c, batch->page_memory[id]);
    for (int32_t i = 0; i < batch->n_segments; i++)
        put_segment(j->share, rank, caches, &batch->segments[i]);
    infer_letter_send(c);
}

/* ---- Running ---- */

/* For another rank's token, the op reads its own first row, which is then overwritten. */
static void look_up(const joint_program *j, const backend *cpu, const program *p, step_batch batch) {
    infer_cluster *c = j->share->cluster;
    const division rows = j->share->ops[batch.first_op].table_rows;
    const int32_t *tokens = batch.tokens;
    const span own = rows[c->info.rank];
    for (int32_t i = 0; i < batch.n_rows; i++)
        j->table_rows[i] = span_has(own, tokens[i]) ? tokens[i] - own.first : 0;
    batch.tokens = j->table_rows;
    cpu->run(cpu, p, &batch);
    infer_exchange_rows(c, p->values[p->ops[batch.first_op].outputs[0]], rows, tokens, batch.n_rows);
}

static bool needs_other_ranks(const joint_program *j, const program *p, int32_t index) {
    return is_exchange(&p->ops[index]) || j->share->ops[index].table_rows;
}

/* The batch names one such op. */
static void run_together(const joint_program *j, const backend *cpu, const program *p,
                         const step_batch *batch) {
    const op *node = first_op_of(p, batch);
    const double start = batch->op_seconds ? omp_get_wtime() : 0;
    if (is_exchange(node))
        infer_exchange(j->share->cluster, p, node, j->share->ops[batch->first_op].moves,
                       op_rows(node, batch));
    else
        look_up(j, cpu, p, *batch);
    if (batch->op_seconds)
        batch->op_seconds[batch->first_op] = omp_get_wtime() - start;
}

static void run_ops(const joint_program *j, const backend *cpu, const program *p, step_batch batch) {
    for (int32_t first = 0; first < p->n_ops && is_intact(j->share->cluster); first += batch.n_ops) {
        int32_t end = first;
        while (end < p->n_ops && !needs_other_ranks(j, p, end))
            end++;
        batch.first_op = first;
        batch.n_ops = max_i32(end - first, 1);
        if (end > first)
            cpu->run(cpu, p, &batch);
        else if (op_rows(&p->ops[first], &batch) > 0)
            run_together(j, cpu, p, &batch);
    }
}

infer_status infer_joint_run(joint_program *j, const backend *cpu, const program *p, const step_batch *batch,
                             infer_error *error) {
    infer_cluster *c = j->share->cluster;
    cluster_lock(c);
    for (int32_t rank = LEADER + 1; is_leader(c) && rank < c->info.n_ranks; rank++)
        order_step(j, rank, p->caches, batch);
    j->n_sent_pages = batch->n_pages;
    run_ops(j, cpu, p, *batch);
    return infer_cluster_unlock(c, error);
}

/* ---- Reading the orders ---- */

infer_status infer_joint_read_program(followed_program *out, const model_share *share, infer_error *error) {
    infer_cluster *c = share->cluster;
    LETTER_GET(c, out->options);
    out->caches = infer_arena_alloc(&out->memory, (size_t)share->n_layers, sizeof *out->caches);
    bool has_room = out->caches;
    for (int32_t layer = 0; layer < share->n_layers; layer++) {
        cache_spec cache;
        LETTER_GET(c, cache);
        const size_t n_bytes = basis_bytes(&cache);
        float *basis = n_bytes > 0 ? infer_arena_alloc(&out->memory, 1, n_bytes) : NULL;
        infer_letter_get(c, basis, n_bytes);
        cache.key_basis = basis;
        has_room &= basis || n_bytes == 0;
        if (has_room)
            out->caches[layer] = cache;
    }
    TRY(infer_cluster_status(c, error));
    return has_room ? INFER_OK : FAIL_MEMORY(error, "the executor");
}

/* Cuts a step's arrays from a followed_program's room. Without a base it only measures. */
typedef struct step_room {
    char *base;
    size_t n_used;
    int32_t *tokens, *positions, *selected_rows, *token_types, *ids;
    bool *is_sparse;
    batch_segment *segments;
    adapter_mix *mixes;
    const page_list **by_layer;
    page_list *lists;
} step_room;

static void *take(step_room *room, size_t count, size_t item_bytes) {
    const size_t offset = room->n_used;
    room->n_used += align_up(count * item_bytes, sizeof(void *));
    return room->base ? room->base + offset : NULL;
}

static step_room lay_out(char *base, const step_header *header, int32_t n_layers) {
    const size_t n_rows = (size_t)header->batch.n_rows, n_segments = (size_t)header->batch.n_segments;
    step_room room = {base};
    room.tokens = take(&room, n_rows, sizeof *room.tokens);
    room.positions = take(&room, n_rows, sizeof *room.positions);
    room.selected_rows = take(&room, n_rows, sizeof *room.selected_rows);
    room.token_types = take(&room, n_rows, sizeof *room.token_types);
    room.is_sparse = take(&room, n_rows, sizeof *room.is_sparse);
    room.segments = take(&room, n_segments, sizeof *room.segments);
    room.mixes = take(&room, n_segments, sizeof *room.mixes);
    room.by_layer = take(&room, n_segments * (size_t)n_layers, sizeof(const page_list *));
    room.lists = take(&room, header->n_lists, sizeof *room.lists);
    room.ids = take(&room, header->n_ids, sizeof *room.ids);
    return room;
}

/* NULL if the leader's array is. */
static const void *get_array(infer_cluster *c, void *out, const void *leaders, int32_t count,
                             size_t item_bytes) {
    infer_letter_get(c, out, leaders ? (size_t)count * item_bytes : 0);
    return leaders ? out : NULL;
}

/* Uses up the room's lists and ids. */
static void get_lists(batch_segment *segment, step_room *room, const model_share *share,
                      const cache_spec *caches) {
    infer_cluster *c = share->cluster;
    segment->lists = room->by_layer;
    for (int32_t layer = 0; layer < share->n_layers; layer++) {
        *room->by_layer++ = room->lists;
        for (int32_t i = 0; i < share->lists[layer][c->info.rank].count; i++) {
            page_list *list = room->lists++;
            LETTER_GET(c, *list);
            list->queries = local_address(list->queries);
            list->choice = local_address(list->choice);
            list->pages = room->ids;
            const size_t n_ids = is_intact(c) ? count_ids(&caches[layer], list, segment) : 0;
            infer_letter_get(c, list->pages, n_ids * sizeof *list->pages);
            room->ids += n_ids;
        }
    }
}

void infer_joint_read_step(step_batch *out, followed_program *f, const model_share *share,
                           adapter_finder *find_adapter, const void *user) {
    infer_cluster *c = share->cluster;
    step_header header;
    LETTER_GET(c, header);
    const step_batch *sent = &header.batch;
    const infer_allocator *allocator = f->memory.allocator;
    if (!infer_reserve(allocator, &f->pages, &f->pages_capacity, (size_t)sent->n_pages, sizeof *f->pages) ||
        !infer_reserve(allocator, &f->room, &f->room_capacity, lay_out(NULL, &header, share->n_layers).n_used,
                       1)) {
        infer_cluster_fail(c, "rank %d is out of memory for a step", c->info.rank);
        return;
    }
    if (!f->room) /* the header was lost */
        return;
    step_room room = lay_out(f->room, &header, share->n_layers);
    *out = (step_batch){.n_rows = sent->n_rows,
                        .n_selected = sent->n_selected,
                        .segments = room.segments,
                        .n_segments = sent->n_segments,
                        .page_memory = f->pages,
                        .n_pages = sent->n_pages};
    out->tokens = get_array(c, room.tokens, sent->tokens, sent->n_rows, sizeof(int32_t));
    out->positions = get_array(c, room.positions, sent->positions, sent->n_rows, sizeof(int32_t));
    out->selected_rows =
        get_array(c, room.selected_rows, sent->selected_rows, sent->n_selected, sizeof(int32_t));
    out->is_sparse = get_array(c, room.is_sparse, sent->is_sparse, sent->n_rows, sizeof(bool));
    out->token_types = get_array(c, room.token_types, sent->token_types, sent->n_rows, sizeof(int32_t));
    for (size_t id = header.n_known_pages; id < (size_t)sent->n_pages; id++) {
        LETTER_GET(c, f->pages[id]);
        f->pages[id] = local_address(f->pages[id]);
    }
    for (int32_t s = 0; s < sent->n_segments; s++) {
        batch_segment *segment = &room.segments[s];
        adapter_mix *mix = &room.mixes[s];
        LETTER_GET(c, *segment);
        segment->adapters = get_array(c, mix, segment->adapters, 1, sizeof *mix);
        for (int32_t i = 0; segment->adapters && i < mix->count; i++)
            mix->parts[i] = find_adapter(user, (object_key)mix->parts[i]);
        get_lists(segment, &room, share, f->caches);
    }
}

void infer_joint_forget_program(followed_program *f) {
    infer_release(f->memory.allocator, f->pages);
    infer_release(f->memory.allocator, f->room);
    infer_arena_release(&f->memory);
}
