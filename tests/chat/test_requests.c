/* What goes into a template, and which bytes of the prompt are the template's own. */
#include "chat/render.h"

#include "base/memory.h"

#define HELLO "{\"messages\": [{\"role\": \"user\", \"content\": \"hi\"}]}"
#define BOM   "\xEF\xBB\xBF"

static void the_template_is_the_override_or_the_files_or_chatml(void **state) {
    (void)state;
    const char *with_tools = "{\"messages\": [], \"tools\": [{}]}";
    chat_format format = {str_from("plain"), str_from("tools")};
    assert_renders(&format, chat_of(NULL, HELLO), "plain");
    assert_renders(&format, chat_of(NULL, "{\"messages\": [], \"tools\": []}"), "plain");
    assert_renders(&format, chat_of(NULL, with_tools), "tools");
    assert_renders(&format, chat_of("mine", with_tools), "mine");
    assert_renders(&format, chat_of(BOM "mine\r\n", BOM HELLO "\r\n"), "mine");
    format.tool_use_source = (str){0};
    assert_renders(&format, chat_of(NULL, with_tools), "plain");

    infer_chat chat = chat_of(NULL, HELLO);
    assert_renders(&test_format, chat, "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n");
    chat.flags = INFER_CHAT_NO_GENERATION_PROMPT;
    assert_renders(&test_format, chat, "<|im_start|>user\nhi<|im_end|>\n");
}

static void variables_come_from_every_source(void **state) {
    (void)state;
    infer_chat chat = chat_of("{{ a, b, c, tools is defined, add_generation_prompt, bos_token, eos_token }}",
                              "{\"messages\": [], \"b\": 2, \"c\": 2, \"add_generation_prompt\": false,"
                              " \"chat_template_kwargs\": {\"c\": 3, \"bos_token\": \"x\"}}");
    chat.variables_json = "{\"a\": 1, \"b\": 1, \"c\": 1}";
    chat.variables_json_length = strlen(chat.variables_json);
    assert_renders(&test_format, chat, "(1, 2, 3, False, True, '<s>', '</s>')");

    chat = chat_of("{{ strftime_now('%Y') | int >= 2025 }}", HELLO);
    assert_renders(&test_format, chat, "False");
    chat.unix_time = 0;
    assert_renders(&test_format, chat, "True");
}

static void messages_may_hold_any_bytes(void **state) {
    (void)state;
    static const char content[] = " \x80\xFF\0a\xE2\x82 ";
    static const char expected[] =
        "hi|HI|\"hi\"|||\"\"|"
        "\x80\xFF\0a\xE2\x82| \x80\xFF\0A\xE2\x82 |\" \x80\xFF\\u0000a\xE2\x82 \"|";
    const infer_message messages[] = {{"assistant", NULL, 0}, {"user", content, sizeof content - 1}};
    infer_chat chat = chat_of("{% for m in messages %}{{ m.content | trim }}|{{ m.content | upper }}|"
                              "{{ m.content[::-1][::-1] | tojson }}|{% endfor %}",
                              HELLO);
    chat.messages = messages;
    chat.n_messages = COUNT(messages);
    rendered_chat prompt;
    infer_error error;
    assert_ok(infer_chat_render(&prompt, &test_format, &chat, NULL, &error), error);
    assert_int_equal(prompt.length, sizeof expected - 1);
    assert_memory_equal(prompt.text, expected, sizeof expected);
    infer_chat_release(&prompt, NULL);
}

static void malformed_requests_name_the_fault(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {NULL, "no \"messages\""},
        {"{}", "no \"messages\""},
        {"", "invalid JSON in the request"},
        {"{\n \"messages\": [,]}", "line 2, column 15"},
        {"[]", "must be a JSON object, not a list"},
        {"{\"messages\": \"hi\"}", "\"messages\" must be a list"},
        {"{\"messages\": [{\"role\": \"user\"}, 1]}", "messages[1] must be an object"},
        {"{\"messages\": [{\"content\": \"hi\"}]}", "messages[0].role"},
        {"{\"messages\": [{\"role\": \"assistant\", \"tool_calls\": 1}]}", "messages[0].tool_calls"},
        {"{\"messages\": [], \"tools\": {}}", "\"tools\" must be a list"},
        {"{\"messages\": [], \"chat_template_kwargs\": 1}", "\"chat_template_kwargs\" must be an object"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_fails(chat_of("", cases[i][0]), INFER_ERROR_ARGUMENT, cases[i][1]);

    infer_chat chat = chat_of("", HELLO);
    chat.n_messages = 1;
    assert_fails(chat, INFER_ERROR_ARGUMENT, "messages is NULL");
    chat.messages = &(infer_message){NULL, "hi", 2};
    assert_fails(chat, INFER_ERROR_ARGUMENT, "messages[0].role is NULL");
    chat = chat_of("", HELLO);
    chat.variables_json = "{a}";
    chat.variables_json_length = 3;
    assert_fails(chat, INFER_ERROR_ARGUMENT, "invalid JSON in the template variables");
}

static void faults_of_the_template_name_their_line(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a\r\n{# \n #}\n{% include 'b' %}", "line 4: the tag 'include' is not supported"},
        {"{{ 'a\nb' }}\n{{ 1 | urlize }}", "line 3: 'urlize' is not supported"},
        {"{% macro m() %}\n{{ 1 +\n a.b }}{% endmacro %}\n{{ m() }}", "line 3: 'a' is undefined"},
        {"\n{{ [1] | select }}", "line 2: printing a generator is not supported"},
        {"{{ 1 | nothing }}", "line 1: the filter 'nothing' is not supported"},
        {"{{ range(3).stop }}", "line 1: the attribute 'stop' of a range is not supported"},
        {"{% for m in messages if m %}{% do messages.pop() %}{% endfor %}", "line 1: changing the list"},
        {"{{ 'a'.encode() }}", "line 1: 'encode' is not supported"},
        {"{{ '&copy;' | striptags }}", "line 1: the entity '&copy' is not supported"},
        {"{{ 2 ** 64 }}", "line 1: an integer beyond 64 bits is not supported"},
        {"{{ strftime_now('%Q') }}", "line 1: the format '%Q' is not supported"},
        {"{{ '{:0=9,}'.format(1234) }}", "line 1: the format '0=9,' is not supported"},
        {"{{ 1e25 | round(-24) }}", "line 1: rounding to a unit above 1e22 is not supported"},
        {"{{ '%c' % 0xD800 }}", "line 1: 55296 is not a character"},
        {"{{ 1 | from_json }}", "line 1: expected a string"},
        {"{{ '[' | from_json }}", "line 1: 'from_json' met invalid JSON"},
        {"{{ raise_exception('No ' ~ messages[0].role ~ '!') }}", "refused the conversation: No user!"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_fails(chat_of(cases[i][0], HELLO), INFER_ERROR_TEMPLATE, cases[i][1]);
}

static const char openai_request[] =
    "{\"messages\": [{\"role\": \"developer\", \"content\": [{\"type\": \"text\", \"text\": \"a\"},"
    " {\"type\": \"text\", \"text\": \"b\"}]}, {\"role\": \"assistant\", \"content\": null,"
    " \"tool_calls\": [{\"function\": {\"arguments\": \"{\\\"x\\\":1}\"}}]}]}";

#define ARGUMENTS "messages[1].tool_calls[0].function.arguments"
#define SUMMARY   "{{ messages[0].role, messages[0].content | length, messages[1].content, " ARGUMENTS " }}"

static void messages_are_rewritten_only_for_a_template_that_fails(void **state) {
    (void)state;
    assert_renders(&test_format, chat_of(SUMMARY, openai_request),
                   "('developer', 2, Undefined, '{\"x\":1}')");
    assert_renders(&test_format, chat_of("{{ " ARGUMENTS " | items | list }}" SUMMARY, openai_request),
                   "[('x', 1)]('system', 3, '', {'x': 1})");
    assert_renders(&test_format, chat_of("{{ messages[0].content + " ARGUMENTS " }}", openai_request),
                   "a\nb{\"x\":1}");
    assert_fails(chat_of("{{ raise_exception(messages[0].role) }}", openai_request), INFER_ERROR_TEMPLATE,
                 "developer");
}

/* jinja2 renders these as they are given, so a rewrite would lead to another prompt than jinja2's. */
static void an_unsupported_construct_is_not_dodged_by_a_rewrite(void **state) {
    (void)state;
    static const char *const sources[] = {
        "{{ 'a' | urlize if messages[0].role == 'developer' }}",
        "{{ 2 ** 64 if messages[0].role == 'developer' }}",
        "{{ '%E' % 1 if messages[0].role == 'developer' }}",
        "{{ range(1) if messages[0].role == 'developer' }}",
    };
    for (size_t i = 0; i < COUNT(sources); i++)
        assert_fails(chat_of(sources[i], openai_request), INFER_ERROR_TEMPLATE, "is not supported");
}

static void null_fields_go_unless_the_template_then_fails(void **state) {
    (void)state;
    const char *request =
        "{\"messages\": [{\"role\": \"assistant\", \"tool_calls\": null, \"content\": null}]}";
    assert_renders(&test_format, chat_of("{{ messages[0] | list }}", request), "['role']");
    assert_renders(&test_format,
                   chat_of("{{ messages[0].content + '' if messages[0].content is not none }}"
                           "{{ messages[0] | list }}",
                           request),
                   "['role', 'tool_calls', 'content']");
    assert_renders(&test_format, chat_of("{{ messages[0].content + '' }}{{ messages[0] | list }}", request),
                   "['role', 'content']");
}

static void reasoning_goes_by_each_of_its_names(void **state) {
    (void)state;
    const char *request = "{\"messages\": [{\"role\": \"assistant\", \"reasoning\": \"a\"},"
                          " {\"role\": \"assistant\", \"reasoning_content\": \"b\", \"thinking\": \"c\"}]}";
    assert_renders(
        &test_format,
        chat_of("{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }}{% endfor %}", request),
        "aabc");
}

/* Puts the request's bytes between ‹ and ›. */
static str_buffer mark_origins(const rendered_chat *prompt) {
    str_buffer marked = {0};
    bool was_ours = true;
    for (size_t i = 0; i <= prompt->length; i++) {
        bool is_ours = i == prompt->length || prompt->from_template[i];
        const char *mark = is_ours == was_ours ? "" : is_ours ? "›" : "‹";
        assert_true(infer_str_append(&marked, mark, strlen(mark)));
        assert_true(infer_str_append(&marked, prompt->text + i, i < prompt->length));
        was_ours = is_ours;
    }
    return marked;
}

static void every_byte_keeps_its_origin(void **state) {
    (void)state;
    const char *request = "{\"messages\": [{\"role\": \"user\", \"content\": \"user\"}, {\"role\": \"end\"}],"
                          " \"s\": \" a,é \", \"n\": 7, \"d\": {\"k\": [true, \"\\n\"]}, \"f\": \"<%s>\"}";
    static const char *const cases[][2] = {
        {"{{ bos_token }}x{{ s }}{{ eos_token }}", "<s>x‹ a,é ›</s>"},
        {"{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.content }}{% endfor %}",
         "<|user|>‹user›<|‹end›|>"},
        {"{{ messages[0].role | upper }}{{ messages[1].role | capitalize }}", "USER‹End›"},
        {"{{ ('<' ~ s ~ '>')[2:] }}{{ ('<' + s)[::-1] }}{{ (s + '|')[-1] * 2 }}", "‹a,é ›>‹ é,a ›<||"},
        {"{{ s.split(',') | map('trim') | join('|') }}{{ '|'.join(s.partition(',')) }}",
         "‹a›|‹é a›|‹,›|‹é ›"},
        {"{{ s.replace(',', '<x>') }}{{ '<x>' | replace('x', s | trim) }}", "‹ a›<x>‹é ›<‹a,é›>"},
        {"{{ ('x' ~ s) | upper }}{{ ('x' ~ s) | list | reverse | join }}", "X‹ A,É  é,a ›x"},
        {"{{ d | tojson }}|{{ d }}|{{ ('x' ~ s) | tojson }}",
         "‹{\"k\": [true, \"\\n\"]}›|‹{'k': [True, '\\n']}›|‹\"›x‹ a,é \"›"},
        {"{% for k in d %}{{ k }}|{{ loop.index }}{% endfor %}", "‹k›|1"},
        {"{{ n }}|{{ -n + 1 }}|{{ 1 + 1 }}|{{ n | string | int }}|{{ (n / 2) | round }}",
         "‹7›|‹-6›|2|‹7›|‹4.0›"},
        {"{{ '<%s|%d>' % (s, n) }}{{ '<{}>'.format(s) }}{{ f % 'x' }}", "<‹ a,é ›|‹7›><‹ a,é ›>‹<›x‹>›"},
        {"{{ '%c' % (s | length + 55) }}|{{ strftime_now(f[0] ~ '%Y') }}", "‹<›|‹<›2024"},
        {"{{ ('x\n' ~ s ~ d.k[1] ~ 'y') | indent(1) }}{{ (f ~ '<') | e }}",
         "x\n ‹ a,é \n› y‹&lt;%s&gt;›&lt;"},
        {"{{ ('x' ~ s) | wordwrap(3) }}|{{ ['x', s] | pprint }}", "x‹\na,é›|‹['›x‹', ' a,é ']›"},
        {"{{ ('x' ~ s) | urlencode }}|{{ {'x': f} | xmlattr }}", "x‹%20a%2C%C3%A9%20›|‹ ›x‹=\"&lt;%s&gt;\"›"},
        {"{{ ('&lt;&#6' ~ n ~ ';<i>x') | striptags }}|{{ n | filesizeformat }}", "<‹C›x|‹7 Bytes›"},
        {"{{ (d | tojson | from_json) | first }}{{ '[\"x\"]' | from_json | first }}", "‹k›x"},
        {"{% macro m(x) %}<{{ x }}{{ caller() }}>{% endmacro %}{% set n = namespace() %}"
         "{% set n.a | trim %} {% call m(s) %}|{% endcall %} {% endset %}{{ n.a }}",
         "<‹ a,é ›|>"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        infer_chat chat = chat_of(cases[i][0], request);
        rendered_chat prompt;
        infer_error error;
        assert_ok(infer_chat_render(&prompt, &test_format, &chat, NULL, &error), error);
        str_buffer marked = mark_origins(&prompt);
        assert_string_equal(marked.data, cases[i][1]);
        infer_str_release(&marked);
        infer_chat_release(&prompt, NULL);
    }
}

static infer_status render_with(const infer_allocator *allocator, void *user) {
    rendered_chat prompt;
    infer_status status = infer_chat_render(&prompt, &test_format, user, allocator, NULL);
    assert_true((status == INFER_OK) == (prompt.text != NULL));
    infer_chat_release(&prompt, allocator);
    return status;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    /* It needs many of the arena's chunks, some in the middle of reading JSON, and a second attempt. */
    infer_chat chat = chat_of("{{ range(2000) | list | tojson | from_json | map('string') | sort | join }}"
                              "{{ " ARGUMENTS " | items | list }}",
                              openai_request);
    sweep_allocation_failures(render_with, &chat);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_template_is_the_override_or_the_files_or_chatml),
        cmocka_unit_test(variables_come_from_every_source),
        cmocka_unit_test(messages_may_hold_any_bytes),
        cmocka_unit_test(malformed_requests_name_the_fault),
        cmocka_unit_test(faults_of_the_template_name_their_line),
        cmocka_unit_test(messages_are_rewritten_only_for_a_template_that_fails),
        cmocka_unit_test(an_unsupported_construct_is_not_dodged_by_a_rewrite),
        cmocka_unit_test(null_fields_go_unless_the_template_then_fails),
        cmocka_unit_test(reasoning_goes_by_each_of_its_names),
        cmocka_unit_test(every_byte_keeps_its_origin),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
