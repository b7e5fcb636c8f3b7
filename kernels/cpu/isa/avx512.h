// AVX-512 F, BW, DQ and VL. isa/generic.h says what each function means.
#pragma once

#include <immintrin.h>

enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4 };
#include "kernels/cpu/isa/types.h"

static inline vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

static inline vec vec_sqrt(vec a) {
    return _mm512_sqrt_ps(a);
}

static inline vec_bits vec_widen(const uint16_t *from) {
    return (vec_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

static inline void vec_narrow(uint16_t *to, vec_bits bits) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)bits));
}

static inline vec_mask vec_byte_dot(vec_bits codes, vec_bits values, vec_mask c) {
#ifdef __AVX512VNNI__
    // GCC 12 compiles the intrinsic to less than half this rate.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(codes), "v"(values));
    return c;
#else
    return c + (vec_mask)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)values), _mm512_set1_epi16(1));
#endif
}

static inline vec_bits vec_transpose_bytes(vec_bits words) {
    const vec_bits order = {TRANSPOSED_BYTES, TRANSPOSED_BYTES, TRANSPOSED_BYTES, TRANSPOSED_BYTES};
    return (vec_bits)_mm512_shuffle_epi8((__m512i)words, (__m512i)order);
}

// Interleaving the first half of the rows with the second, log2(LANES) times over, is a transposition.
static inline void vec_transpose(vec rows[LANES]) {
    const vec_mask low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
        for (int i = 0; i < LANES; i += 2) {
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)low, rows[i / 2 + 8]);
            mixed[i + 1] = _mm512_permutex2var_ps(rows[i / 2], (__m512i)high, rows[i / 2 + 8]);
        }
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}
