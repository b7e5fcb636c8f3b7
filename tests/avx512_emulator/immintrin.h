// Stands in for the compiler's header in `make test-avx512-emulated`.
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
