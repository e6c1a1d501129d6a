/* infer: picks the command. Without one, it generates. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "command.h"
#include "common/process.h"

static const struct subcommand {
    const char *name, *summary;
    int (*main)(int argc, char **argv);
} subcommands[] = {
    {"serve", "serve OpenAI's API and a chat page over HTTP", serve_main},
    {"embed", "print the embeddings of texts", embed_main},
    {"rerank", "order documents by their relevance to a query", rerank_main},
    {"tokenize", "print the tokens of a text", tokenize_main},
    {"template", "print the prompt that a chat request renders to", template_main},
    {"logits", "write the logits of a token sequence", logits_main},
    {"perplexity", "score a text, alone or against a base model", perplexity_main},
    {"needle", "test whether facts are found again in a long text", needle_main},
    {"bench", "measure speed, alone or against a llama-bench", bench_main},
    {"inspect", "describe a model's file", inspect_main},
};

static void describe_program(char *about, size_t capacity) {
    size_t length = (size_t)snprintf(about, capacity,
                                     "Streams the reply to a prompt. With no prompt, on a terminal, starts a "
                                     "chat.\n\nOther commands, each with its own --help:");
    for (size_t i = 0; i < COUNT(subcommands) && length < capacity; i++)
        length += (size_t)snprintf(about + length, capacity - length, "\n  infer %-12s%s",
                                   subcommands[i].name, subcommands[i].summary);
}

static int refuse_command(const char *word) {
    const flag_command program = {.name = "infer"};
    for (size_t i = 0; i < COUNT(subcommands); i++)
        if (infer_edit_distance(word, subcommands[i].name) <= 2)
            return infer_usage_error(&program, "unknown command '%s'; did you mean '%s'?", word,
                                     subcommands[i].name);
    return infer_usage_error(&program, "unknown command '%s'; a model follows -m, and a prompt -p", word);
}

static const struct subcommand *find_subcommand(const char *name) {
    for (size_t i = 0; i < COUNT(subcommands); i++)
        if (strcmp(name, subcommands[i].name) == 0)
            return &subcommands[i];
    return NULL;
}

/* infer --complete WORD...: the first word is completed here, and later ones by the command that it names. */
static int complete_command(int argc, char **argv) {
    if (argc == 3) {
        for (size_t i = 0; i < COUNT(subcommands); i++)
            if (strncmp(subcommands[i].name, argv[2], strlen(argv[2])) == 0)
                printf("%s\t%s\n", subcommands[i].name, subcommands[i].summary);
        return 0;
    }
    const struct subcommand *subcommand = find_subcommand(argv[2]);
    argv[2] = argv[1];
    return subcommand ? subcommand->main(argc - 1, argv + 1) : 0;
}

static int dispatch(int argc, char **argv) {
    if (argc > 2 && strcmp(argv[1], "--complete") == 0 && argv[2][0] != '-')
        return complete_command(argc, argv);
    if (argc < 2 || argv[1][0] == '-') {
        char about[1024];
        describe_program(about, sizeof about);
        return generate_main(argc, argv, about);
    }
    const struct subcommand *subcommand = find_subcommand(argv[1]);
    return subcommand ? subcommand->main(argc - 1, argv + 1) : refuse_command(argv[1]);
}

int main(int argc, char **argv) {
    infer_process_start();
    signal(SIGPIPE, SIG_IGN); /* a reader that has gone is then an error of write() */
    const int exit_status = dispatch(argc, argv);
    mpi_leave();
    return exit_status;
}
