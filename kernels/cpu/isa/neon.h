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
    uint16x4_t halves;
    memcpy(&halves, from, sizeof halves);
    return vmovl_u16(halves);
}

static inline void vec_narrow(uint16_t *to, vec_bits bits) {
    uint16x4_t halves = vmovn_u32(bits);
    memcpy(to, &halves, sizeof halves);
}

// NEON has no product of unsigned and signed bytes, so this takes the bias off the codes.
#define BYTE_DOT_REMOVES_BIAS
static inline vec_mask vec_byte_dot(vec_bits codes, vec_bits values, vec_mask c) {
    int8x16_t a = (int8x16_t)(codes ^ 0x80808080), b = (int8x16_t)values;
    return vpadalq_s16(c, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

static inline vec_bits vec_transpose_bytes(vec_bits words) {
    return (vec_bits)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t)(vec_bits){TRANSPOSED_BYTES});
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
