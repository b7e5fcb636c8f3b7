// Rotating and rounding the blocks of 64 values of kernels/int8.h. Four neighbouring lanes share a block.
#pragma once

#include "kernels/cuda/folds.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/int8.h"

constexpr int BLOCK_LANES = 4, HALF_BLOCK = INT8_BLOCK / 2;

// Flips each byte of a word between a signed value and a weight's code.
constexpr uint32_t BIASES = 0x01010101u * INT8_BIAS;

// Where in its block a lane's pack of that half starts.
DEVICE int pack_start(int half) {
    return half * HALF_BLOCK + lane() % BLOCK_LANES * PACK;
}

// Calls visit(half, i) for each of a lane's values of a block.
template <class Visit> DEVICE void each_value(Visit visit) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        UNROLL
        for (int i = 0; i < PACK; i++)
            visit(half, i);
    }
}

DEVICE void butterfly(float &low, float &high) {
    float sum = low + high;
    high = low - high;
    low = sum;
}

// A lane's share of a block: a pack from each half.
struct Block {
    float values[2][PACK];

    // As `rotate_block`, by the whole warp.
    DEVICE void rotate() {
        UNROLL
        for (int distance = 1; distance < PACK; distance *= 2) {
            each_value([&](int half, int i) {
                if (!(i & distance))
                    butterfly(values[half][i], values[half][i | distance]);
            });
        }
        UNROLL
        for (int distance = 1; distance < BLOCK_LANES; distance *= 2) {
            float sign = lane() & distance ? -1 : 1;
            each_value([&](int half, int i) {
                values[half][i] = fmaf(sign, values[half][i], exchanged(values[half][i], distance));
            });
        }
        UNROLL
        for (int i = 0; i < PACK; i++)
            butterfly(values[0][i], values[1][i]);
    }

    // The lane's largest magnitude, perhaps of a pair's sum too, as bits that rank NaN and infinity above all.
    DEVICE uint32_t peak_bits(bool limits_pairs) const {
        uint32_t peak = 0;
        each_value([&](int half, int i) {
            peak = max(peak, __float_as_uint(fabsf(values[half][i])));
            if (limits_pairs && i % 2)
                peak = max(peak, __float_as_uint(fabsf(values[half][i - 1] + values[half][i])));
        });
        return peak;
    }

    // Four values from number `first` on, as signed bytes.
    DEVICE uint32_t rounded(int half, int first, float factor) const {
        uint32_t word = 0;
        UNROLL
        for (int i = 0; i < 4; i++) {
            // Adding 1.5 · 2^23 rounds to an integer, and leaves that in the low bits.
            word |= (__float_as_uint(values[half][first + i] * factor + 0x1.8p23f) & 0xff) << 8 * i;
        }
        return word;
    }
};

// NaN if a value is not finite.
DEVICE float peak_of(uint32_t bits) {
    float peak = __uint_as_float(bits);
    return peak + peak * 0;
}

// A matrix of floats, or none.
struct Rows {
    Floats floats;
    int64_t count, width, stride;

    Rows(tensor t) : floats(t), count(t ? t->shape[0] : 0), width(t ? t->shape[1] : 0), stride(t ? t->strides[0] : 0) {}

    // Zeros stand for what lies outside the matrix.
    DEVICE Block read(int64_t row, int64_t first) const {
        Block block;
        UNROLL
        for (int half = 0; half < 2; half++) {
            int64_t column = first + pack_start(half);
            floats.read(block.values[half], row * stride + column, row < count ? width - column : 0);
        }
        return block;
    }

    DEVICE void write(int64_t row, int64_t first, const Block &block) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            int64_t column = first + pack_start(half);
            floats.write(row * stride + column, width - column, block.values[half]);
        }
    }
};

// A block of threads for each row, so that even a single long row is shared by many.
inline Geometry block_for_each_row(int64_t count, int64_t width) {
    return {count, threads_for_row(width, INT8_BLOCK / BLOCK_LANES), FOLD_BYTES};
}

// Calls visit(first) for the lane's blocks of a row. Whole warps go, so `first` may lie past the row's end.
template <class Visit> DEVICE void each_own_block(int64_t width, Visit visit) {
    constexpr int PER_THREAD = INT8_BLOCK / BLOCK_LANES;
    for (int64_t start = warp() * WARP * PER_THREAD; start < width; start += blockDim.x * PER_THREAD)
        visit(start + lane() / BLOCK_LANES * INT8_BLOCK);
}

// Of a whole row, by all the threads that share it.
DEVICE float rotated_peak(const Rows &rows, int64_t row, bool limits_pairs) {
    uint32_t bits = 0;
    each_own_block(rows.width, [&](int64_t first) {
        Block block = rows.read(row, first);
        block.rotate();
        bits = max(bits, block.peak_bits(limits_pairs));
    });
    return peak_of(block_fold(bits, Larger()));
}
