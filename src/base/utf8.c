#include "base/utf8.h"

size_t infer_utf8_decode(int32_t *code_point, const char *text, size_t length) {
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    if (lead < 0xC2 || lead > 0xF4) {
        *code_point = lead < 0x80 ? lead : UTF8_INVALID;
        return 1;
    }
    size_t n_bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The range of the second byte rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int32_t value = lead & (0x7F >> n_bytes);
    for (size_t i = 1; i < n_bytes; i++, low = 0x80, high = 0xBF) {
        if (i == length || bytes[i] < low || bytes[i] > high) {
            *code_point = i == length ? UTF8_INCOMPLETE : UTF8_INVALID;
            return i;
        }
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code_point = value;
    return n_bytes;
}

bool infer_utf8_is_valid(const char *text, size_t length) {
    int32_t code_point = 0;
    for (size_t at = 0; at < length && code_point >= 0;)
        at += infer_utf8_decode(&code_point, text + at, length - at);
    return code_point >= 0;
}

size_t infer_utf8_encode(char out[4], int32_t code_point) {
    static const uint8_t lead_bits[] = {[1] = 0x00, [2] = 0xC0, [3] = 0xE0, [4] = 0xF0};
    size_t n_bytes = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (size_t i = n_bytes - 1; i > 0; i--, code_point >>= 6)
        out[i] = (char)(0x80 | (code_point & 0x3F));
    out[0] = (char)(lead_bits[n_bytes] | code_point);
    return n_bytes;
}
