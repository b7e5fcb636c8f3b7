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

// The block at data[offset], with zeros from number `count` on.
ALWAYS_INLINE void load_block(vec block[BLOCK_VECTORS], rille_dtype dtype, const void *data, int64_t offset,
                              int64_t count) {
    if (count >= INT8_BLOCK && dtype == RILLE_BF16) {
        UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
            block[i] = vec_load_as(RILLE_BF16, data, offset + i * LANES, LANES);
        }
        return;
    }
    UNROLLED for (int64_t i = 0; i < BLOCK_VECTORS; i++) {
        block[i] = i * LANES < count ? vec_load_as(dtype, data, offset + i * LANES, count - i * LANES) : vec_of(0);
    }
}

ALWAYS_INLINE void store_block(rille_dtype dtype, void *data, int64_t offset, int64_t count,
                               const vec block[BLOCK_VECTORS]) {
    UNROLLED for (int64_t at = 0; at < INT8_BLOCK; at += LANES) {
        if (at < count)
            vec_store_as(dtype, data, offset + at, count - at, block[at / LANES]);
    }
}

ALWAYS_INLINE void load_rotated(vec *to, tensor t, int64_t row) {
    const rille_dtype dtype = t->dtype;
    const void *data = element_address(t, row * t->strides[0]);
    for (int64_t first = 0, count = t->shape[1]; first < count; first += INT8_BLOCK) {
        vec block[BLOCK_VECTORS];
        load_block(block, dtype, data, first, count - first);
        rotate_vectors(block);
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
            to[first / LANES + i] = block[i];
        }
    }
}

ALWAYS_INLINE vec vec_abs(vec value) {
    return (vec)((vec_bits)value & INT32_MAX);
}

// The largest magnitude in each lane, perhaps of a pair's sum too.
ALWAYS_INLINE vec peaks_of(const vec *values, int64_t count, bool limits_pairs) {
    vec peak = vec_of(0);
    for (int64_t i = 0; i < count / LANES; i++) {
        vec size = vec_abs(values[i]);
        peak = vec_max(peak, limits_pairs ? vec_max(size, vec_abs(values[i] + vec_exchanged(values[i], 1))) : size);
    }
    return peak;
}

// Rounds a block's values times the factor, adds the bias, and gives their sums without it, by lane. A value that
// is not finite makes its sum NaN.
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

// `first` starts a span.
static inline quantized_rows rows_from(quantized_rows rows, int64_t row, int64_t first) {
    rows.values += row * rows.stride + first;
    rows.spans += row * rows.spans_per_row + (first ? first / rows.span_length : 0);
    return rows;
}

// These fill the first row of `to` from a row of x. `values` is scratch, of its padded length. An activation is rotated
// and has one scale. A gradient takes in the weight's scales, which lie along its depth, and has a scale for each
// block.
#define quantize_activation JOIN(RILLE_ISA, quantize_activation)
#define quantize_gradient JOIN(RILLE_ISA, quantize_gradient)
void quantize_activation(quantized_rows to, tensor x, int64_t row, vec *values);
void quantize_gradient(quantized_rows to, tensor x, int64_t row, const float *scales, vec *values);

// At most TILE_ROWS rows, from some place along them, times codes [depth / 4][64][4].
typedef struct {
    float *totals; // [rows][64], which the products are added to, or else replace
    bool is_added;
    quantized_rows left;
    const uint8_t *codes;
    int64_t rows, depth;
    upcoming next; // is fetched into the second-level cache meanwhile, as far as that takes no time
} int8_tile;

#define multiply_codes JOIN(RILLE_ISA, multiply_codes)
void multiply_codes(const int8_tile *t);
