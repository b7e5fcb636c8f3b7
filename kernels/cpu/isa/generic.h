// Any processor: four lanes in the compiler's own vector operations. An ISA header defines what this one does.
#pragma once

// The matmul tile is TILE_ROWS × TILE_VECTORS accumulators, which must fit in the registers beside their operands.
enum { LANES = 4, TILE_ROWS = 4, TILE_VECTORS = 2 };
#include "kernels/cpu/isa/types.h"

typedef uint16_t vec_halves __attribute__((vector_size(LANES * 2)));

// a · b + c, fused where the ISA can.
static inline vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

// b where either is NaN.
static inline vec vec_max(vec a, vec b) {
    return vec_select(a > b, a, b);
}

static inline vec vec_sqrt(vec a) {
    return (vec){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
}

// Loads 16-bit values into the low half of each lane.
static inline vec_bits vec_widen(const uint16_t *from) {
    vec_halves halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, vec_bits);
}

// Stores lanes that are below 2^16 as 16-bit values.
static inline void vec_narrow(uint16_t *to, vec_bits bits) {
    vec_halves halves = __builtin_convertvector(bits, vec_halves);
    memcpy(to, &halves, sizeof halves);
}

// Each lane holds four unsigned codes and four signed values, as kernels/int8.h limits them; adds their products to c.
static inline vec_mask vec_byte_dot(vec_bits codes, vec_bits values, vec_mask c) {
    typedef uint16_t pairs __attribute__((vector_size(LANES * 4)));
    typedef int16_t signed_pairs __attribute__((vector_size(LANES * 4)));
    pairs even = (pairs)((signed_pairs)((pairs)values << 8) >> 8), odd = (pairs)((signed_pairs)values >> 8);
    vec_bits sums = (vec_bits)(((pairs)codes & 0xff) * even + ((pairs)codes >> 8) * odd);
    return c + ((vec_mask)(sums << 16) >> 16) + ((vec_mask)sums >> 16);
}

// Takes each 16 bytes as 4 × 4, and transposes them.
static inline vec_bits vec_transpose_bytes(vec_bits words) {
    vec_bits result = {0};
    for (int i = 0; i < 4; i++)
        result |= (((vec_bits){0} + words[i]) >> (vec_bits){0, 8, 16, 24} & 0xff) << 8 * i;
    return result;
}

static inline void vec_transpose(vec rows[LANES]) {
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < i; j++) {
            float held = rows[i][j];
            rows[i][j] = rows[j][i];
            rows[j][i] = held;
        }
    }
}
