/* OP_ATTENTION: describes the job and chooses its kernels. */
#include "cuda/attention/job.cuh"

namespace infer {

static attention_job describe(const step &s, const op &node) {
    const cache_spec &cache = s.program->caches[node.layer];
    attention_job job = {};
    job.queries = s.value(node.inputs[0]);
    job.keys = s.value(node.inputs[1]);
    job.values = s.value(node.inputs[2]);
    job.angles = s.value(node.inputs[3]);
    job.out = s.value(node.outputs[0]);
    job.query_norm = norm_of(node.attention.query_norm);
    job.key_norm = norm_of(node.attention.key_norm);
    job.rope = node.attention.rope;
    job.scale = node.attention.scores.scale * (float)M_LOG2E;
    job.n_rows = s.n_rows;
    job.n_heads = cache.n_heads;
    job.group_size = s.width(node.inputs[0]) / s.width(node.inputs[1]);
    job.key_size = cache.key_size;
    job.value_size = cache.value_size;
    job.window = cache.kind == CACHE_WINDOW ? cache.window : 0;
    job.page = page_layout_of(cache);
    job.batch = s.batch;
    job.lists = s.lists;
    job.chosen_offset = (int32_t)chosen_pages_offset(&cache);
    return job;
}

static void attend(step &s, const attention_job &job) {
    const bool suits_flash =
        job.scale > 0 && larger(job.key_size, job.value_size) <= MAX_FLASH_SIZE && job.value_size % 4 == 0;
    if (!s.has(FAMILY_FLASH) || !suits_flash)
        attend_plainly(s, job);
    else if (s.batch.n_packs > 0 && job.window == 0)
        attend_in_packs(s, job);
    else if (s.batch.n_segments == s.n_rows)
        attend_in_decoding(s, job);
    else
        attend_in_prefill(s, job);
}

/* The queries are then ready, heads have their stored sizes, and the output is still to be turned back. */
static attention_job after_storing(const cache_job &job) {
    attention_job stored = job;
    stored.queries = job.stored_queries;
    stored.out = job.stored_out;
    stored.query_norm = stored.key_norm = {};
    stored.rope = {};
    stored.key_size = job.stored_key_size;
    stored.value_size = job.stored_value_size;
    stored.is_stored = true;
    return stored;
}

void run_attention(step &s, const op &node) {
    const cache_spec &cache = s.program->caches[node.layer];
    if (cache.key_type == ROW_F16 && cache.value_type == ROW_F16 && cache.n_watched == 0 &&
        cache.sparsity == 0)
        return attend(s, describe(s, node));

    cache_job job = {describe(s, node),
                     cache.key_basis,
                     stored_size(cache.key_type, cache.key_size),
                     stored_size(cache.value_type, cache.value_size),
                     cache.n_watched,
                     cache.max_pages};
    const size_t n_queries = (size_t)job.n_rows * job.n_heads * job.group_size;
    job.stored_queries = s.take<float>(n_queries * job.stored_key_size);
    job.stored_out = cache.value_type == ROW_F16 ? job.out : s.take<float>(n_queries * job.stored_value_size);
    store_heads(s, job);
    if (cache.sparsity > 0)
        choose_pages(s, job);
    attend(s, after_storing(job));
    if (cache.sparsity > 0 || cache.value_type != ROW_F16)
        finish_heads(s, job);
}

} // namespace infer
