// What the int8 kernels share: rotating and rounding rows, and the integer micro-kernel.
#pragma once

#include "kernels/cpu/tile.h"
#include "kernels/int8.h"

enum { BLOCK_VECTORS = INT8_BLOCK / LANES };

// Lane i gets lane i ^ distance.
ALWAYS_INLINE vec vec_exchanged(vec value, int distance) {
    vec result = value;
    UNROLLED for (int i = 0; i < LANES; i++) {
        result[i] = value[i ^ distance];
    }
    return result;
}

// As rotate_block.
ALWAYS_INLINE void rotate_vectors(vec block[BLOCK_VECTORS]) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        vec signs = {0};
        UNROLLED for (int i = 0; i < LANES; i++) {
            signs[i] = i & distance ? -1 : 1;
        }
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            block[i] = vec_fma(block[i], signs, vec_exchanged(block[i], distance));
        }
    }
    UNROLLED for (int distance = 1; distance < BLOCK_VECTORS; distance *= 2) {
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            if (!(i & distance)) {
                vec low = block[i], high = block[i + distance];
                block[i] = low + high;
                block[i + distance] = low - high;
            }
        }
    }
}

// The block of a row that starts at `first`, with zeros past the row's end.
ALWAYS_INLINE void load_block(vec block[BLOCK_VECTORS], tensor t, int64_t row, int64_t first) {
    int64_t offset = row * t->strides[0] + first, count = t->shape[1] - first;
    if (count >= INT8_BLOCK && t->dtype == RILLE_BF16) {
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            block[i] = vec_load_as(RILLE_BF16, t->data, offset + (int64_t)i * LANES, LANES);
        }
        return;
    }
    UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
        block[i] = i * LANES < count ? vec_load(t, offset + i * LANES, count - i * LANES) : vec_of(0);
    }
}

ALWAYS_INLINE void store_block(tensor t, int64_t row, int64_t first, const vec block[BLOCK_VECTORS]) {
    int64_t offset = row * t->strides[0] + first, count = min_i64(INT8_BLOCK, t->shape[1] - first);
    const rille_view out = *t;
    for (int64_t at = 0; at < count; at += LANES)
        vec_store(&out, offset + at, count - at, block[at / LANES]);
}

ALWAYS_INLINE void load_rotated(vec *to, tensor t, int64_t row) {
    for (int64_t first = 0; first < t->shape[1]; first += INT8_BLOCK) {
        vec block[BLOCK_VECTORS];
        load_block(block, t, row, first);
        rotate_vectors(block);
        memcpy(to + first / LANES, block, sizeof block);
    }
}

ALWAYS_INLINE vec vec_abs(vec value) {
    return (vec)((vec_bits)value & INT32_MAX);
}

// The largest magnitude, perhaps of a pair's sum too; NaN if a value is not finite.
ALWAYS_INLINE float peak_of(const vec *values, int64_t count, bool limits_pairs) {
    vec peak = vec_of(0), poison = vec_of(0);
    for (int64_t i = 0; i < count / LANES; i++) {
        vec size = vec_abs(values[i]);
        peak = vec_max(peak, limits_pairs ? vec_max(size, vec_abs(values[i] + vec_exchanged(values[i], 1))) : size);
        poison += values[i] * 0;
    }
    return vec_largest(peak) + vec_sum(poison);
}

// Rounds a block's values times the factor, adds the bias, and gives their sums without it, by lane.
ALWAYS_INLINE vec round_block(uint8_t *to, const vec *values, float factor, int bias) {
    // Adding 1.5 · 2^23 rounds to an integer, and leaves that in the low bits.
    const float rounder = 0x1.8p23F + (float)bias;
    uint32_t words[INT8_BLOCK];
    vec sums = vec_of(0);
    UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
        vec shifted = values[i] * factor + rounder;
        vec_write(words + i * LANES, shifted);
        sums += shifted - rounder;
    }
    for (int i = 0; i < INT8_BLOCK; i++)
        to[i] = (uint8_t)words[i];
    return sums;
}

// A stretch of a row that has one integer sum. That starts from `start`, which takes out the codes' bias.
typedef struct {
    float scale;
    int32_t start;
} span;

typedef struct {
    uint8_t *values; // signed
    span *spans;
    int64_t stride, spans_per_row, span_length;
} quantized_rows;

// Adds `rows` rows, from `first` along them, times codes [depth / 4][64][4], to totals [rows][64].
#define multiply_codes JOIN(RILLE_ISA, multiply_codes)
void multiply_codes(float *totals, quantized_rows left, int64_t rows, int64_t first, int64_t depth,
                    const uint8_t *codes, upcoming next);
