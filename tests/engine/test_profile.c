/* Profiles through infer.h. tests/cli/test_profile.py checks the work that they count. */
#include <string.h>

#include "engine/model.h"
#include "host.h"

static const infer_profile_entry *find_entry(const infer_engine *engine, const char *name) {
    const infer_profile_entry *entry;
    for (size_t i = 0; (entry = infer_engine_get_profile_entry(engine, i)); i++)
        if (strcmp(entry->op, name) == 0)
            break;
    assert_non_null(entry);
    return entry;
}

static void a_profile_holds_the_steps_between_start_and_stop(void **state) {
    (void)state;
    infer_model *model = load_tiny_model("llama");
    infer_engine *engine = create_engine(model, (infer_engine_options){.n_threads = 2});
    infer_request request = make_request(0, 7, 4);
    request.flags |= INFER_REQUEST_NO_REUSE;
    const reply expected = run_request(engine, request);
    assert_null(infer_engine_get_profile_entry(engine, 0));

    for (int round = 0; round < 2; round++) {
        assert_int_equal(infer_engine_start_profile(engine, NULL), INFER_OK);
        const infer_profile_entry *embed = find_entry(engine, "embed");
        assert_true(embed->size == sizeof *embed && embed->n_calls == 0 && embed->seconds == 0);
        const reply found = run_request(engine, request);
        assert_same_reply(&found, &expected);
        infer_engine_stop_profile(engine);
        run_request(engine, request);

        assert_int_equal(embed->n_rows, 7 + 3);
        const infer_profile_entry *entry;
        for (size_t i = 0; (entry = infer_engine_get_profile_entry(engine, i)); i++)
            assert_true(entry->n_calls == 4 && entry->seconds >= 0);
        assert_true(find_entry(engine, "attention")->seconds > 0 &&
                    find_entry(engine, "sample")->seconds > 0);
    }
    infer_engine_free(engine);
    infer_model_free(model);
}

static uint64_t little_is_free(const backend *self) {
    (void)self;
    return 300 << 20;
}

/* Under a control group's limit, the allocation would succeed and touching it would kill the host. */
static void peak_rates_are_not_measured_in_the_last_free_memory(void **state) {
    (void)state;
    infer_model *model = load_model(tiny_model_path("llama").text, (infer_model_options){0});
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    model->placement.devices.all[0].backend->free_bytes = little_is_free;
    infer_peak_rates rates = {sizeof rates};
    assert_int_equal(infer_engine_measure_peak_rates(&rates, engine, 0, NULL), INFER_ERROR_MEMORY);
    infer_engine_free(engine);
    infer_model_free(model);
}

static void bad_arguments_and_a_lack_of_memory_are_errors(void **state) {
    (void)state;
    counting_allocator allocator;
    counting_allocator_init(&allocator);
    infer_model *model =
        load_model(tiny_model_path("llama").text, (infer_model_options){.allocator = &allocator.hook});
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    infer_peak_rates limits = {sizeof limits};
    assert_int_equal(infer_engine_start_profile(NULL, NULL), INFER_ERROR_ARGUMENT);
    assert_null(infer_engine_get_profile_entry(NULL, 0));
    infer_engine_stop_profile(NULL);
    assert_int_equal(infer_engine_measure_peak_rates(NULL, engine, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_engine_measure_peak_rates(&limits, NULL, 0, NULL), INFER_ERROR_ARGUMENT);
    assert_int_equal(infer_engine_measure_peak_rates(&(infer_peak_rates){0}, engine, 0, NULL),
                     INFER_ERROR_ARGUMENT);

    assert_int_equal(infer_engine_measure_peak_rates(&limits, engine, 1, NULL), INFER_ERROR_ARGUMENT);

    allocator.fail_at = allocator.n_calls + 1;
    allocator.keep_failing = true;
    assert_int_equal(infer_engine_measure_peak_rates(&limits, engine, 0, NULL), INFER_ERROR_MEMORY);
    assert_int_equal(infer_engine_start_profile(engine, NULL), INFER_ERROR_MEMORY);
    allocator.fail_at = 0;
    assert_int_equal(run_request(engine, make_request(0, 3, 2)).n_tokens, 2);
    assert_int_equal(infer_engine_start_profile(engine, NULL), INFER_OK);
    infer_engine_free(engine);
    infer_model_free(model);
    assert_int_equal(allocator.n_live, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_profile_holds_the_steps_between_start_and_stop),
        cmocka_unit_test(peak_rates_are_not_measured_in_the_last_free_memory),
        cmocka_unit_test(bad_arguments_and_a_lack_of_memory_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
