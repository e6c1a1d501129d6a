/* The conversions of half.h on all 2^32 floats, against the hardware's rounding. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include <cmocka.h>

#include "formats/half.h"

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("f16c"))) static void compare_with_f16c(void) {
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits++) {
        float value = float_from_bits((uint32_t)bits);
        uint16_t found = f16_from_float(value);
        uint16_t expected = (uint16_t)_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(value), 0));
        if (isnan(value) ? (found & 0x7FFF) <= 0x7C00 : found != expected)
            fail_msg("%a: expected %04x, found %04x", value, expected, found);
    }
    for (uint32_t half = 0; half <= UINT16_MAX; half++) {
        float found = f16_to_float((uint16_t)half), expected = _cvtsh_ss((uint16_t)half);
        assert_true(isnan(expected) ? isnan(found) : float_to_bits(found) == float_to_bits(expected));
    }
}
#endif

static void f16_matches_the_hardware(void **state) {
    (void)state;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) { /* which implies F16C */
        compare_with_f16c();
        return;
    }
#endif
    skip();
}

/* Adding a double whose last place is that of the BF16 makes the hardware round there. */
static void bf16_matches_the_hardware(void **state) {
    (void)state;
    for (uint32_t sign_and_exponent = 0; sign_and_exponent < 512; sign_and_exponent++) {
        int exponent = (int)(sign_and_exponent & 255);
        double shifter = ldexp(1.5, (exponent > 0 ? exponent : 1) - 127 - 7 + 52);
        for (uint32_t fraction = 0; fraction < 1u << 23; fraction++) {
            float value = float_from_bits(sign_and_exponent << 23 | fraction);
            float expected = copysignf((float)((value + shifter) - shifter), value);
            float found = bf16_to_float(bf16_from_float(value));
            if (isnan(value) ? !isnan(found) : float_to_bits(found) != float_to_bits(expected))
                fail_msg("%a: expected %a, found %a", value, expected, found);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f16_matches_the_hardware),
        cmocka_unit_test(bf16_matches_the_hardware),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
