// The micro-kernel. `rows` and `dtype` are constants wherever it is inlined, so its sums stay in registers.
#include "kernels/cpu/tile.h"

#define UNROLLED _Pragma("GCC unroll 8")

typedef vec tile[TILE_ROWS][TILE_VECTORS];

ALWAYS_INLINE void add_outer_product(tile sums, int rows, const float *left, int64_t stride, const vec *right) {
    UNROLLED for (int i = 0; i < rows; i++) {
        vec factor = vec_of(left[i * stride]);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_fma(factor, right[j], sums[i][j]);
        }
    }
}

ALWAYS_INLINE void add_f32_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    add_outer_product(sums, rows, (const float *)left.data + word, left.stride, right);
}

#ifdef HAS_PAIR_DOT
ALWAYS_INLINE void add_bf16_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    UNROLLED for (int i = 0; i < rows; i++) {
        uint32_t pair;
        memcpy(&pair, (const uint16_t *)left.data + i * left.stride + 2 * word, sizeof pair);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_pair_dot((vec_bits){0} + pair, (vec_bits)right[j], sums[i][j]);
        }
    }
}
#else
ALWAYS_INLINE void add_bf16_word(tile sums, int rows, matrix left, int64_t word, const vec *right) {
    vec widened[TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        widened[j] = (vec)((vec_bits)right[j] << 16);
    }
    add_outer_product(sums, rows, (const float *)left.data + 2 * word, left.stride, widened);
    // Makes the compiler read the pairs again: there is no register to spare for them.
    __asm__ volatile("" ::: "memory");
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        widened[j] = (vec)((vec_bits)right[j] & 0xffff0000);
    }
    add_outer_product(sums, rows, (const float *)left.data + 2 * word + 1, left.stride, widened);
}
#endif

// Reads and writes whole f32 tiles; `start` has no data where the sums start from 0.
ALWAYS_INLINE void multiply_tile(int rows, rille_dtype dtype, matrix out, matrix start, matrix left,
                                 const uint32_t *panel, int64_t words) {
    tile sums;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = start.data ? vec_read((float *)start.data + i * start.stride + (int64_t)j * LANES) : vec_of(0);
        }
    }
    for (int64_t word = 0; word < words; word++) {
        const vec *right = (const vec *)(panel + word * TILE_COLUMNS);
        if (dtype == RILLE_BF16)
            add_bf16_word(sums, rows, left, word, right);
        else
            add_f32_word(sums, rows, left, word, right);
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            vec_write((float *)out.data + i * out.stride + (int64_t)j * LANES, sums[i][j]);
        }
    }
}

// Not inlined, so that the loops above have every register to themselves.
static __attribute__((noinline)) void multiply_any_tile(int64_t rows, const matrix *out, const matrix *start,
                                                        const matrix *left, const panels *right, int64_t words) {
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows == constant && right->dtype == RILLE_BF16)
            multiply_tile(constant, RILLE_BF16, *out, *start, *left, right->words, words);
        else if (rows == constant)
            multiply_tile(constant, RILLE_F32, *out, *start, *left, right->words, words);
    }
}

ALWAYS_INLINE void convert_tile(matrix to, matrix from, int64_t rows, int64_t width, int64_t to_width) {
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < to_width; j += LANES) {
            vec value = j < width ? vec_load_as(from.dtype, from.data, i * from.stride + j, width - j) : vec_of(0);
            vec_store_as(to.dtype, to.data, i * to.stride + j, to_width - j, value);
        }
    }
}

// Full tiles while two or more are left, then two halves: a tile of one or two rows would wait on its own sums.
static int64_t next_tile_rows(int64_t left) {
    return left >= (int64_t)2 * TILE_ROWS ? TILE_ROWS : left > TILE_ROWS ? (left + 1) / 2 : left;
}

void multiply(matrix out, matrix addend, matrix left, panels right, int64_t rows, int64_t columns, int64_t depth) {
    tile staged; // for tiles that are bf16 or cut short
    const matrix stage = {staged, RILLE_F32, TILE_COLUMNS};
    for (int64_t column = 0; column < columns; column += TILE_COLUMNS) {
        int64_t width = min_i64(TILE_COLUMNS, columns - column), height = 0;
        panels panel = panels_from(right, 0, column);
        for (int64_t row = 0; row < rows; row += height) {
            height = next_tile_rows(rows - row);
            matrix to = matrix_from(out, row, column), start = matrix_from(addend, row, column);
            matrix factors = matrix_from(left, row, 0);
            if (start.data && (start.dtype != RILLE_F32 || width < TILE_COLUMNS)) {
                convert_tile(stage, start, height, width, TILE_COLUMNS);
                start = stage;
            }
            bool direct = to.dtype == RILLE_F32 && width == TILE_COLUMNS;
            multiply_any_tile(height, direct ? &to : &stage, &start, &factors, &panel, words_in(right.dtype, depth));
            if (!direct)
                convert_tile(to, stage, height, TILE_COLUMNS, width);
        }
    }
}
