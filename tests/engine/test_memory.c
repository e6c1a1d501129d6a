/* When the library allocates, and what it does when it cannot. */
#include <stdlib.h>

#include "base/memory.h"
#include "host.h"

static void decoding_allocates_only_at_a_new_page(void **state) {
    (void)state;
    const char *names[] = {"qwen3moe", "gemma3", "qwen35"};
    for (size_t i = 0; i < COUNT(names); i++) {
        counting_allocator allocator;
        counting_allocator_init(&allocator);
        infer_model *model =
            load_model(tiny_model_path(names[i]).text, (infer_model_options){.allocator = &allocator.hook});
        infer_engine *engine = create_engine(model, (infer_engine_options){0});
        infer_request request = make_request(0, 5, 140);
        request.sampling = NULL;
        request.n_top_logprobs = 3;
        submit(engine, &request);
        step(engine);
        for (int32_t position = 5; position < 5 + 139; position++) {
            const size_t n_before = allocator.n_calls;
            step(engine);
            if (position % 32 != 0 && allocator.n_calls != n_before)
                fail_msg("%s allocates at position %d", names[i], position);
        }
        assert_int_equal(infer_engine_get_stats(engine)->n_requests, 0);
        infer_engine_free(engine);
        infer_model_free(model);
        assert_int_equal(allocator.n_live, 0);
    }
}

static void the_cache_limit_refuses_a_prompt_at_once_and_a_reply_when_reached(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("qwen3");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    run_request(engine, make_request(0, 64, 1));
    const uint64_t two_pages = infer_engine_get_stats(engine)->cache_bytes;
    infer_engine_free(engine);

    engine = create_engine(model, (infer_engine_options){.max_cache_bytes = two_pages});
    infer_error error;
    infer_request request = make_request(0, 65, 1);
    assert_int_equal(infer_engine_submit(NULL, engine, &request, &error), INFER_ERROR_MEMORY);
    assert_contains(error.message, "max_cache_bytes");
    assert_int_equal(run_request(engine, make_request(0, 64, 1)).finish_reason, INFER_FINISH_LENGTH);
    reply r = run_request(engine, make_request(1, 60, 0));
    assert_true(r.n_tokens == 5 && r.error.status == INFER_ERROR_MEMORY);
    assert_contains(r.error.message, "max_cache_bytes is too small for more than 64 tokens");
    infer_engine_free(engine);
    infer_model_free(model);
}

static void *allocate_up_to(void *most_bytes, size_t size, size_t alignment) {
    return size <= *(size_t *)most_bytes ? infer_alloc_aligned(NULL, size, alignment) : NULL;
}

static void release_to_system(void *user, void *memory) {
    (void)user;
    free(memory);
}

static void steps_shrink_until_their_activations_fit(void **state) {
    (void)state;
    size_t most_bytes = SIZE_MAX;
    infer_model_options options = {.allocator =
                                       &(infer_allocator){allocate_up_to, release_to_system, &most_bytes}};
    infer_model *model = load_model(tiny_model_path("llama").text, options);
    most_bytes = 12 << 20; /* too little for the activations of 2048 tokens */
    infer_engine *engine = create_engine(model, (infer_engine_options){.max_step_tokens = 2048});
    assert_in_range(infer_engine_get_stats(engine)->max_step_tokens, 32, 1024);
    assert_int_equal(run_request(engine, make_request(0, 5, 2)).n_tokens, 2);
    infer_engine_free(engine);
    infer_model_free(model);
}

static long locked_kilobytes(void) {
    str_buffer status = read_file("/proc/self/status");
    const char *line = strstr(status.data, "VmLck:");
    long amount = line ? strtol(line + strlen("VmLck:"), NULL, 10) : 0;
    infer_str_release(&status);
    return amount;
}

static void *allocate_from_arena(void *memory, size_t size, size_t alignment) {
    char *block = infer_arena_alloc(memory, size + alignment, 1);
    return block + -(uintptr_t)block % alignment;
}

static void keep(void *user, void *memory) {
    (void)user, (void)memory;
}

static void locked_memory_is_unlocked_before_it_goes_back(void **state) {
    (void)state;
    arena memory = {0};
    infer_model_options options = {.allocator = &(infer_allocator){allocate_from_arena, keep, &memory}};
    options.flags = INFER_MODEL_MLOCK | INFER_MODEL_NO_MMAP | INFER_MODEL_NO_REPACK;
    infer_model *model = load_model(tiny_model_path("qwen3").text, options);
    const long while_loaded = locked_kilobytes();
    infer_model_free(model);
    const long afterwards = locked_kilobytes();
    infer_arena_release(&memory);
    if (while_loaded == 0)
        skip(); /* not allowed here, or a sanitizer ignores it */
    assert_int_equal(afterwards, 0);
}

/* ---- Steps that fail until memory returns ---- */

/* Two requests take over a third one's cache, and cross into a new page. Returns the steps that failed. */
static int32_t run_with_retries(reply replies[2], const infer_model *model, counting_allocator *allocator,
                                size_t fail_after) {
    infer_engine *engine = create_engine(model, (infer_engine_options){.max_step_tokens = 32});
    run_request(engine, make_request(0, 28, 1));
    for (size_t i = 0; i < 2; i++) {
        infer_request request = make_request(0, 30 + i, 4);
        request.user = &replies[i];
        submit(engine, &request);
    }
    int32_t n_failed = 0;
    allocator->fail_at = fail_after ? allocator->n_calls + fail_after : 0;
    while (infer_engine_get_stats(engine)->n_requests > 0) {
        infer_status status = infer_engine_step(engine, NULL);
        if (status != INFER_OK) {
            assert_true(status == INFER_ERROR_MEMORY && allocator->fail_at);
            assert_int_equal(infer_engine_get_stats(engine)->n_step_tokens, 0);
            allocator->fail_at = 0;
            n_failed++;
        }
        read_events(engine);
    }
    allocator->fail_at = 0;
    infer_engine_free(engine);
    return n_failed;
}

static void a_failed_step_can_be_retried(void **state) {
    (void)state;
    const char *names[] = {"gemma3", "qwen35"};
    for (size_t i = 0; i < COUNT(names); i++) {
        counting_allocator allocator;
        counting_allocator_init(&allocator);
        allocator.keep_failing = true;
        infer_model *model =
            load_model(tiny_model_path(names[i]).text, (infer_model_options){.allocator = &allocator.hook});
        reply expected[2] = {0};
        run_with_retries(expected, model, &allocator, 0);
        size_t fail_after = 0;
        for (int32_t n_failed = 1; n_failed > 0;) {
            reply found[2] = {0};
            n_failed = run_with_retries(found, model, &allocator, ++fail_after);
            assert_same_reply(&found[0], &expected[0]);
            assert_same_reply(&found[1], &expected[1]);
        }
        assert_true(fail_after > 10);
        infer_model_free(model);
        assert_int_equal(allocator.n_live, 0);
    }
}

/* Steps without memory until that fails. */
static infer_request_id find_request_to_cancel(infer_engine *engine, counting_allocator *allocator) {
    const infer_engine_stats *stats = infer_engine_get_stats(engine);
    allocator->keep_failing = true;
    allocator->fail_at = allocator->n_calls + 1;
    while (infer_engine_step(engine, NULL) == INFER_OK)
        assert_true(stats->request_to_cancel == 0 && stats->n_requests > 0);
    allocator->fail_at = 0;
    return stats->request_to_cancel;
}

static void a_step_that_lacks_memory_names_a_request_to_cancel(void **state) {
    (void)state;
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    infer_model *model =
        load_model(tiny_model_path("llama").text, (infer_model_options){.allocator = &allocator.hook});
    infer_engine *engine = create_engine(
        model, (infer_engine_options){.max_running = 3, .eviction_policy = "window", .budget_share = 0.2f});
    const size_t lengths[] = {160, 100, 20, 200}; /* the first is thinned, and the last waits */
    infer_request_id ids[COUNT(lengths)];
    for (size_t i = 0; i < COUNT(lengths); i++) {
        infer_request request = make_request((int32_t)i, lengths[i], 50);
        request.n_context_tokens = i == 0 ? 0 : 1;
        ids[i] = submit(engine, &request);
    }
    assert_int_equal(find_request_to_cancel(engine, &allocator), ids[3]); /* none has begun */
    step(engine);
    step(engine);
    assert_int_equal(infer_engine_get_stats(engine)->request_to_cancel, 0);
    assert_int_equal(find_request_to_cancel(engine, &allocator), ids[1]);
    infer_engine_free(engine);
    infer_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_allocates_only_at_a_new_page),
        cmocka_unit_test(the_cache_limit_refuses_a_prompt_at_once_and_a_reply_when_reached),
        cmocka_unit_test(steps_shrink_until_their_activations_fit),
        cmocka_unit_test(locked_memory_is_unlocked_before_it_goes_back),
        cmocka_unit_test(a_failed_step_can_be_retried),
        cmocka_unit_test(a_step_that_lacks_memory_names_a_request_to_cancel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
