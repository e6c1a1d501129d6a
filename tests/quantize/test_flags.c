/* The flag parser, with what it prints captured. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "common/flags.h"
#include "support/support.h"

typedef struct settings {
    bool is_raw;
    const char *prompt, *mode;
    flag_list stops;
    int32_t n_tokens;
    int64_t seed;
    float top_p;
} settings;

static const flag text_flags[] = {
    {"-p --prompt", "TEXT", "the prompt", FLAG_TEXT, offsetof(settings, prompt)},
    {"--raw -no-cnv", NULL, "no template", FLAG_SWITCH, offsetof(settings, is_raw)},
    {"--stop", "TEXT", "a stop string", FLAG_LIST, offsetof(settings, stops)},
    {"-fa", "[on|off]", "a mode", FLAG_CHOICE, offsetof(settings, mode)},
    {"--hidden", "N", NULL, FLAG_IGNORED},
    {NULL},
};

static const flag number_flags[] = {
    {"-n", "N", "tokens", FLAG_INT, offsetof(settings, n_tokens), -1, 100},
    {"--seed", "N", "the seed", FLAG_INT64, offsetof(settings, seed)},
    {"--top-p", "P", "a share", FLAG_FLOAT, offsetof(settings, top_p), 0, 1},
    {NULL},
};

typedef struct outcome {
    settings values;
    flag_group groups[2];
    flag_command command;
    int status;
    str_buffer printed;
} outcome;

/* `arguments` ends with NULL. Only what goes to `stream` is captured. */
static void parse(outcome *o, FILE *stream, char **arguments) {
    *o = (outcome){.groups = {{"Text", text_flags, &o->values}, {"Numbers", number_flags, &o->values}}};
    o->command = (flag_command){"tool run", "[FLAGS] FILE", "About.", "Finally.", o->groups, 2, 2};
    char *argv[32] = {"tool"};
    int argc = 1;
    while (*arguments)
        argv[argc++] = *arguments++;

    test_path path = scratch_path("printed");
    fflush(stream);
    int saved = dup(fileno(stream)), file = open(path.text, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    dup2(file, fileno(stream));
    o->status = infer_flags_parse(&o->command, argc, argv);
    dup2(saved, fileno(stream));
    close(saved);
    close(file);
    o->printed = read_file(path.text);
}

static void release(outcome *o) {
    infer_flags_release(&o->command);
    infer_str_release(&o->printed);
}

static void fills_in_every_kind(void **state) {
    (void)state;
    outcome o;
    parse(&o, stderr, (char *[]){"-n",       "5",      "-fa",     "first",       "--stop=a=b",
                                 "-p",       "--help", "-no-cnv", "--top_p=0.5", "--stop",
                                 "",         "-n",     "-1",      "--seed",      "9223372036854775807",
                                 "--hidden", "3",      "-fa",     "off",         "--",
                                 "-n",       NULL});
    assert_int_equal(o.status, FLAGS_PARSED);
    assert_true(o.values.is_raw && o.values.n_tokens == -1 && o.values.seed == INT64_MAX &&
                o.values.top_p == 0.5f);
    assert_string_equal(o.values.prompt, "--help");
    assert_string_equal(o.values.mode, "off");
    assert_int_equal(o.values.stops.n_items, 2);
    assert_string_equal(o.values.stops.items[0], "a=b");
    assert_string_equal(o.command.positionals.items[0], "first");
    assert_string_equal(o.command.positionals.items[1], "-n");
    release(&o);
}

static void says_in_one_line_what_is_wrong(void **state) {
    (void)state;
    struct {
        const char *message;
        char *arguments[4];
    } cases[] = {
        {"tool run: unknown flag --promt; did you mean --prompt? (see tool run --help)", {"--promt"}},
        {"did you mean --raw?", {"-raw"}},
        {"did you mean -no-cnv?", {"--no-cnv"}},
        {"did you mean --stop?", {"--stop-string=x"}},
        {"did you mean --seed?", {"--sede"}},
        {"unknown flag --zzz zzz (see", {"--zzz\nzzz"}},
        {"unknown flag --spoil (see", {"--spoil"}},
        {"-p needs a value", {"-p"}},
        {"--raw takes no value", {"--raw=1"}},
        {"-n needs a whole number from -1 to 100, not \"101\"", {"-n", "101"}},
        {"not \"1.5\"", {"-n", "1.5"}},
        {"not \"\"", {"-n="}},
        {"--seed needs", {"--seed", "9223372036854775808"}},
        {"--top-p needs a number, not \"nan\"", {"--top-p", "nan"}},
        {"from 0 to 1", {"--top-p", "1.01"}},
        {"one of [on|off]", {"-fa=o"}},
        {"unexpected argument \"c\"", {"a", "-", "c"}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        outcome o;
        parse(&o, stderr, cases[i].arguments);
        assert_int_equal(o.status, EXIT_USAGE);
        assert_contains(o.printed.data, cases[i].message);
        assert_int_equal(strcspn(o.printed.data, "\n"), o.printed.length - 1);
        release(&o);
    }
}

static void prints_help_by_section(void **state) {
    (void)state;
    outcome o;
    parse(&o, stdout, (char *[]){"--stop", "x", "-h", NULL});
    assert_int_equal(o.status, 0);
    assert_contains(o.printed.data, "Usage: tool run [FLAGS] FILE\n\nAbout.\n\nText:\n"
                                    "  -p, --prompt TEXT             the prompt\n"
                                    "  --raw, -no-cnv                no template\n");
    assert_contains(o.printed.data, "a mode\n\nNumbers:\n");
    assert_contains(o.printed.data, "\n\nFinally.\n");
    release(&o);
    parse(&o, stdout, (char *[]){"--version", NULL});
    assert_string_equal(o.printed.data, "tool " INFER_VERSION "\n");
    release(&o);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fills_in_every_kind),
        cmocka_unit_test(says_in_one_line_what_is_wrong),
        cmocka_unit_test(prints_help_by_section),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
