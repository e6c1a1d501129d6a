/* Linked into a suite, this stands in for PCRE2's function, as on a system that refuses executable memory. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

int pcre2_jit_compile(pcre2_code *code, uint32_t options) {
    (void)code, (void)options;
    return PCRE2_ERROR_NOMEMORY;
}
