/* A model that is run one op at a time gives the engine's logits, bit for bit. */
#include <math.h>
#include <stdlib.h>

#include "engine/host.h"
#include "quantize/calibrate_op.h"
#include "quantize/inputs.h"
#include "quantize/score.h"

enum {
    N_SEQUENCES = 2,
    LENGTH = 70, /* three pages, and beyond the models' windows */
    N_ROWS = N_SEQUENCES * LENGTH
};

/* clang-format off */
static const char *const models[] = {
    "gemma3", "gpt2", "gptneox", "llama", "llama-rope-freqs", "llama-tied-biases", "mistral-window", "mixtral",
    "phi3", "phi3-longrope-long", "qwen2", "qwen3", "qwen35", "qwen3moe", "qwen3moe-stacked-unnormalized",
    "bitnet", "bitnet-packed", "deepseek2-lite", "deepseek2-v3", "gemma2", "gemma4", "gemma4-experts",
    "gemma4-shared", "gpt-oss", "gpt-oss-mxfp4", "mistral3", "qwen2moe", "qwen35moe", "smollm3"};
/* clang-format on */

typedef struct all_logits {
    float rows[N_ROWS][N_VOCAB];
} all_logits;

static int32_t tokens[N_ROWS];
static const token_set text = {tokens, N_SEQUENCES, LENGTH};
static all_logits expected, found;
static infer_error error;

static test_path checkpoint_path(const char *name) {
    test_path path = tiny_model_path(name);
    *strrchr(path.text, '.') = '\0';
    return path;
}

static test_path convert(const char *name, const char *type) {
    const test_path path = scratch_path("model.gguf");
    const convert_options options = {type, .pure = true, .n_threads = 1};
    assert_ok(infer_convert(path.text, checkpoint_path(name).text, &options, &error), error);
    return path;
}

static void run_engine(all_logits *out, const char *path, int32_t activation_bits) {
    infer_model *model =
        load_model(path, (infer_model_options){.context_length = DEFAULT_CHUNK_TOKENS, .devices = "none"});
    infer_engine *engine = create_engine(model, (infer_engine_options){.activation_bits = activation_bits});
    for (int32_t row = 0; row < N_ROWS;) {
        if (row % LENGTH == 0)
            submit(engine,
                   &(infer_request){.size = sizeof(infer_request),
                                    .tokens = tokens + row,
                                    .n_tokens = LENGTH,
                                    .flags = INFER_REQUEST_PROMPT_ONLY | INFER_REQUEST_PROMPT_LOGITS});
        step(engine);
        for (const infer_event *event; (event = infer_engine_next_event(engine));)
            if (event->kind == INFER_EVENT_PROMPT)
                memcpy(out->rows[row++], event->logits, sizeof out->rows[0]);
    }
    infer_engine_free(engine);
    infer_model_free(model);
}

static staged_model *open_staged(const char *path, int32_t n_threads) {
    model_source *source;
    staged_model *model;
    assert_ok(infer_source_open(&source, path, &error), error);
    assert_ok(infer_stage_open(&model, source, n_threads, &error), error);
    assert_int_equal(model->n_threads, n_threads);
    return model;
}

static void close_staged(staged_model *model) {
    model_source *source = (model_source *)model->source;
    infer_stage_close(model);
    source->close(source);
}

static void take_logits(all_logits *out, const staged_model *model, const stream *s,
                        const encoded_tensor *stand_ins, bool rounds_activations) {
    output_head *head;
    assert_ok(infer_head_bind(&head, model, stand_ins, rounds_activations, &error), error);
    for (int32_t row = 0; row < N_ROWS; row += HEAD_ROWS) {
        const int32_t n_rows = N_ROWS - row < HEAD_ROWS ? N_ROWS - row : HEAD_ROWS;
        memcpy(out->rows[row], infer_head_logits(head, s, row, n_rows), (size_t)n_rows * sizeof out->rows[0]);
    }
    infer_head_unbind(head);
}

/* Halfway, a copy of the stream takes over. */
static void run_staged(all_logits *out, const char *path, int32_t n_threads, const encoded_tensor *stand_ins,
                       bool rounds_activations) {
    staged_model *model = open_staged(path, n_threads);
    const size_t n_ops = infer_stage_output_op(model);
    stream s, copy;
    assert_ok(infer_stream_create(&s, model, text, &error), error);
    for (size_t i = 0; i < n_ops; i++) {
        assert_ok(infer_stage_step(&s, model, i, stand_ins, rounds_activations, &error), error);
        if (i == n_ops / 2) {
            assert_ok(infer_stream_copy(&copy, model, &s, &error), error);
            infer_stream_release(&s, model);
            s = copy;
        }
    }
    size_t n_alive = 0;
    for (size_t id = 0; id < model->graph->n_values; id++)
        n_alive += s.values[id] != NULL;
    assert_int_equal(n_alive, 1);
    take_logits(out, model, &s, stand_ins, rounds_activations);
    infer_stream_release(&s, model);
    close_staged(model);
}

static void assert_same_logits(const char *name, const char *how) {
    for (int32_t row = 0; row < N_ROWS; row++)
        for (int32_t token = 0; token < N_VOCAB; token++)
            if (found.rows[row][token] != expected.rows[row][token])
                fail_msg("%s, %s: row %d has %.9g, not %.9g", name, how, row, found.rows[row][token],
                         expected.rows[row][token]);
}

static void checkpoints_run_exactly(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT(models); i++) {
        run_engine(&expected, convert(models[i], "F32").text, 16);
        run_staged(&found, checkpoint_path(models[i]).text, 1, NULL, false);
        assert_same_logits(models[i], "from its checkpoint");
    }
}

static void quantized_files_run_with_either_activations(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT(models); i++) {
        const test_path path = convert(models[i], i % 4 < 2 ? "Q4_0" : "W4A4");
        const bool rounds = i % 2 == 0;
        run_engine(&expected, path.text, rounds ? 0 : 16);
        run_staged(&found, path.text, i % 3 == 0 ? 3 : 1, NULL, rounds);
        assert_same_logits(models[i], rounds ? "rounded" : "exact");
    }
}

static const float *make_column_map(arena *memory, size_t n_cols, size_t shift) {
    float *map = infer_arena_alloc(memory, COLUMN_MAP_ROWS * n_cols, sizeof *map);
    for (size_t col = 0; col < n_cols; col++) {
        map[col] = (float)((col + shift) % n_cols);
        map[n_cols + col] = col % 2 ? 0.75f : 1.25f;
    }
    return map;
}

static void stand_ins_run_as_the_file_that_they_make(void **state) {
    (void)state;
    const convert_options options = {"Q5_0", .n_threads = 1};
    const test_path path = scratch_path("finished.gguf");
    for (size_t i = 0; i < COUNT(models); i++) {
        const test_path in = checkpoint_path(models[i]);
        conversion c;
        output_file *file;
        arena memory = {0};
        assert_ok(infer_convert_open(&c, in.text, &options, &error), error);
        assert_ok(infer_convert_open_output(&file, &c, path.text, &error), error);
        assert_ok(infer_convert_choose_types(&c, &error), error);
        encoded_tensor *stand_ins = infer_arena_alloc(&memory, c.source->n_tensors, sizeof *stand_ins);
        for (size_t t = 0; t < c.source->n_tensors; t++) {
            const type_info *type =
                c.is_free[t] ? infer_type_info(t % 2 ? TYPE_Q4_1 : TYPE_Q8_0) : c.types[t];
            assert_ok(infer_convert_encode(&stand_ins[t], &memory, &c, t, type, &error), error);
            if (c.is_free[t] && t % 3 != 0 &&
                str_starts_with(str_from(c.source->tensors[t].name), str_from("blk.")))
                stand_ins[t].column_map =
                    make_column_map(&memory, (size_t)c.source->tensors[t].shape[0], t / 4);
        }
        assert_ok(infer_convert_write(file, &c, stand_ins, &error), error);
        run_engine(&expected, path.text, 0);
        run_staged(&found, in.text, 1, stand_ins, true);
        assert_same_logits(models[i], "with stand-ins");
        infer_arena_release(&memory);
        infer_output_close(file);
        infer_convert_close(&c);
    }
}

/* Takes a calibration's quantized stream to the logits, and writes its file. No matrix may need a journal. */
static void run_calibrator(all_logits *out, const char *path, const char *in, const char *type) {
    const convert_options options = {type, .pure = true, .embedding_type = "F32", .output_type = "F32",
                                     .n_threads = 1};
    conversion c;
    output_file *file;
    staged_model *model;
    assert_ok(infer_convert_open(&c, in, &options, &error), error);
    assert_ok(infer_convert_open_output(&file, &c, path, &error), error);
    assert_ok(infer_convert_choose_types(&c, &error), error);
    assert_ok(infer_convert_write(file, &c, NULL, &error), error);
    assert_ok(infer_stage_open(&model, c.source, 1, &error), error);
    calibrator walker = {&c, model, &(sublayer_list){0}, text,
                         .stand_ins = infer_alloc(NULL, c.source->n_tensors, sizeof(encoded_tensor))};
    for (int i = 0; i < N_STREAMS; i++)
        assert_ok(infer_stream_create(&walker.streams[i], model, text, &error), error);
    for (size_t i = 0; i < infer_stage_output_op(model); i++)
        assert_ok(infer_calibrate_op(&walker, i, &error), error);
    take_logits(out, model, &walker.streams[QUANTIZED], NULL, false);
    for (int i = 0; i < N_STREAMS; i++)
        infer_stream_release(&walker.streams[i], model);
    infer_release(NULL, walker.stand_ins);
    infer_stage_close(model);
    infer_output_close(file);
    infer_convert_close(&c);
}

static void calibration_runs_what_it_leaves_alone_as_that_is_written(void **state) {
    (void)state;
    const test_path path = scratch_path("finished.gguf");
    const struct {
        test_path in;
        const char *type;
    } cases[] = {{checkpoint_path("llama"), "BF16"},
                 {checkpoint_path("mixtral"), "F16"},
                 {convert("qwen3moe", "Q8_0"), "F32"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        run_calibrator(&found, path.text, cases[i].in.text, cases[i].type);
        run_engine(&expected, path.text, 0);
        assert_same_logits(cases[i].in.text, cases[i].type);
    }
}

/* Runs the ops up to the first of a kind, whose inputs stay in the stream beside its output. */
static const op *run_through(stream *s, const staged_model *model, op_kind kind) {
    const op *node = model->graph->ops;
    assert_ok(infer_stream_create(s, model, text, &error), error);
    for (; node->kind != kind; node++)
        assert_ok(infer_stage_step(s, model, (size_t)(node - model->graph->ops), NULL, false, &error), error);
    bound_op *bound;
    assert_ok(infer_stage_bind(&bound, model, node, NULL, false, &error), error);
    assert_ok(infer_stage_run(bound, s, &error), error);
    infer_stage_unbind(bound);
    return node;
}

static void each_heads_inputs_make_its_output(void **state) {
    (void)state;
    staged_model *model = open_staged(checkpoint_path("deepseek2-lite").text, 1);
    stream s;
    const op *node = run_through(&s, model, OP_LINEAR_BY_HEAD);
    const tensor_rows *m = &node->by_head.matrix->rows;
    const int32_t width = m->n_matrices * m->n_rows;
    float *weights = infer_alloc(NULL, (size_t)m->n_cols, sizeof *weights);
    for (int32_t head = 0; head < m->n_matrices; head++) {
        input_rows x;
        assert_ok(infer_inputs_gather(&x, &(input_query){model, node, 0, head}, &s, &error), error);
        assert_int_equal(x.n_rows, N_ROWS);
        for (int32_t row = head * m->n_rows; row < (head + 1) * m->n_rows; row++) {
            assert_ok(infer_stage_read_row(weights, model, node->by_head.matrix, row, &error), error);
            for (int32_t i = 0; i < N_ROWS; i++) {
                double sum = 0;
                for (int32_t col = 0; col < m->n_cols; col++)
                    sum += (double)weights[col] * x.data[i * m->n_cols + col];
                assert_true(fabs(sum - s.values[node->outputs[0]][i * width + row]) < 1e-4);
            }
        }
        infer_inputs_release(&x);
    }
    infer_release(NULL, weights);
    infer_stream_release(&s, model);
    close_staged(model);
}

/* Takes one expert's share away from the op's output. */
static void subtract_expert(float *output, const input_query *query, const stream *s) {
    const op_weight down = infer_stage_expert(query->node->experts.down.matrix, query->matrix);
    const model_source *source = query->model->source;
    input_rows hidden;
    assert_ok(infer_inputs_gather(&hidden, query, s, &error), error);
    float *weights = infer_alloc(NULL, (size_t)hidden.n_cols, sizeof *weights);
    const int64_t start = query->routes->starts[query->matrix];
    const op_weight *bias = query->node->experts.down.bias;
    float *biases = infer_alloc(NULL, (size_t)down.rows.n_rows, sizeof *biases);
    if (bias)
        assert_ok(infer_stage_read_row(biases, query->model, bias, query->matrix, &error), error);
    for (int32_t row = 0; row < down.rows.n_rows; row++) {
        assert_ok(source->read_rows(weights, source, infer_stage_tensor_of(query->model, &down),
                                    infer_stage_source_row(query->model, &down, row), 1, &error),
                  error);
        for (int64_t i = 0; i < hidden.n_rows; i++) {
            double sum = biases[row];
            for (int32_t col = 0; col < hidden.n_cols; col++)
                sum += (double)weights[col] * hidden.data[i * hidden.n_cols + col];
            output[query->routes->rows[start + i] * down.rows.n_rows + row] -=
                (float)sum * query->routes->shares[start + i];
        }
    }
    infer_release(NULL, biases);
    infer_release(NULL, weights);
    infer_inputs_release(&hidden);
}

static void the_experts_inputs_add_up_to_their_output(void **state) {
    (void)state;
    const char *const names[] = {"mixtral", "qwen3moe-stacked-unnormalized", "deepseek2-v3", "gpt-oss"};
    for (size_t i = 0; i < COUNT(names); i++) {
        staged_model *model = open_staged(checkpoint_path(names[i]).text, 1);
        stream s;
        const op *node = run_through(&s, model, OP_EXPERTS);

        routing routes;
        assert_ok(infer_inputs_route(&routes, model, node, &s, &error), error);
        float *output = s.values[node->outputs[0]];
        for (int32_t expert = 0; expert < model->graph->widths[node->inputs[2]]; expert++)
            subtract_expert(output, &(input_query){model, node, EXPERT_DOWN, expert, &routes}, &s);
        /* What is left is the residual. Values are of order 1, and sums have a few hundred terms. */
        for (int32_t at = 0; at < N_ROWS * model->graph->widths[node->outputs[0]]; at++)
            assert_true(fabsf(output[at] - s.values[node->inputs[1]][at]) < 1e-4f);
        infer_inputs_release_routing(&routes);
        infer_stream_release(&s, model);
        close_staged(model);
    }
}

int main(void) {
    setenv("OMP_DYNAMIC", "false", 0); /* run every thread asked for */
    for (int32_t i = 0; i < N_ROWS; i++)
        tokens[i] = (i * i * 7 + i * 31 + 5) % 283;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checkpoints_run_exactly),
        cmocka_unit_test(quantized_files_run_with_either_activations),
        cmocka_unit_test(stand_ins_run_as_the_file_that_they_make),
        cmocka_unit_test(calibration_runs_what_it_leaves_alone_as_that_is_written),
        cmocka_unit_test(each_heads_inputs_make_its_output),
        cmocka_unit_test(the_experts_inputs_add_up_to_their_output),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
