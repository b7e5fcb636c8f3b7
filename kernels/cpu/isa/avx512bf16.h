// AVX-512 with the BF16 extension, which multiplies bf16 operands without widening them.
#pragma once

#include "kernels/cpu/isa/avx512.h"

#define HAS_PAIR_DOT

// Each lane of a and b holds two bf16 values; adds both products to c.
static inline vec vec_pair_dot(vec_bits a, vec_bits b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
