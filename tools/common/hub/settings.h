/* The environment variables that huggingface_hub and llama.cpp read. An empty one counts as unset. */
#ifndef INFER_TOOLS_HUB_SETTINGS_H
#define INFER_TOOLS_HUB_SETTINGS_H

#include "common/resolve.h"

/* Outside text is checked against these bounds, so that paths and URLs built from it always fit. */
enum {
    HUB_MAX_SETTING = 2048,
    HUB_MAX_FILE_PATH = 1024, /* inside a repository */
    HUB_MAX_LOCATION = 8192
};

/* A local path or a URL. */
typedef struct hub_location {
    char text[HUB_MAX_LOCATION];
} hub_location;

hub_location infer_hub_location(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct hub_settings {
    hub_location endpoint; /* without a final slash */
    hub_location cache_root;
    char token[HUB_MAX_SETTING];     /* may be empty */
    const char *ca_file, *ca_folder; /* NULL: the system's */
    long query_seconds;              /* how long a server may stay silent when asked about files */
    long download_seconds;           /* and when sending one */
    bool offline;
} hub_settings;

infer_status infer_hub_settings_read(hub_settings *settings, const hub_options *options, infer_error *error);

#endif
