// NEON, which every AArch64 processor has. isa/generic.h says what each function means.
#pragma once

#include <arm_neon.h>

// Of the 32 registers, 24 hold sums, 4 a row of the right operand, and the rest factors from the left one.
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 4 };
#include "kernels/cpu/isa/types.h"

static inline vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

// Neither of NEON's own maxima will do: vmaxq gives NaN where a is NaN, and vmaxnmq gives a where b is.
static inline vec vec_max(vec a, vec b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

static inline vec vec_sqrt(vec a) {
    return vsqrtq_f32(a);
}

static inline vec_bits vec_widen(const uint16_t *from) {
    return vmovl_u16(vld1_u16(from));
}

static inline void vec_narrow(uint16_t *to, vec_bits bits) {
    vst1_u16(to, vmovn_u32(bits));
}

// Interleaving the first half of the rows with the second, twice over, is a transposition.
static inline void vec_transpose(vec rows[LANES]) {
    vec even_low = vzip1q_f32(rows[0], rows[2]), even_high = vzip2q_f32(rows[0], rows[2]);
    vec odd_low = vzip1q_f32(rows[1], rows[3]), odd_high = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(even_low, odd_low);
    rows[1] = vzip2q_f32(even_low, odd_low);
    rows[2] = vzip1q_f32(even_high, odd_high);
    rows[3] = vzip2q_f32(even_high, odd_high);
}
