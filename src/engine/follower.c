#include "engine/follower.h"

#include "cluster/joint.h"
#include "cluster/remote.h"
#include "cluster/task.h"
#include "engine/spread.h"
#include "graph/executor.h"

/* This rank's side of one of the leader's executors or adapters. */
typedef struct twin {
    object_key key;
    infer_adapter *adapter;
    executor *executor;
    followed_program program;
    struct twin *next;
} twin;

typedef struct follower {
    infer_cluster *cluster;
    const char *path;
    infer_model_options options;
    infer_model *model; /* or NULL, and then there is nothing below */
    remote_memory memory;
    twin *twins;
} follower;

/* ---- Twins ---- */

static twin *find_twin(const follower *f, object_key key) {
    twin *t = f->twins;
    while (t && t->key != key)
        t = t->next;
    return t;
}

static void release_twin(twin *t) {
    infer_adapter_free(t->adapter);
    infer_executor_free(t->executor);
    infer_joint_forget_program(&t->program);
}

static void drop_twin(follower *f, object_key key) {
    twin **link = &f->twins;
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    twin *t = *link;
    if (!t)
        return;
    *link = t->next;
    release_twin(t);
    infer_release(f->model->allocator, t);
}

/* Ends the task of making a twin, which is kept if all ranks have succeeded. */
static void settle_twin(follower *f, twin made, infer_status status, infer_error *outcome) {
    twin *kept = status == INFER_OK ? infer_alloc(f->model->allocator, 1, sizeof *kept) : NULL;
    if (status == INFER_OK && !kept)
        status = FAIL_MEMORY(outcome, made.adapter ? "the adapter" : "the executor");
    if (infer_task_end(f->cluster, status, outcome) == INFER_OK && kept) {
        *kept = made;
        kept->next = f->twins;
        f->twins = kept;
    } else {
        release_twin(&made);
        infer_release(f->model->allocator, kept);
    }
}

/* ---- Orders ---- */

static void load_model(follower *f) {
    model_order shape;
    LETTER_GET(f->cluster, shape);
    f->options.context_length = shape.context_length;
    f->options.mlp_sparsity = shape.mlp_sparsity;
    f->options.output = shape.output;
    if (is_intact(f->cluster) && infer_spread_load_share(&f->model, f->path, &f->options, NULL) == INFER_OK)
        f->memory = (remote_memory){f->cluster, f->model->allocator,
                                    f->model->placement.devices.all[0].backend, f->model->info.n_threads};
}

static void free_model(follower *f) {
    while (f->twins)
        drop_twin(f, f->twins->key);
    infer_remote_release(&f->memory);
    infer_model_free(f->model);
    f->model = NULL;
}

static void load_adapter(follower *f) {
    infer_cluster *c = f->cluster;
    adapter_order header;
    LETTER_GET(c, header);
    void *bytes = infer_alloc(f->model->allocator, 1, header.n_bytes);
    infer_letter_get(c, bytes, header.n_bytes);
    twin made = {header.key};
    infer_error outcome;
    const infer_status status =
        bytes ? infer_adapter_from_memory(&made.adapter, f->model, bytes, header.n_bytes, 0, &outcome)
              : FAIL_MEMORY(&outcome, "the adapter");
    infer_release(f->model->allocator, bytes);
    infer_task_begin(c);
    own_report(c)->file_hash = made.adapter ? made.adapter->hash : 0;
    settle_twin(f, made, status, &outcome);
}

static void open_program(follower *f, object_key key) {
    const split_graph *split = &f->model->placement.split;
    twin made = {key, .program = {{f->model->allocator}}};
    infer_error outcome;
    infer_status status = infer_joint_read_program(&made.program, split->share, &outcome);
    made.program.options.n_threads = f->model->info.n_threads;
    if (status == INFER_OK)
        status = infer_executor_create(&made.executor, split, made.program.caches, &made.program.options,
                                       &outcome);
    infer_task_begin(f->cluster);
    settle_twin(f, made, status, &outcome);
}

static const adapter_part *find_adapter(const void *f, object_key key) {
    const twin *t = find_twin(f, key);
    return t ? t->adapter->parts : NULL;
}

static void take_step(const follower *f, twin *t) {
    if (!t)
        return;
    step_batch batch;
    infer_joint_read_step(&batch, &t->program, f->model->placement.split.share, find_adapter, f);
    const float *none;
    if (is_intact(f->cluster))
        infer_executor_run(&none, t->executor, &batch, NULL);
}

static object_key read_key(const follower *f) {
    object_key key;
    LETTER_GET(f->cluster, key);
    return key;
}

static void obey(follower *f, order what) {
    switch (what) {
    case ORDER_FREE_MODEL: free_model(f); break;
    case ORDER_LOAD_ADAPTER: load_adapter(f); break;
    case ORDER_OPEN_PROGRAM: open_program(f, read_key(f)); break;
    case ORDER_FREE_ADAPTER:
    case ORDER_CLOSE_PROGRAM: drop_twin(f, read_key(f)); break;
    case ORDER_STEP: take_step(f, find_twin(f, read_key(f))); break;
    default: infer_remote_obey(&f->memory, what);
    }
}

void infer_follow(const char *path, const infer_model_options *options) {
    follower f = {options->cluster, path, *options};
    for (order what; (what = infer_letter_await_order(f.cluster)) != ORDER_DISMISS;) {
        if (f.model)
            obey(&f, what);
        else
            load_model(&f);
    }
    free_model(&f);
}
