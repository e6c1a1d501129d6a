/* Takes the place of hub/http.c in the bundle's `infer`, as libcurl needs some thirty other libraries. */
#include "base/error.h"
#include "common/hub/http.h"

static infer_status refuse(infer_error *error) {
    return FAIL(error, INFER_ERROR_UNSUPPORTED, "this build cannot download; give a local file with -m");
}

infer_status infer_hub_client_create(hub_client **out, const hub_settings *settings, bool has_fallback,
                                     infer_error *error) {
    (void)settings, (void)has_fallback;
    *out = NULL;
    return refuse(error);
}

void infer_hub_client_free(hub_client *client) {
    (void)client;
}

infer_status infer_hub_request(hub_response *response, hub_client *client, const char *url, hub_sink *sink,
                               infer_error *error) {
    (void)client, (void)url, (void)sink;
    *response = (hub_response){0};
    return refuse(error);
}
