/* The chat page's files, which the build puts inside the program. They hold no secret, and so need no key. */
#ifndef INFER_SERVE_PAGE_H
#define INFER_SERVE_PAGE_H

#include <stddef.h>

typedef struct page_file {
    const char *path, *content_type;
    const unsigned char *bytes;
    size_t n_bytes;
} page_file;

/* The file at a URL's path, such as "/", or NULL. It lives as long as the program. */
const page_file *page_find(const char *path);

/* The Content-Security-Policy to send with them. */
extern const char page_policy[];

#endif
