/* Decides from a request's headers whether it is refused, answered on the spot, or read. */
#ifndef INFER_SERVE_GATE_H
#define INFER_SERVE_GATE_H

#include "responses.h"
#include "routes.h"

/* Sets `*out` to the handler that is to get the body. Or else it leaves it alone, and responds. */
enum MHD_Result gate_open(const handler **out, http *h, struct MHD_Connection *connection, const char *method,
                          const char *path);

/* Why a request cannot add `n_more` bytes to the `n_held` of its body: 413, 429 or 503. 0 if it can. */
int gate_check_room(const http *h, size_t n_held, uint64_t n_more);

/* Responds with one of those. */
enum MHD_Result gate_refuse(http *h, struct MHD_Connection *connection, int status);

#endif
