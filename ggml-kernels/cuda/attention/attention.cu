/* OP_ATTENTION: describes the job and chooses its kernels. */
#include "cuda/attention/job.cuh"

namespace infer {

static page_layout page_layout_of(const cache_spec &cache) {
    return {divide_up(cache.key_size, STRIP_DIMS), divide_up(cache.value_size, STRIP_DIMS)};
}

size_t kv_page_bytes(const cache_spec &cache) {
    return (size_t)page_layout_of(cache).positions_offset() + PAGE_SLOTS * sizeof(int32_t);
}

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
    job.scale = node.attention.scale * (float)M_LOG2E;
    job.n_rows = s.n_rows;
    job.n_heads = cache.n_heads;
    job.group_size = s.width(node.inputs[0]) / s.width(node.inputs[1]);
    job.key_size = cache.key_size;
    job.value_size = cache.value_size;
    job.window = cache.kind == CACHE_WINDOW ? cache.window : 0;
    job.page = page_layout_of(cache);
    job.batch = s.batch;
    job.lists = s.lists;
    return job;
}

void run_attention(step &s, const op &node) {
    const attention_job job = describe(s, node);
    const bool suits_flash =
        job.scale > 0 && larger(job.key_size, job.value_size) <= MAX_FLASH_SIZE && job.value_size % 4 == 0;
    if (!s.has(FAMILY_FLASH) || !suits_flash)
        attend_plainly(s, job);
    else if (s.batch.n_segments == s.n_rows)
        attend_in_decoding(s, job);
    else
        attend_in_prefill(s, job);
}

} // namespace infer
