// The int8 format of a frozen matrix [N outputs, K inputs], both padded with zeros to a multiple of 64.
//
// Each 64 inputs of a row are multiplied by a Hadamard matrix H, which spreads outliers so that one scale serves the
// whole row. Activations are rotated alike, and H · H = 64 I leaves their product as it was. A weight's scale has that
// 1 / 64 in it. Integer sums are exact in any order, and scales belong to one token, so products are batch-invariant.
#pragma once

#include "kernels/element.h"

// A code is a value from -127 to 127, plus the bias: x86 multiplies unsigned bytes by signed ones. Without
// VNNI it adds each two products in 16 bits, so an activation's scale also keeps the sum of each pair within the limit.
enum { INT8_BLOCK = 64, INT8_LIMIT = 127, INT8_BIAS = 128 };

// Below this a row counts as zeros, so that the inverse of its scale is finite.
#define INT8_LEAST_PEAK 0x1p-119F

// Codes lie as [N / 64][K / 4][64 outputs][4 inputs], which is what dot products of four bytes read.
PORTABLE int64_t code_offset(int64_t inputs, int64_t output, int64_t input) {
    return (output / INT8_BLOCK * inputs + input / 4 * 4) * INT8_BLOCK + output % INT8_BLOCK * 4 + input % 4;
}

// The fast Walsh-Hadamard transform. Every body adds in this order, so all round to the same codes.
PORTABLE void rotate_block(float values[INT8_BLOCK]) {
    for (int distance = 1; distance < INT8_BLOCK; distance *= 2) {
        for (int i = 0; i < INT8_BLOCK; i++) {
            if (!(i & distance)) {
                float low = values[i], high = values[i + distance];
                values[i] = low + high;
                values[i + distance] = low - high;
            }
        }
    }
}

// What values are multiplied by before they are rounded, given the largest of their magnitudes.
PORTABLE float code_factor(float peak) {
    return peak < INT8_LEAST_PEAK ? 0 : INT8_LIMIT / peak;
}
