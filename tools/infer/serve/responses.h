/* Queues responses, with the headers that all of them carry. */
#ifndef INFER_SERVE_RESPONSES_H
#define INFER_SERVE_RESPONSES_H

#include "http.h"

#define JSON_TYPE "application/json; charset=utf-8"

typedef struct header {
    const char *name, *value; /* it is left out if its value is NULL */
} header;

/* A request's header, or NULL. */
const char *header_value(struct MHD_Connection *connection, const char *name);

/* Takes the response over. It may be NULL, for lack of memory, which closes the connection. `headers` end
 * with {NULL}. */
enum MHD_Result respond(http *h, struct MHD_Connection *connection, int status, struct MHD_Response *response,
                        const header *headers);

/* Takes the bytes over, or gives NULL if the writer failed. */
struct MHD_Response *response_from(writer *w);

/* The message begins with a capital, since it names no field. `extra` may be empty. */
enum MHD_Result respond_with_error(http *h, struct MHD_Connection *connection, int status, const char *code,
                                   const char *message, header extra);

#endif
