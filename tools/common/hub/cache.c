#include "common/hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/str.h"
#include "base/utf8.h"
#include "common/output_file.h"

bool infer_hub_is_name(const char *text) {
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-");
    return length > 0 && length <= HUB_MAX_NAME && !text[length] && !strchr(".-", text[0]) &&
           !strstr(text, "..") && !strstr(text, "--");
}

bool infer_hub_is_hex(const char *text, size_t n_digits) {
    return strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

bool infer_hub_is_safe_path(const char *text) {
    size_t length = strlen(text);
    for (size_t at = 0; at < length;) {
        int32_t code_point;
        at += infer_utf8_decode(&code_point, text + at, length - at);
        if (code_point < 0x20 || (code_point >= 0x7F && code_point < 0xA0) || code_point == '\\')
            return false;
    }
    for (const char *rest = text;; rest++) {
        str part = {rest, strcspn(rest, "/")};
        if (str_is(part, "") || str_is(part, ".") || str_is(part, ".."))
            return false;
        rest += part.length;
        if (!*rest)
            return length < HUB_MAX_FILE_PATH;
    }
}

static hub_location repo_path(const hub_cache *cache, const char *folder) {
    return infer_hub_location("%s/models--%s--%s/%s", cache->root, cache->user, cache->name, folder);
}

hub_location infer_hub_snapshot_path(const hub_cache *cache, const hub_commit *commit, const char *path) {
    return infer_hub_location("%s/%s%s%s", repo_path(cache, "snapshots").text, commit->text, *path ? "/" : "",
                              path);
}

hub_location infer_hub_blob_path(const hub_cache *cache, const char *blob) {
    return infer_hub_location("%s/%s", repo_path(cache, "blobs").text, blob);
}

hub_location infer_hub_conversion_path(const hub_cache *cache, const hub_commit *commit, const char *type) {
    return infer_hub_location("%s/%s/%s-%s.gguf", repo_path(cache, "infer").text, commit->text, cache->name,
                              type);
}

int64_t infer_hub_file_bytes(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : -1;
}

static infer_status fail_to_create(const char *path, infer_error *error) {
    return FAIL(error, INFER_ERROR_IO, "cannot create %s: %s; HF_HUB_CACHE chooses another cache folder",
                path, strerror(errno));
}

infer_status infer_hub_make_parents(const char *path, infer_error *error) {
    hub_location folder = infer_hub_location("%s", path);
    for (char *slash = strchr(folder.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return fail_to_create(folder.text, error);
        *slash = '/';
    }
    return INFER_OK;
}

infer_status infer_hub_lock(int *fd, const hub_cache *cache, const char *name, const char *subject,
                            infer_error *error) {
    hub_location path =
        infer_hub_location("%s/.locks/models--%s--%s/%s.lock", cache->root, cache->user, cache->name, name);
    TRY(infer_hub_make_parents(path.text, error));
    *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0)
        return fail_to_create(path.text, error);
    /* Any other failure means a file system without locks, where one process must still be able to work. */
    if (flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        fprintf(stderr, "waiting for another process to finish %s\n", subject);
        while (flock(*fd, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    return INFER_OK;
}

infer_status infer_hub_link(const hub_cache *cache, const hub_commit *commit, const char *path,
                            const char *blob, infer_error *error) {
    hub_location link = infer_hub_snapshot_path(cache, commit, path);
    hub_location target = infer_hub_location("../../blobs/%s", blob);
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
        target = infer_hub_location("../%s", target.text);
    TRY(infer_hub_make_parents(link.text, error));
    unlink(link.text); /* a link to a blob that was deleted or damaged */
    if (symlink(target.text, link.text) == 0)
        return INFER_OK;
    bool lacks_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    if (lacks_links && rename(infer_hub_blob_path(cache, blob).text, link.text) == 0)
        return INFER_OK;
    return fail_to_create(link.text, error);
}

static hub_commit read_main(const hub_cache *cache) {
    hub_commit commit = {""};
    FILE *file = fopen(repo_path(cache, "refs/main").text, "rb");
    if (file) {
        commit.text[fread(commit.text, 1, HUB_COMMIT_DIGITS, file)] = '\0';
        fclose(file);
    }
    return commit;
}

void infer_hub_set_main(const hub_cache *cache, const hub_commit *commit) {
    hub_location path = repo_path(cache, "refs/main");
    if (strcmp(read_main(cache).text, commit->text) == 0 ||
        infer_hub_make_parents(path.text, NULL) != INFER_OK)
        return;
    /* Outside refs/, where other tools take every file for a branch. */
    hub_location draft = repo_path(cache, "main");
    output_file *file;
    if (infer_output_open(&file, draft.text, NULL) == INFER_OK &&
        infer_output_write(file, commit->text, strlen(commit->text), NULL) == INFER_OK &&
        infer_output_commit(file, NULL) == INFER_OK && rename(draft.text, path.text) != 0)
        unlink(draft.text);
    infer_output_close(file);
}

static double preference(const hub_cache *cache, const hub_commit *commit, const hub_commit *main_commit) {
    if (strcmp(commit->text, main_commit->text) == 0)
        return INFINITY;
    struct stat info;
    if (stat(infer_hub_snapshot_path(cache, commit, "").text, &info) != 0)
        return 0;
    return (double)info.st_mtim.tv_sec + (double)info.st_mtim.tv_nsec * 1e-9;
}

size_t infer_hub_list_snapshots(hub_commit *out, size_t capacity, const hub_cache *cache) {
    DIR *folder = opendir(repo_path(cache, "snapshots").text);
    if (!folder)
        return 0;
    hub_commit main_commit = read_main(cache);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (!infer_hub_is_hex(entry->d_name, HUB_COMMIT_DIGITS))
            continue;
        hub_commit commit;
        memcpy(commit.text, entry->d_name, sizeof commit.text);
        double rank = preference(cache, &commit, &main_commit);
        size_t at = count;
        while (at > 0 && preference(cache, &out[at - 1], &main_commit) < rank)
            at--;
        if (at == capacity)
            continue;
        count += count < capacity;
        memmove(out + at + 1, out + at, (count - 1 - at) * sizeof *out);
        out[at] = commit;
    }
    closedir(folder);
    return count;
}

infer_status infer_hub_walk_snapshot(const hub_cache *cache, const hub_commit *commit, hub_visit_fn *visit,
                                     void *user, infer_error *error) {
    hub_location root = infer_hub_snapshot_path(cache, commit, "");
    FTS *tree = fts_open((char *[]){root.text, NULL}, FTS_LOGICAL, NULL);
    if (!tree)
        return FAIL(error, INFER_ERROR_IO, "cannot read %s: %s", root.text, strerror(errno));
    infer_status status = INFER_OK;
    for (const FTSENT *entry; status == INFER_OK && (entry = fts_read(tree));)
        if (entry->fts_info == FTS_F && entry->fts_level > 0)
            status = visit(user, entry->fts_path + strlen(root.text) + 1, error);
    fts_close(tree);
    return status;
}
