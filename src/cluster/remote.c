#include "cluster/remote.h"

#include <stdio.h>

#include "base/memory.h"
#include "integers.h"

/* The rest of ORDER_COPY. The bytes follow if they come from the leader, and are the answer if they go there.
 */
typedef struct copy_order {
    void *to;
    const void *from;
    size_t n_bytes;
} copy_order;

static bool is_remote(const void *address) {
    return (uintptr_t)address & REMOTE_BIT;
}

static int32_t count_tallied_pages(const page_list *list) {
    return divide_up(list->end_slot, PAGE_SLOTS);
}

static size_t tally_out_bytes(const attention_tally *job) {
    return (size_t)job->cache->n_heads * (size_t)job->cache->group_size * (size_t)job->max_slots *
           sizeof(float);
}

/* ---- The leader's side ---- */

static const remote_device *remote_of(const backend *self) {
    return (const remote_device *)self;
}

static infer_cluster *begin(const backend *self, order what) {
    infer_cluster *c = remote_of(self)->cluster;
    cluster_lock(c);
    infer_letter_order(c, remote_of(self)->rank, what);
    return c;
}

/* Without an answer, the leader does not wait for the order to be carried out. */
static device_fault finish(infer_cluster *c, void *answer, size_t n_bytes) {
    infer_letter_send(c);
    infer_letter_get(c, answer, n_bytes);
    return infer_cluster_unlock(c, NULL) == INFER_OK ? NULL : c->fault.message;
}

static uint64_t free_bytes(const backend *self) {
    uint64_t n_bytes;
    finish(begin(self, ORDER_MEASURE_MEMORY), &n_bytes, sizeof n_bytes);
    return n_bytes;
}

static void *allocate(const backend *self, size_t n_bytes, bool is_dense) {
    infer_cluster *c = begin(self, ORDER_ALLOCATE);
    LETTER_PUT(c, n_bytes);
    LETTER_PUT(c, is_dense);
    void *memory;
    finish(c, &memory, sizeof memory);
    return memory;
}

static void release(const backend *self, void *memory) {
    infer_cluster *c = begin(self, ORDER_RELEASE);
    LETTER_PUT(c, memory);
    finish(c, NULL, 0);
}

static device_fault copy(const backend *self, void *to, const void *from, size_t n_bytes) {
    infer_cluster *c = begin(self, ORDER_COPY);
    const copy_order job = {to, from, n_bytes};
    LETTER_PUT(c, job);
    if (!is_remote(from))
        infer_letter_put(c, from, n_bytes);
    return is_remote(to) ? finish(c, NULL, 0) : finish(c, to, n_bytes);
}

static size_t page_bytes(const backend *self, const cache_spec *cache) {
    const backend *cpu = remote_of(self)->cpu;
    return cpu->page_bytes(cpu, cache);
}

static device_fault tally(const backend *self, const attention_tally *job) {
    infer_cluster *c = begin(self, ORDER_TALLY);
    LETTER_PUT(c, *job);
    LETTER_PUT(c, *job->cache);
    for (const page_list *list = job->lists; list < job->lists + job->cache->n_heads; list++) {
        LETTER_PUT(c, *list);
        for (int32_t i = 0; i < count_tallied_pages(list); i++)
            LETTER_PUT(c, job->page_memory[list->pages[i]]);
    }
    return finish(c, job->out, tally_out_bytes(job));
}

void infer_remote_open(remote_device *out, infer_cluster *c, int32_t rank, const backend *cpu) {
    *out = (remote_device){{.name = cpu->name,
                            .has_own_memory = true,
                            .free_bytes = free_bytes,
                            .allocate = allocate,
                            .release = release,
                            .copy = copy,
                            .page_bytes = page_bytes,
                            .unpack_page = cpu->unpack_page,
                            .pack_page = cpu->pack_page,
                            .tally_bytes = cpu->tally_bytes,
                            .tally = tally},
                           {&out->table, .is_remote = true},
                           c,
                           rank,
                           cpu};
    snprintf(out->device.name, sizeof out->device.name, "rank %d", rank);
}

/* ---- The follower's ---- */

static void answer(infer_cluster *c, const void *bytes, size_t n_bytes) {
    infer_letter_put(c, bytes, n_bytes);
    infer_letter_send(c);
}

static void obey_allocate(remote_memory *m) {
    size_t n_bytes;
    bool is_dense;
    LETTER_GET(m->cluster, n_bytes);
    LETTER_GET(m->cluster, is_dense);
    void *memory = NULL;
    if (is_intact(m->cluster) &&
        infer_reserve(m->allocator, &m->blocks, &m->capacity, m->n_blocks + 1, sizeof *m->blocks))
        memory = m->cpu->allocate(m->cpu, n_bytes, is_dense);
    if (memory)
        m->blocks[m->n_blocks++] = memory;
    const uintptr_t address = memory ? (uintptr_t)memory | REMOTE_BIT : 0;
    answer(m->cluster, &address, sizeof address);
}

static void obey_release(remote_memory *m) {
    void *memory;
    LETTER_GET(m->cluster, memory);
    for (size_t i = m->n_blocks; i-- > 0;)
        if (m->blocks[i] == local_address(memory)) {
            m->cpu->release(m->cpu, m->blocks[i]);
            m->blocks[i] = m->blocks[--m->n_blocks];
            return;
        }
}

static void obey_copy(const remote_memory *m) {
    copy_order job;
    LETTER_GET(m->cluster, job);
    if (!is_remote(job.from))
        infer_letter_get(m->cluster, local_address(job.to), job.n_bytes);
    else if (!is_remote(job.to))
        answer(m->cluster, local_address(job.from), job.n_bytes);
    else
        m->cpu->copy(m->cpu, local_address(job.to), local_address(job.from), job.n_bytes);
}

/* The pages get new ids, in the order that they come. */
static bool read_tallied_lists(attention_tally *job, infer_cluster *c, arena *memory) {
    const size_t n_heads = (size_t)job->cache->n_heads;
    const size_t max_pages = n_heads * (size_t)divide_up(job->max_slots, PAGE_SLOTS);
    page_list *lists = infer_arena_alloc(memory, n_heads, sizeof *lists);
    int32_t *ids = infer_arena_alloc(memory, max_pages, sizeof *ids);
    void **pages = infer_arena_alloc(memory, max_pages, sizeof *pages);
    if (!lists || !ids || !pages)
        return false;
    job->lists = lists;
    job->page_memory = pages;
    job->n_pages = 0;
    for (page_list *list = lists; list < lists + n_heads; list++) {
        LETTER_GET(c, *list);
        list->pages = ids + job->n_pages;
        list->queries = local_address(list->queries);
        for (int32_t i = 0; i < count_tallied_pages(list); i++, job->n_pages++) {
            ids[job->n_pages] = job->n_pages;
            LETTER_GET(c, pages[job->n_pages]);
            pages[job->n_pages] = local_address(pages[job->n_pages]);
        }
    }
    return true;
}

static void obey_tally(const remote_memory *m) {
    infer_cluster *c = m->cluster;
    attention_tally job;
    cache_spec cache;
    LETTER_GET(c, job);
    LETTER_GET(c, cache);
    job.cache = &cache;
    job.workspace = local_address(job.workspace);
    job.n_threads = min_i32(job.n_threads, m->n_threads); /* the workspace has room for the leader's */
    arena memory = {m->allocator};
    job.out = infer_arena_alloc(&memory, 1, tally_out_bytes(&job));
    if (!job.out || !read_tallied_lists(&job, c, &memory)) {
        infer_cluster_fail(c, "rank %d is out of memory for an eviction", c->info.rank);
    } else if (is_intact(c)) {
        m->cpu->tally(m->cpu, &job);
        answer(c, job.out, tally_out_bytes(&job));
    }
    infer_arena_release(&memory);
}

void infer_remote_obey(remote_memory *m, order what) {
    switch (what) {
    case ORDER_MEASURE_MEMORY:
        answer(m->cluster, &(uint64_t){m->cpu->free_bytes(m->cpu)}, sizeof(uint64_t));
        break;
    case ORDER_ALLOCATE: obey_allocate(m); break;
    case ORDER_RELEASE: obey_release(m); break;
    case ORDER_COPY: obey_copy(m); break;
    case ORDER_TALLY: obey_tally(m); break;
    default: infer_cluster_fail(m->cluster, "rank %d cannot understand rank 0", m->cluster->info.rank);
    }
}

void infer_remote_release(remote_memory *m) {
    while (m->n_blocks > 0)
        m->cpu->release(m->cpu, m->blocks[--m->n_blocks]);
    infer_release(m->allocator, m->blocks);
    *m = (remote_memory){0};
}
