#include "sample/grammar/pointer.h"

#include <stdlib.h>

enum {
    MAX_STEP_BYTES = 512
};

/* The byte that the text's start stands for, or 0 if it is malformed. */
static char take_byte(const char **at, const char *end) {
    const char c = *(*at)++;
    if (c == '~' && *at < end && (**at == '0' || **at == '1'))
        return *(*at)++ == '0' ? '~' : '/';
    if (c != '%')
        return c;
    if (end - *at < 2)
        return 0;
    const char digits[] = {(*at)[0], (*at)[1], 0};
    *at += 2;
    return (char)(strspn(digits, "0123456789abcdefABCDEF") == 2 ? strtol(digits, NULL, 16) : 0);
}

/* After a slash, and up to the next. */
static const json_t *step_into(const json_t *from, const char **at, const char *end) {
    char key[MAX_STEP_BYTES];
    size_t n = 0;
    for (; *at < end && **at != '/'; n++) {
        key[n] = take_byte(at, end);
        if (!key[n] || n + 1 == sizeof key)
            return NULL;
    }
    key[n] = '\0';
    if (!json_is_array(from))
        return json_object_get(from, key);
    return n > 0 && strspn(key, "0123456789") == n ? json_array_get(from, strtoul(key, NULL, 10)) : NULL;
}

const json_t *infer_pointer_follow(const json_t *document, str reference) {
    if (!is_local_pointer(reference))
        return NULL;
    const json_t *target = document;
    for (const char *at = reference.data + 1, *end = reference.data + reference.length; target && at < end;) {
        at++;
        target = step_into(target, &at, end);
    }
    return target;
}
