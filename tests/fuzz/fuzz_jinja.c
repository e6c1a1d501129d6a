/* Templates and requests. An input is a byte of flags, a template, a request and further variables. In place
 * of a template, a path of the server makes the request its body. */
#include "fuzz/harness.h"

#include "calls/replies.h"
#include "chat/render.h"
#include "infer/serve/postbox.h"
#include "infer/serve/routes.h"

enum {
    CHAT_FLAGS = INFER_CHAT_NO_GENERATION_PROMPT | INFER_CHAT_OPENAI,
    RENDERS_TWICE = 1 << 2
};

static str_buffer servers_template;
static postbox box;
static server host = {.postbox = &box};

void set_up_target(void) {
    infer_error error;
    assert_ok(postbox_open(&box, &error), error);
    servers_template = read_template("qwen");
    infer_model *model = load_vocabulary(MARKERS_ADDED, NULL);
    host.service = (service){model,
                             infer_model_get_info(model),
                             .name = "model",
                             .longest_prompt = 1024,
                             .chat = chat_of(servers_template.data, NULL),
                             .sampling = {sizeof(infer_sampling)},
                             .has_seed = true,
                             .max_tokens = -1};
}

/* All that happens before the engine. A request that is ready for it is turned away there. */
static void serve(const handler *h, str body) {
    exchange x = {.server = &host,
                  .service = &host.service,
                  .handler = h,
                  .body = {NULL, (char *)body.data, body.length}};
    json_t *request = NULL;
    infer_error error = {0};
    infer_status status = fields_parse(&request, body, &error);
    if (status == INFER_OK)
        status = h->prepare(&x, request, &error);
    json_decref(request);
    if (status == INFER_OK && x.n_tasks > 0)
        status = FAIL(&error, INFER_ERROR_CONTEXT, "there is no engine");
    if (status == INFER_OK)
        exchange_complete(&x);
    else
        exchange_fail(&x, &error);

    parcel answer;
    assert_ptr_equal(postbox_collect(&answer, &box), &x);
    json_t *json = json_loadb(answer.bytes.text.data, answer.bytes.text.length, JSON_ALLOW_NUL, NULL);
    assert_true(json_is_object(json));
    assert_in_range(answer.status, 200, 499);
    assert_int_equal(answer.status == 200, succeeded(status, &error));
    json_decref(json);
    writer_release(&answer.bytes);
}

static str text_of(const rendered_chat *prompt) {
    return (str){prompt->text, prompt->length};
}

static void assert_renders_again(const infer_chat *chat, const rendered_chat *first) {
    rendered_chat second;
    infer_error error;
    assert_ok(infer_chat_render(&second, &test_format, chat, fuzz_allocator, &error), error);
    assert_same_text(text_of(&second), text_of(first));
    assert_true(memcmp(second.from_template, first->from_template, first->length) == 0);
    infer_chat_release(&second, fuzz_allocator);
}

static void render(uint8_t flags, str source, str request, str variables) {
    const infer_chat chat = {.size = sizeof chat,
                             .request_json = request.length ? request.data : NULL,
                             .request_json_length = request.length,
                             .messages = &(infer_message){"user", "Go.", 3},
                             .n_messages = !request.length,
                             .variables_json = variables.length ? variables.data : NULL,
                             .variables_json_length = variables.length,
                             .template_source = source.data,
                             .template_source_length = source.length,
                             .unix_time = TEST_TIME,
                             .flags = flags & CHAT_FLAGS};
    rendered_chat prompt;
    infer_error error = {0};
    if (!CREATED(prompt.text, infer_chat_render(&prompt, &test_format, &chat, fuzz_allocator, &error),
                 &error))
        return;

    assert_int_equal(prompt.text[prompt.length], 0);
    assert_true(is_utf8(text_of(&prompt)) || !is_utf8(source));
    for (size_t i = 0; i < prompt.length; i++)
        assert_true(prompt.from_template[i] <= 1);
    if (flags & RENDERS_TWICE)
        assert_renders_again(&chat, &prompt);
    infer_chat_release(&prompt, fuzz_allocator);
}

void fuzz_one(str input) {
    const uint8_t flags = take_byte(&input);
    const str source = take_part(&input), request = take_part(&input), variables = take_part(&input);
    const route *r = route_find(&(const char *){NULL}, scratch_string(source));
    if (r && r->post)
        serve(r->post, request);
    else
        render(flags, source, request, variables);
}
