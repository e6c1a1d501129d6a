/* Reads messages from the terminal, with editing and history. Prompts and echo go to stderr. */
#ifndef INFER_TOOL_LINE_EDITOR_H
#define INFER_TOOL_LINE_EDITOR_H

#include "base/str.h"

typedef struct line_editor line_editor;

infer_status line_editor_create(line_editor **out, infer_error *error);
void line_editor_free(line_editor *editor);

/* Gives the next message, valid until the next call. A line that ends in a backslash goes on in the next one,
 * and a paste keeps its line breaks. The message is empty if Ctrl-C or a handled signal broke the editing
 * off, and its data is NULL at the end of the input. */
infer_status line_editor_read(str *message, line_editor *editor, infer_error *error);

#endif
