/* OP_ATTENTION: describes the job and chooses its kernels. */
#include "cuda/attention/job.cuh"

namespace infer {

static score_rule rule_of(const score_step &scores) {
    const bool is_capped = scores.cap > 0 && scores.scale != 0;
    const float cap = is_capped ? scores.cap / fabsf(scores.scale) : 0;
    return {scores.scale * (float)M_LOG2E,
            cap,
            is_capped ? 2 * (float)M_LOG2E / cap : 0,
            scores.growth,
            scores.growth_period,
            floats_of(scores.sinks)};
}

static attention_job describe(const step &s, const op &node, const cache_spec &cache) {
    attention_job job = {};
    job.queries = s.value(node.inputs[0]);
    job.keys = s.value(node.inputs[1]);
    job.values = s.value(node.inputs[2]);
    job.angles = s.value(node.inputs[3]);
    job.out = s.value(node.outputs[0]);
    job.query_norm = norm_of(node.attention.query_norm);
    job.key_norm = norm_of(node.attention.key_norm);
    job.rope = node.attention.rope;
    job.scores = rule_of(node.attention.scores);
    job.n_rows = s.n_rows;
    job.omits_rows = node.on_selected_rows && s.n_rows < s.batch.n_rows;
    job.segments = job.omits_rows ? s.batch.selected_segments : s.batch.segments;
    job.n_heads = cache.n_heads;
    job.group_size = s.width(node.inputs[0]) / (cache.n_heads * cache.key_size);
    job.key_size = cache.key_size;
    job.value_size = cache.value_size;
    job.window = cache.kind == CACHE_WINDOW ? cache.window : 0;
    job.is_mutual = cache.is_mutual;
    job.page = page_layout_of(cache);
    job.batch = s.batch;
    job.lists = s.lists;
    job.chosen_offset = (int32_t)chosen_pages_offset(&cache);
    job.is_stored = borrows_cache(&node);
    return job;
}

static bool suits_flash(const attention_job &job) {
    const bool fits = !has_wide_heads(job) || (job.key_size <= MAX_WIDE_KEY_SIZE && job.key_size % 2 == 0 &&
                                               job.value_size <= MAX_WIDE_VALUE_SIZE);
    return fits && job.scores.scale > 0 && job.value_size % 4 == 0;
}

static void attend(step &s, const attention_job &job) {
    if (!s.has(FAMILY_FLASH) || !suits_flash(job))
        attend_plainly(s, job);
    else if (is_decoding(job) && s.batch.n_packs > 0 && job.window == 0)
        attend_in_packs(s, job);
    else if (has_wide_heads(job))
        attend_widely(s, job);
    else if (is_decoding(job))
        attend_in_decoding(s, job);
    else
        attend_in_prefill(s, job);
}

/* ---- With a kernel that stores the heads first ---- */

static cache_job surround(step &s, const attention_job &common, const op &node, const cache_spec &cache) {
    cache_job job = {common, cache.key_basis, stored_size(cache.key_type, cache.key_size)};
    job.stored_value_size = cache.is_latent ? job.stored_key_size - job.page.first_value_dim
                                            : stored_size(cache.value_type, cache.value_size);
    job.n_watched = borrows_cache(&node) ? 0 : cache.n_watched;
    job.max_pages = cache.max_pages;
    job.keeps_choices = !cache.is_lent;

    const size_t n_queries = (size_t)job.n_rows * job.n_heads * job.group_size;
    job.stored_queries = s.take<float>(n_queries * job.stored_key_size);
    if (cache.sparsity > 0)
        job.unturned_queries =
            cache.key_type == ROW_F16 ? job.stored_queries : s.take<float>(n_queries * job.key_size);
    if (node.attention.scores.sinks && cache.key_type != ROW_F16) /* a basis moves the scores but not them */
        job.log_totals = s.take<float>(n_queries);
    job.finishes_output =
        cache.value_type != ROW_F16 || job.stored_value_size != job.value_size || job.log_totals;
    job.stored_out = job.finishes_output ? s.take<float>(n_queries * job.stored_value_size) : job.out;
    return job;
}

/* The queries are then ready, heads have their stored sizes, and the output may still have to be finished. */
static attention_job after_storing(const cache_job &job) {
    attention_job stored = job;
    stored.queries = job.stored_queries;
    stored.out = job.stored_out;
    stored.query_norm = stored.key_norm = {};
    stored.rope = {};
    stored.scores.growth_period = 0;
    if (job.log_totals)
        stored.scores.sinks = nullptr;
    stored.key_size = job.stored_key_size;
    stored.value_size = job.stored_value_size;
    stored.is_stored = true;
    return stored;
}

static void store_and_attend(step &s, const cache_job &job) {
    const bool is_sparse = job.page.sketch_size > 0;
    store_heads(s, job);
    if (is_sparse)
        choose_pages(s, job);
    attend(s, after_storing(job));
    if (job.finishes_output || (is_sparse && !job.is_stored))
        finish_heads(s, job);
}

void run_attention(step &s, const op &node) {
    const cache_spec &cache = s.program->caches[cache_layer(&node)];
    const attention_job job = describe(s, node, cache);
    const bool has_choices =
        cache.key_type != ROW_F16 || cache.value_type != ROW_F16 || cache.n_watched > 0 || cache.sparsity > 0;
    if (has_choices || cache.is_latent || has_wide_heads(job))
        store_and_attend(s, surround(s, job, node, cache));
    else
        attend(s, job);
}

} // namespace infer
