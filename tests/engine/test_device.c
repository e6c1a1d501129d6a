/* What a host sees of the device: a layer that yields, and threads that are lowered. The linker hands the
 * library this file's layers in place of its own. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/kernels.h"
#include "cpu/layers.h"
#include "host.h"

static void attend_to_nothing(const attention_split *split) {
    memset(split->results, 0, (size_t)split->n_queries * partial_attention_bytes(split->layout.values.size));
}

static void install_broken(cpu_kernels *table) {
    infer_cpu_layer_generic(table);
    table->attend = attend_to_nothing;
}

const cpu_layer *layers_with_a_broken_one(void) __asm__("__wrap_infer_cpu_layers");

const cpu_layer *layers_with_a_broken_one(void) {
    static const cpu_layer layers[] = {
        {"generic", infer_cpu_layer_generic}, {"broken", install_broken, 0, true}, {NULL}};
    return layers;
}

enum {
    MAX_LOG_BYTES = 256
};

static void append_warning(void *user, infer_log_level level, const char *message) {
    char *log = user;
    if (level == INFER_LOG_WARNING)
        snprintf(log + strlen(log), MAX_LOG_BYTES - strlen(log), "%s\n", message);
}

static void expect_generic(infer_model_options options) {
    infer_model *model = load_model(tiny_model_path("llama").text, options);
    assert_string_equal(infer_model_get_info(model)->kernel_layer, "generic");
    infer_model_free(model);
}

static void a_model_loads_on_the_next_layer_with_a_warning(void **state) {
    (void)state;
    char log[MAX_LOG_BYTES] = "";
    expect_generic((infer_model_options){.isa = "generic", .log = append_warning, .user = log});
    assert_string_equal(log, "");
    expect_generic((infer_model_options){.log = append_warning, .user = log});
    assert_string_equal(log,
                        "the broken kernels yield to generic: they failed their self-check on attention\n");
    expect_generic((infer_model_options){0});
}

static void an_engine_fits_its_threads_to_its_creators_affinity(void **state) {
    (void)state;
    infer_model *model = load_model(tiny_model_path("llama").text, (infer_model_options){.n_threads = 2});
    cpu_set_t saved, one;
    assert_int_equal(sched_getaffinity(0, sizeof saved, &saved), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    unsetenv("OMP_DYNAMIC");
    infer_engine *engine = create_engine(model, (infer_engine_options){0});
    assert_int_equal(sched_setaffinity(0, sizeof saved, &saved), 0);
    assert_int_equal(infer_engine_get_stats(engine)->n_threads, 1);
    infer_engine_free(engine);
    infer_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_engine_fits_its_threads_to_its_creators_affinity),
                                       cmocka_unit_test(a_model_loads_on_the_next_layer_with_a_warning)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
