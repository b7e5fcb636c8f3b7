// AVX2 with FMA. isa/generic.h says what each function means.
#pragma once

#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2 };
#include "kernels/cpu/isa/types.h"

static inline vec vec_fma(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_max(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

static inline vec vec_sqrt(vec a) {
    return _mm256_sqrt_ps(a);
}

static inline vec_bits vec_widen(const uint16_t *from) {
    return (vec_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

static inline void vec_narrow(uint16_t *to, vec_bits bits) {
    __m128i low = _mm256_castsi256_si128((__m256i)bits), high = _mm256_extracti128_si256((__m256i)bits, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(low, high));
}

// vpmaddubsw cannot saturate within the limits of kernels/int8.h.
static inline vec_mask vec_byte_dot(vec_bits codes, vec_bits values, vec_mask c) {
    static const vec_bits ones = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001};
#ifdef __AVX2__
    // With intrinsics, the ones would take a register that the sums need.
    vec_mask products;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+x"(c), "=&x"(products)
            : "x"(codes), "x"(values), "m"(ones));
    return c;
#else
    return c + (vec_mask)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)values), (__m256i)ones);
#endif
}

static inline vec_bits vec_transpose_bytes(vec_bits words) {
    const vec_bits order = {TRANSPOSED_BYTES, TRANSPOSED_BYTES};
    return (vec_bits)_mm256_shuffle_epi8((__m256i)words, (__m256i)order);
}

static inline void vec_transpose(vec rows[LANES]) {
    vec pairs[LANES], quads[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < LANES; i += 4) {
        quads[i] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
        quads[i + 2] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0x44);
        quads[i + 3] = _mm256_shuffle_ps(pairs[i + 1], pairs[i + 3], 0xee);
    }
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
