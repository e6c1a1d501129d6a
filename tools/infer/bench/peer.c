#include "peer.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../input.h"
#include "base/error.h"
#include "base/memory.h"

/* What a finished program left. Files hold its output meanwhile: unlike two pipes, they cannot fill up. */
typedef struct outcome {
    int wait_status;
    str_buffer out, err;
} outcome;

static void outcome_release(outcome *outcome) {
    infer_str_release(&outcome->out);
    infer_str_release(&outcome->err);
}

/* Returns 0 or an errno value. */
static int spawn_and_wait(int *wait_status, const char *const *argv, FILE *out, FILE *err) {
    posix_spawn_file_actions_t actions;
    int failure = posix_spawn_file_actions_init(&actions);
    if (failure)
        return failure;
    pid_t child = 0;
    failure = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!failure)
        failure = posix_spawn_file_actions_adddup2(&actions, fileno(out), STDOUT_FILENO);
    if (!failure)
        failure = posix_spawn_file_actions_adddup2(&actions, fileno(err), STDERR_FILENO);
    if (!failure)
        failure = posix_spawnp(&child, argv[0], &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    while (!failure && waitpid(child, wait_status, 0) < 0)
        failure = errno == EINTR ? 0 : errno;
    return failure;
}

static infer_status read_back(str_buffer *text, FILE *file, infer_error *error) {
    rewind(file);
    return infer_input_read_stream(text, file, "the peer's output", error);
}

static infer_status capture(outcome *outcome, const char *const *argv, FILE *out, FILE *err,
                            infer_error *error) {
    int failure = spawn_and_wait(&outcome->wait_status, argv, out, err);
    if (failure)
        return FAIL(error, INFER_ERROR_IO, "cannot run the peer %s: %s", argv[0], strerror(failure));
    TRY(read_back(&outcome->out, out, error));
    return read_back(&outcome->err, err, error);
}

static infer_status run_program(outcome *outcome, const char *const *argv, infer_error *error) {
    FILE *out = tmpfile(), *err = out ? tmpfile() : NULL;
    infer_status status =
        err ? capture(outcome, argv, out, err, error)
            : FAIL(error, INFER_ERROR_IO, "cannot make a temporary file: %s", strerror(errno));
    if (out)
        fclose(out);
    if (err)
        fclose(err);
    return status;
}

infer_status peer_probe(peer *peer, infer_error *error) {
    outcome help = {0};
    infer_status status = run_program(&help, (const char *[]){peer->program, "--help", NULL}, error);
    if (status == INFER_OK)
        peer->has_depth = strstr(help.out.data, "--n-depth") || !strstr(help.out.data, "-gp");
    outcome_release(&help);
    return status;
}

bool peer_can_run(const peer *peer, workload work) {
    return peer->has_depth || work.n_depth == 0 || work.n_gen > 0;
}

/* A failing program's last words are the likeliest to name the cause. */
static str last_line(const str_buffer *text) {
    size_t end = text->length;
    while (end > 0 && text->data[end - 1] == '\n')
        end--;
    size_t start = end;
    while (start > 0 && text->data[start - 1] != '\n')
        start--;
    return (str){text->data + start, end - start};
}

/* The output is searched and not parsed, because some builds print their log between the lines of JSON. */
static infer_status read_speed(double *tokens_per_second, const char *program, const outcome *run,
                               infer_error *error) {
    if (WIFSIGNALED(run->wait_status))
        return FAIL(error, INFER_ERROR_IO, "the peer %s died: %s", program,
                    strsignal(WTERMSIG(run->wait_status)));
    if (WEXITSTATUS(run->wait_status) != 0)
        return FAIL(error, INFER_ERROR_IO, "the peer %s failed with status %d: %.*s", program,
                    WEXITSTATUS(run->wait_status), STR_ARGS(last_line(&run->err)));

    static const char key[] = "\"avg_ts\":";
    const char *found = strstr(run->out.data, key);
    *tokens_per_second = found ? strtod(found + strlen(key), NULL) : 0;
    if (!found || !isfinite(*tokens_per_second) || *tokens_per_second <= 0)
        return FAIL(error, INFER_ERROR_FORMAT, "the peer %s printed no avg_ts; is it a llama-bench?",
                    program);
    if (strstr(found + 1, key))
        return FAIL(error, INFER_ERROR_FORMAT,
                    "the peer %s ran several tests instead of one; --peer-arg cannot hold lists, nor repeat "
                    "-m, -t, -p, -n or -d",
                    program);
    return INFER_OK;
}

infer_status peer_run(double *tokens_per_second, const peer *peer, workload work, infer_error *error) {
    bool uses_gp = work.n_depth > 0 && !peer->has_depth;
    char threads[16], prompt[16], gen[16], depth[32];
    snprintf(threads, sizeof threads, "%d", peer->n_threads);
    snprintf(prompt, sizeof prompt, "%d", work.n_prompt);
    snprintf(gen, sizeof gen, "%d", uses_gp ? 0 : work.n_gen);
    if (uses_gp)
        snprintf(depth, sizeof depth, "%d,%d", work.n_depth, work.n_gen);
    else
        snprintf(depth, sizeof depth, "%d", work.n_depth);

    const char *ours[] = {
        peer->program, "-m",   peer->model_path,       "-t", threads, "-p", prompt, "-n", gen, "-r", "1",
        "-o",          "json", uses_gp ? "-gp" : "-d", depth};
    size_t n_ours = COUNT(ours) - (work.n_depth > 0 ? 0 : 2);
    const char **argv = infer_alloc(NULL, n_ours + peer->n_arguments + 1, sizeof *argv);
    if (!argv)
        return FAIL_MEMORY(error, "the peer's arguments");
    memcpy(argv, ours, n_ours * sizeof *argv);
    for (size_t i = 0; i < peer->n_arguments; i++)
        argv[n_ours + i] = peer->arguments[i];

    outcome run = {0};
    infer_status status = run_program(&run, argv, error);
    if (status == INFER_OK)
        status = read_speed(tokens_per_second, peer->program, &run, error);
    outcome_release(&run);
    infer_release(NULL, argv);
    return status;
}
