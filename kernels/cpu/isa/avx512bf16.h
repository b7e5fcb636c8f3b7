// AVX-512 with the BF16 extension, which multiplies bf16 operands without widening them. Every processor that has
// it also has VNNI, for int8.
#pragma once

#include "kernels/cpu/isa/avx512.h"

#define HAS_PAIR_DOT

// Rounds to nearest even, and takes a subnormal for 0, as the products do.
static inline void vec_round_to_bf16(uint16_t *to, vec value) {
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(value));
}

// A bit for each lane that is above the bound.
static inline unsigned vec_lanes_above(vec value, float bound) {
    return _mm512_cmp_ps_mask(value, _mm512_set1_ps(bound), _CMP_GT_OQ);
}

// Each lane of a and b holds two bf16 values; adds both products to c.
static inline vec vec_pair_dot(vec_bits a, vec_bits b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
