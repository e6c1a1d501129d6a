/* Finding and opening a plug-in. */
#ifndef INFER_BASE_PLUGIN_H
#define INFER_BASE_PLUGIN_H

#include "infer.h"

/* Gives the address of `symbol`, which stays valid for the life of the process.
 *
 * If the environment has `variable`, that is the plug-in's path, and an empty one means none. Else the file
 * is looked for in the folder of the library or program that holds this code, then in ../lib, and then where
 * libraries are installed, as seen from the programs. Fails with INFER_ERROR_UNSUPPORTED if there is no
 * plug-in, for which a build needs `prerequisite`, and with INFER_ERROR_IO if there is one that does not
 * load. */
infer_status infer_plugin_open(const void **out, const char *file_name, const char *prerequisite,
                               const char *variable, const char *symbol, infer_error *error);

#endif
