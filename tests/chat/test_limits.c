/* A hostile template meets a limit, and a long conversation does not. */
#include "chat/render.h"

#include "base/memory.h"

#define NO_MESSAGES   "{\"messages\": []}"
#define FOREVER(body) "{% for a in range(99999) %}{% for b in range(99999) %}" body "{% endfor %}{% endfor %}"

static void work_memory_and_output_are_bounded(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {FOREVER(""), "steps"},
        {"{% set s = 'abcd' * 250000 %}" FOREVER("{{ '' if s == s }}"), "steps"},
        {"{% set s = 'abcd' * 250000 %}" FOREVER("{{ '' if 'x' in s }}"), "steps"},
        {"{% set s = 'abcd' * 250000 %}" FOREVER("{{ s }}"), "bytes in one string"},
        {"{{ 'ab' * 2 ** 62 }}", "bytes in one string"},
        {"{{ 'a'.center(2 ** 62) }}", "bytes in one string"},
        {"{{ [1] | tojson(indent=2 ** 40) }}", "bytes in one string"},
        {"{% set n = namespace(s='a') %}" FOREVER("{% set n.s = n.s ~ n.s %}"), "bytes in one string"},
        {"{{ '\t'.expandtabs(2 ** 62) }}", "bytes in one string"},
        {"{{ [1] * 2 ** 62 }}", "bytes of memory"},
        {"{{ range(10 ** 9) }}", "items in a range"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_fails(chat_of(cases[i][0], NO_MESSAGES), INFER_ERROR_TEMPLATE, cases[i][1]);
}

/* ---- Nesting ---- */

typedef struct job {
    infer_chat chat;
    infer_error error;
} job;

static void *run_job(void *user) {
    job *work = user;
    rendered_chat prompt;
    infer_chat_render(&prompt, &test_format, &work->chat, NULL, &work->error);
    infer_chat_release(&prompt, NULL);
    return NULL;
}

static infer_error render_on_small_stack(const char *source, const char *request) {
    job work = {chat_of(source, request)};
    run_on_small_stack(run_job, &work);
    return work.error;
}

#define CYCLES                                                                                               \
    "{% set a = [] %}{% set b = [] %}{% set d = {} %}{% set e = {} %}"                                       \
    "{{ a.append(a), b.append(b), d.update(k=d), e.update(k=e) }}"

static void nesting_is_bounded_on_a_small_stack(void **state) {
    (void)state;
    static const char *const cases[][5] = {
        {"{{ ", "(", "1", ")", " }}"},
        {"{{ ", "[", "1", "]", " }}"},
        {"{{ ", "{1: ", "1", "}", " }}"},
        {"{{ ", "dict(a=", "1", ")", " }}"},
        {"{{ ", "1 is eq [", "1", "]", " }}"},
        {"{{ ", "not ", "1 }}"},
        {"{{ ", "-", "1 }}"},
        {"{{ ", "1 + ", "1 }}"},
        {"{{ ", "1 if 0 else ", "1 }}"},
        {"{{ 'a'", "[:]", " }}"},
        {"{{ 'a'", ".strip()", " }}"},
        {"{{ 'a'", " | trim", " }}"},
        {"{% filter trim", " | trim", " %}{% endfilter %}"},
        {"{% set ", "(", "a", ",)", " = 'a' %}"},
        {"", "{% if 1 %}", "", "{% endif %}"},
        {"", "{% for a in 'a' %}", "", "{% endfor %}"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"},
        {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}"},
        {"{% macro m() %}{% call m() %}{% endcall %}{{ caller }}{% endmacro %}{{ m() }}"},
        {"{% macro m() %}{% set a %}{% with %}{{ m() }}{% endwith %}{% endset %}{% endmacro %}{{ m() }}"},
        {"{% macro m() %}{% for a in 'a' if m() %}{% endfor %}{% endmacro %}{{ m() }}"},
        {"{% for a in 'a' recursive %}{{ loop(a) }}{% endfor %}"},
        {"{% set g = 'a' %}", "{% set g = g | map('trim') %}", "{{ g | list }}"},
        {"{% set g = 'a' %}", "{% set g = [g] | map('first') %}", "{{ g | list }}"},
        {CYCLES "{{ a }}"},
        {CYCLES "{{ a | tojson }}"},
        {CYCLES "{{ d | tojson(sort_keys=true) }}"},
        {CYCLES "{{ a | pprint }}"},
        {CYCLES "{{ d.items() == e.items() }}"},
        {CYCLES "{{ a == b }}"},
        {CYCLES "{{ a < b }}"},
        {CYCLES "{{ d == e }}"},
        {"{% set n = namespace() %}{% set n.self = n %}{{ n }}"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        str_buffer source = nest(cases[i], 5000);
        assert_contains(render_on_small_stack(source.data, NO_MESSAGES).message, "levels of nesting");
        infer_str_release(&source);
    }
}

static void deep_json_is_refused_on_a_small_stack(void **state) {
    (void)state;
    str_buffer request = nest((const char *[5]){"", "{\"\\\"]\":", "1", "}"}, 2000);
    assert_contains(render_on_small_stack("", request.data).message, "nested more than");
    infer_str_release(&request);
    /* The deepest JSON, under the deepest calls. Brackets in a string do not count. */
    infer_error error = render_on_small_stack(
        "{% set text = '[' * 128 + ('[' * 999) | tojson + ']' * 128 %}"
        "{% macro m(n) %}{{ m(n - 1) if n else raise_exception(text | from_json | length) }}{% endmacro %}"
        "{{ m(95) }}",
        NO_MESSAGES);
    assert_contains(error.message, "refused the conversation: 1");
}

static void the_deepest_values_are_laid_out_on_a_small_stack(void **state) {
    (void)state;
    str_buffer source = nest((const char *[5]){"{% set a = 'a b' * 50 %}", "{% set a = {1: a} %}",
                                               "{{ raise_exception('done' if a | pprint) }}"},
                             380);
    assert_contains(render_on_small_stack(source.data, NO_MESSAGES).message, "done");
    infer_str_release(&source);
}

static void long_chains_of_branches_are_not_nesting(void **state) {
    (void)state;
    str_buffer source = nest((const char *[5]){"{% if 0 %}", "{% elif 0 %}", "{% else %}a{% endif %}"}, 5000);
    assert_renders(&test_format, chat_of(source.data, NO_MESSAGES), "a");
    infer_str_release(&source);
}

/* ---- Long conversations ---- */

static void a_conversation_has_a_limit(void **state) {
    (void)state;
    const infer_message unread = {"user", "", 256 << 20};
    const infer_chat chat = {sizeof chat, .messages = &unread, .n_messages = 1};
    rendered_chat prompt;
    infer_error error;
    assert_int_equal(infer_chat_render(&prompt, &(chat_format){0}, &chat, NULL, &error),
                     INFER_ERROR_ARGUMENT);
    assert_contains(error.message, "larger than 256");
}

static void long_conversations_render(void **state) {
    (void)state;
    enum {
        N_MESSAGES = 3000,
        CONTENT_BYTES = 1000
    };
    static const char *const bodies[] = {
        "{% set n.text = n.text + '<' + m.content + '>' %}",
        "{% set n.text = '<' ~ m.content ~ '>' ~ n.text %}",
        "{% set n.parts = n.parts + ['<' ~ m.content ~ '>'] %}",
        "{% for later in messages[loop.index:] %}{% set last = later %}{% endfor %}<{{ m.content }}>",
    };
    static char content[CONTENT_BYTES];
    static infer_message messages[N_MESSAGES];
    memset(content, 'a', sizeof content);
    for (size_t i = 0; i < N_MESSAGES; i++)
        messages[i] = (infer_message){"user", content, sizeof content};
    for (size_t i = 0; i < COUNT(bodies); i++) {
        str_buffer source =
            nest((const char *[5]){"{% set n = namespace(text='', parts=[]) %}{% for m in messages %}",
                                   bodies[i], "{% endfor %}{{ n.text }}{{ n.parts | join }}"},
                 1);
        infer_chat chat = chat_of(source.data, NULL);
        chat.messages = messages;
        chat.n_messages = N_MESSAGES;
        rendered_chat prompt;
        infer_error error;
        assert_ok(infer_chat_render(&prompt, &test_format, &chat, NULL, &error), error);
        assert_int_equal(prompt.length, N_MESSAGES * (CONTENT_BYTES + 2));
        size_t n_wrong = 0;
        for (size_t at = 0; at < prompt.length; at++) {
            size_t column = at % (CONTENT_BYTES + 2);
            int expected = column == 0 ? '<' : column > CONTENT_BYTES ? '>' : 'a';
            n_wrong += prompt.text[at] != expected || prompt.from_template[at] != (expected != 'a');
        }
        assert_int_equal(n_wrong, 0);
        infer_chat_release(&prompt, NULL);
        infer_str_release(&source);
    }
}

/* Command R's template goes through the calls of every message, once for each result. */
static void nested_searches_take_no_memory(void **state) {
    (void)state;
    assert_renders(&test_format,
                   chat_of("{% for a in range(1300) %}{% for b in range(1300) %}{% for c in messages %}"
                           "{% endfor %}{% endfor %}{{ 'done' if loop.last }}{% endfor %}",
                           NO_MESSAGES),
                   "done");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(work_memory_and_output_are_bounded),
        cmocka_unit_test(nesting_is_bounded_on_a_small_stack),
        cmocka_unit_test(deep_json_is_refused_on_a_small_stack),
        cmocka_unit_test(the_deepest_values_are_laid_out_on_a_small_stack),
        cmocka_unit_test(long_chains_of_branches_are_not_nesting),
        cmocka_unit_test(a_conversation_has_a_limit),
        cmocka_unit_test(long_conversations_render),
        cmocka_unit_test(nested_searches_take_no_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
