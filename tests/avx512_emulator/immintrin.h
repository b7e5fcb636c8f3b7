// Replaces the compiler's header in `make test-avx512-emulated`.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these two conversions.
typedef uint16_t emulated_halves __attribute__((vector_size(32)));
typedef uint32_t emulated_words __attribute__((vector_size(64)));
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtepu16_epi32(a) ((__m512i) __builtin_convertvector((emulated_halves)(a), emulated_words))
#define _mm512_cvtepi32_epi16(a) ((__m256i) __builtin_convertvector((emulated_words)(a), emulated_halves))

// It lacks this one too. As Intel defines it: subnormals become 0, NaN stays NaN, and ties go to even.
#undef _mm512_cvtneps_pbh
static inline emulated_halves _mm512_cvtneps_pbh(__m512 values) { // NOLINT(bugprone-reserved-identifier)
    emulated_words bits = (emulated_words)values;
    for (int i = 0; i < 16; i++) {
        uint32_t size = bits[i] & 0x7fffffff;
        if (size < 0x800000)
            bits[i] ^= size;
        else if (size > 0x7f800000)
            bits[i] |= 0x400000;
        else
            bits[i] += 0x7fff + (bits[i] >> 16 & 1);
    }
    return __builtin_convertvector(bits >> 16, emulated_halves);
}

// Its alias for this one has the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
