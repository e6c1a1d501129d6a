#include "page.h"

#include <string.h>

/* Written by CMakeLists.txt: an array for each file, named after it. */
#include "page_files.inc"

#define SCRIPT_TYPE "text/javascript; charset=utf-8"

/* The last two directives make the browser refuse to turn any string into markup. */
const char page_policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

static const page_file files[] = {
    {"/", "text/html; charset=utf-8", index_html, sizeof index_html},
    {"/icon.svg", "image/svg+xml", icon_svg, sizeof icon_svg},
    {"/page.css", "text/css; charset=utf-8", page_css, sizeof page_css},
    {"/page.js", SCRIPT_TYPE, page_js, sizeof page_js},
    {"/client.js", SCRIPT_TYPE, client_js, sizeof client_js},
    {"/prose.js", SCRIPT_TYPE, prose_js, sizeof prose_js},
    {"/transcript.js", SCRIPT_TYPE, transcript_js, sizeof transcript_js},
    {NULL},
};

const page_file *page_find(const char *path) {
    for (const page_file *file = files; file->path; file++)
        if (strcmp(path, file->path) == 0)
            return file;
    return NULL;
}
