/* The engine's thread: submits the tasks of exchanges, steps, and hands each event to its handler. */
#ifndef INFER_SERVE_DRIVER_H
#define INFER_SERVE_DRIVER_H

#include "server.h"

/* Returns when s->for_engine is closed and empty. After a device's fault it calls `on_fault`, fails every
 * request that still comes, and in the end returns that error. */
infer_status driver_run(server *s, infer_engine *engine, void (*on_fault)(void), infer_error *error);

#endif
