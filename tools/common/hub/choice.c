#include "common/hub/choice.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/error.h"
#include "base/str.h"

#define EXTENSION ".gguf"

/* STEM.gguf, or STEM-00002-of-00003.gguf */
typedef struct gguf_name {
    str stem;
    int part, n_parts; /* both 0 unless the file is split */
} gguf_name;

bool infer_hub_is_gguf(const char *path) {
    return str_ends_with(str_from(path), str_from(EXTENSION));
}

static gguf_name parse_name(const char *path) {
    static const char pattern[] = "-#####-of-#####";
    gguf_name name = {.stem = {path, strlen(path) - strlen(EXTENSION)}};
    if (name.stem.length < strlen(pattern))
        return name;
    const char *suffix = path + name.stem.length - strlen(pattern);
    for (size_t i = 0; pattern[i]; i++)
        if (pattern[i] == '#' ? !isdigit((unsigned char)suffix[i]) : suffix[i] != pattern[i])
            return name;
    name.stem.length -= strlen(pattern);
    name.part = (int)strtol(suffix + 1, NULL, 10);
    name.n_parts = (int)strtol(strrchr(suffix, '-') + 1, NULL, 10);
    return name;
}

/* Not a later part, a vision projector, an importance matrix or a draft head. */
static bool is_model(const char *path) {
    static const char *const companions[] = {"mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"};
    for (size_t i = 0; i < COUNT(companions); i++)
        if (strstr(base_name(path), companions[i]))
            return false;
    return infer_hub_is_gguf(path) && parse_name(path).part <= 1;
}

typedef enum match {
    MATCH_NONE,
    MATCH_END_OF_WORD, /* F16 in model-BF16.gguf, which llama.cpp takes too */
    MATCH_WORD
} match;

static match match_tag(const char *path, const char *tag) {
    match best = MATCH_NONE;
    for (const char *at = strcasestr(path, tag); at; at = strcasestr(at + 1, tag)) {
        char after = at[strlen(tag)];
        if (after != '.' && after != '-')
            continue;
        if (at == path || !isalnum((unsigned char)at[-1]))
            return MATCH_WORD;
        best = MATCH_END_OF_WORD;
    }
    return best;
}

/* Among equal matches the shortest name is the plain one: model-Q4_K_M, not model-UD-Q4_K_M. */
static const hub_file *best_listed(const hub_repo *repo, const char *tag) {
    const hub_file *best = NULL;
    match best_match = MATCH_NONE;
    size_t best_length = 0;
    for (size_t i = 0; i < repo->n_files; i++) {
        const char *path = repo->files[i].path;
        if (!is_model(path))
            continue;
        if (!*tag)
            return &repo->files[i];
        match found = match_tag(path, tag);
        size_t length = parse_name(base_name(path)).stem.length;
        if (found > best_match || (found == best_match && length < best_length)) {
            best = &repo->files[i];
            best_match = found;
            best_length = length;
        }
    }
    return best;
}

static hub_location recased(const char *text, int (*change)(int)) {
    hub_location copy = infer_hub_location("%s", text);
    for (char *c = copy.text; *c; c++)
        *c = (char)change((unsigned char)*c);
    return copy;
}

/* Tries the names that the common publishers give the files of a repository called MODEL-GGUF. */
static infer_status guess(hub_location *path, hub_repo *repo, const char *tag, infer_error *error) {
    hub_location model = infer_hub_location("%s", repo->cache->name);
    size_t length = strlen(model.text), n_suffix = strlen("-GGUF");
    if (length > n_suffix && strcasecmp(model.text + length - n_suffix + 1, "GGUF") == 0)
        model.text[length - n_suffix] = '\0';
    hub_location lower_model = recased(model.text, tolower);
    hub_location upper_tag = recased(tag, toupper), lower_tag = recased(tag, tolower);
    const char *const spellings[][3] = {
        {model.text, "-", upper_tag.text},       {model.text, ".", upper_tag.text},
        {model.text, "-", lower_tag.text},       {lower_model.text, "-", lower_tag.text},
        {lower_model.text, ".", upper_tag.text},
    };
    for (size_t i = 0; i < COUNT(spellings) && !*path->text; i++) {
        hub_location name =
            infer_hub_location("%s%s%s" EXTENSION, spellings[i][0], spellings[i][1], spellings[i][2]);
        bool has;
        TRY(infer_hub_repo_has(&has, repo, name.text, error));
        if (has)
            *path = name;
    }
    return INFER_OK;
}

infer_status infer_hub_choose_gguf(hub_location *path, hub_repo *repo, const char *const *tags,
                                   infer_error *error) {
    *path->text = '\0';
    for (; *tags && !*path->text; tags++) {
        const hub_file *listed = repo->is_listed ? best_listed(repo, *tags) : NULL;
        if (listed)
            *path = infer_hub_location("%s", listed->path);
        else if (!repo->is_listed && **tags)
            TRY(guess(path, repo, *tags, error));
    }
    return INFER_OK;
}

/* The last word of the name that starts like a type (Q4, IQ2, BF16, MXFP4), else the last word. */
static str tag_of(const char *path) {
    str stem = parse_name(base_name(path)).stem, word = stem, tag = {0};
    for (size_t at = 0; at < stem.length; at += word.length + 1) {
        word = (str){stem.data + at, strcspn(stem.data + at, "-.")};
        size_t n_letters = strspn(word.data, "BFIMPQTXbfimpqtx");
        if (n_letters > 0 && isdigit((unsigned char)word.data[n_letters]))
            tag = word;
    }
    return tag.data ? tag : word;
}

hub_location infer_hub_list_tags(const hub_repo *repo) {
    hub_location list = {", "}; /* each tag stands between two separators */
    for (size_t i = 0; i < repo->n_files; i++) {
        if (!is_model(repo->files[i].path))
            continue;
        str tag = tag_of(repo->files[i].path);
        if (!strstr(list.text, infer_hub_location(", %.*s, ", STR_ARGS(tag)).text))
            list = infer_hub_location("%s%.*s, ", list.text, STR_ARGS(tag));
    }
    int length = (int)strlen(list.text) - 4;
    return infer_hub_location("%.*s", length > 0 ? length : 0, list.text + 2);
}

static hub_location part_path(const gguf_name *name, int part) {
    return infer_hub_location("%.*s-%05d-of-%05d" EXTENSION, (int)name->stem.length, name->stem.data, part,
                              name->n_parts);
}

infer_status infer_hub_fetch_gguf(hub_location *path, hub_repo *repo, infer_error *error) {
    gguf_name name = parse_name(path->text);
    if (name.n_parts == 0)
        return infer_hub_repo_fetch(repo, path->text, error);
    for (int part = 1; part <= name.n_parts; part++) /* before gigabytes are spent on the others */
        TRY(infer_hub_repo_require(repo, part_path(&name, part).text, error));
    for (int part = 1; part <= name.n_parts; part++)
        TRY(infer_hub_repo_fetch(repo, part_path(&name, part).text, error));
    *path = part_path(&name, 1);
    return INFER_OK;
}
