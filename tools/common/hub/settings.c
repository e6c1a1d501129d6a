#include "common/hub/settings.h"

#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "common/json_file.h"

hub_location infer_hub_location(const char *format, ...) {
    hub_location location;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(location.text, sizeof location.text, format, arguments);
    va_end(arguments);
    return location;
}

/* The value of the first variable that is set, or NULL. `names` ends with NULL. */
static const char *first_variable(const char *const *names) {
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return value;
    }
    return NULL;
}

#define VARIABLE(...) first_variable((const char *const[]){__VA_ARGS__, NULL})

static bool is_on(const char *value) {
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return true;
    return false;
}

static long seconds_or(const char *value, long fallback) {
    const long one_day = 24L * 60 * 60;
    long seconds = value ? strtol(value, NULL, 10) : 0;
    return seconds < 1 ? fallback : seconds > one_day ? one_day : seconds;
}

/* Expands "~/", which reaches us from Dockerfiles and service files. Empty if there is no home folder. */
static hub_location expand_home(const char *path) {
    if (strncmp(path, "~/", 2) != 0)
        return infer_hub_location("%s", path);
    const char *home = VARIABLE("HOME");
    const struct passwd *account = home ? NULL : getpwuid(getuid());
    if (account)
        home = account->pw_dir;
    return home ? infer_hub_location("%s%s", home, path + 1) : (hub_location){""};
}

/* `chosen` if it is not NULL, else `name` in Hugging Face's folder. */
static hub_location locate(const char *chosen, const char *name) {
    const char *hf_home = VARIABLE("HF_HOME");
    const char *caches = VARIABLE("XDG_CACHE_HOME");
    hub_location path = chosen ? infer_hub_location("%s", chosen)
                        : hf_home
                            ? infer_hub_location("%s/%s", hf_home, name)
                            : infer_hub_location("%s/huggingface/%s", caches ? caches : "~/.cache", name);
    return expand_home(path.text);
}

static infer_status set_token(hub_settings *settings, const char *text, infer_error *error) {
    const str token = str_trim(str_from(text));
    bool is_valid = token.length < sizeof settings->token;
    for (size_t i = 0; i < token.length; i++)
        is_valid &= token.data[i] > ' ' && token.data[i] <= '~';
    if (!is_valid)
        return FAIL(
            error, INFER_ERROR_IO,
            "the Hugging Face token is not one word of ASCII; check -hft, HF_TOKEN or the token file");
    memcpy(settings->token, token.data, token.length);
    return INFER_OK;
}

static infer_status read_token(hub_settings *settings, const char *given, infer_error *error) {
    if (given && *given)
        return set_token(settings, given, error);
    if (is_on(VARIABLE("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return INFER_OK;
    const char *value = VARIABLE("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (value)
        return set_token(settings, value, error);

    /* In a shared folder the file may be someone else's; public models need no token. */
    hub_location path = locate(VARIABLE("HF_TOKEN_PATH"), "token");
    str_buffer text;
    if (infer_text_file_load(&text, NULL, path.text, FILE_REQUIRED, NULL) != INFER_OK)
        return INFER_OK;
    infer_status status = set_token(settings, text.data, error);
    infer_str_release(&text);
    return status;
}

infer_status infer_hub_settings_read(hub_settings *settings, const hub_options *options, infer_error *error) {
    const char *endpoint = VARIABLE("MODEL_ENDPOINT", "HF_ENDPOINT");
    *settings = (hub_settings){
        .endpoint = infer_hub_location("%s", endpoint ? endpoint : "https://huggingface.co"),
        .cache_root = locate(VARIABLE("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub"),
        .ca_file = VARIABLE("CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"),
        .ca_folder = VARIABLE("SSL_CERT_DIR"),
        .query_seconds = seconds_or(VARIABLE("HF_HUB_ETAG_TIMEOUT"), 10),
        .download_seconds = seconds_or(VARIABLE("HF_HUB_DOWNLOAD_TIMEOUT"), 30),
        .offline = options->offline || is_on(VARIABLE("HF_HUB_OFFLINE")) || is_on(VARIABLE("LLAMA_OFFLINE")),
    };
    size_t length = strlen(settings->endpoint.text);
    while (length > 0 && settings->endpoint.text[length - 1] == '/')
        settings->endpoint.text[--length] = '\0';
    if (length >= HUB_MAX_SETTING)
        return FAIL(error, INFER_ERROR_IO, "MODEL_ENDPOINT or HF_ENDPOINT is too long");
    if (!*settings->cache_root.text || strlen(settings->cache_root.text) >= HUB_MAX_SETTING)
        return FAIL(error, INFER_ERROR_IO, "there is no usable folder for downloads; set HF_HUB_CACHE");
    return settings->offline ? INFER_OK : read_token(settings, options->token, error);
}
