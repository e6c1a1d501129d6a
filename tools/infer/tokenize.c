/* infer tokenize: the tokens of a text. */
#include <stdio.h>

#include "command.h"
#include "input.h"
#include "output.h"

typedef struct tokenizing {
    const char *text, *path;
    bool reads_stdin, ids_only, no_bos, no_control, no_escape, shows_count;

    str_buffer input;
    infer_model *model;
    infer_prompt *prompt;
} tokenizing;

#define FIELD(name) offsetof(tokenizing, name)

static const flag tokenize_flags[] = {
    {"-f --file", "FILE", "the text, taken byte for byte (default: stdin)", FLAG_TEXT, FIELD(path)},
    {"-p --prompt", "TEXT", "the text", FLAG_TEXT, FIELD(text)},
    {"--no-escape", NULL, "leave \\n, \\t and the like in -p as they are", FLAG_SWITCH, FIELD(no_escape)},
    {"--stdin", NULL, NULL, FLAG_SWITCH, FIELD(reads_stdin)},
    {"--ids", NULL, "print only the ids, as [1, 2, 3]", FLAG_SWITCH, FIELD(ids_only)},
    {"--no-bos", NULL, "omit the BOS and EOS that the vocabulary would add", FLAG_SWITCH, FIELD(no_bos)},
    {"--no-parse-special", NULL, "take control tokens as plain text", FLAG_SWITCH, FIELD(no_control)},
    {"--show-count", NULL, "end with the number of tokens", FLAG_SWITCH, FIELD(shows_count)},
    {NULL},
};

static infer_status read_input(tokenizing *t, infer_error *error) {
    if ((t->text != NULL) + (t->path != NULL) + t->reads_stdin > 1)
        return FAIL(error, INFER_ERROR_ARGUMENT, "give only one of -p, -f and --stdin");
    if (t->text)
        return input_append_argument(&t->input, t->text, !t->no_escape, error);
    if (t->reads_stdin)
        t->path = "-";
    TRY(input_default_to_stdin(&t->path, "no text: give -f FILE or -p TEXT", error));
    return infer_input_read_bytes(&t->input, t->path, error);
}

static void print_ids(const infer_token *tokens, size_t n_tokens) {
    putchar('[');
    for (size_t i = 0; i < n_tokens; i++)
        printf("%s%d", i ? ", " : "", tokens[i]);
    puts("]");
}

static void print_pieces(const infer_model *model, const infer_token *tokens, size_t n_tokens) {
    for (size_t i = 0; i < n_tokens; i++) {
        str piece;
        piece.data = infer_token_text(&piece.length, model, tokens[i]);
        printf("%6d -> '", tokens[i]);
        output_escaped(piece);
        puts("'");
    }
}

static infer_status tokenize(void *state, model_flags *model, infer_error *error) {
    tokenizing *t = state;
    TRY(read_input(t, error));
    TRY(command_load_model(&t->model, model, INFER_MODEL_VOCABULARY_ONLY, error));
    uint32_t flags = (t->no_bos ? INFER_TEXT_NO_BOS : 0) | (t->no_control ? 0 : INFER_TEXT_PARSE_CONTROL);
    TRY(infer_prompt_from_text(&t->prompt, t->model, t->input.data, t->input.length, flags, error));

    size_t n_tokens;
    const infer_token *tokens = infer_prompt_tokens(&n_tokens, t->prompt);
    if (t->ids_only)
        print_ids(tokens, n_tokens);
    else
        print_pieces(t->model, tokens, n_tokens);
    if (t->shows_count)
        printf("Total number of tokens: %zu\n", n_tokens);
    return INFER_OK;
}

int tokenize_main(int argc, char **argv) {
    tokenizing t = {0};
    const command tokenize_command = {
        .name = "infer tokenize",
        .synopsis = "-m FILE -f TEXT [--ids] [flags]",
        .about = "Prints the tokens of a text. A control token that is spelled in it becomes that token.",
        .groups = {{"Text", tokenize_flags, &t}},
        .run = tokenize,
    };
    int exit_status = command_main(&tokenize_command, argc, argv);
    infer_prompt_free(t.prompt);
    infer_model_free(t.model);
    infer_str_release(&t.input);
    return exit_status;
}
