// The one matrix product behind matmul and attention, on one thread: pack the operands, then multiply.
// Each result is a single running sum in order of depth, so it has the same bits however the work is cut up.
#pragma once

#include "kernels/cpu/cpu.h"

enum { TILE_COLUMNS = TILE_VECTORS * LANES, CACHE_LINE = 64 };

// `count` lines of `length` adjacent elements. Line i starts at element stride · (index ? index[i] : i).
typedef struct {
    const void *data;
    rille_dtype dtype;
    int64_t stride, count, length;
    const int32_t *index;
} lines;

// Rows of adjacent elements.
typedef struct {
    void *data;
    rille_dtype dtype;
    int64_t stride;
} matrix;

// The right operand: panels of TILE_COLUMNS columns, `stride` words apart. A panel is rows of 32-bit words, each word
// one f32 or two bf16 that are adjacent in depth. Missing depth is 0. The last vector's missing columns are 0 or copies
// of the last one, and the vectors after it are never read.
typedef struct {
    uint32_t *words;
    rille_dtype dtype;
    int64_t stride;
} panels;

static inline int64_t words_in(rille_dtype dtype, int64_t depth) {
    return dtype == RILLE_BF16 ? (depth + 1) / 2 : depth;
}

static inline matrix matrix_from(matrix m, int64_t row, int64_t column) {
    if (m.data)
        m.data = (char *)m.data + (row * m.stride + column) * dtype_size(m.dtype);
    return m;
}

// `depth` is even, and `column` is a multiple of LANES.
static inline panels panels_from(panels p, int64_t depth, int64_t column) {
    p.words += column / TILE_COLUMNS * p.stride + words_in(p.dtype, depth) * TILE_COLUMNS + column % TILE_COLUMNS;
    return p;
}

// Both operands of a product in `dtype` are widened as they are packed, unless the ISA multiplies bf16 as it is.
static inline rille_dtype operand_dtype(__attribute__((unused)) rille_dtype dtype) {
#ifdef HAS_PAIR_DOT
    return dtype;
#else
    return RILLE_F32;
#endif
}

static inline panels take_panels(arena *from, rille_dtype dtype, int64_t depth, int64_t columns) {
    int64_t stride = words_in(operand_dtype(dtype), round_up(depth, 2)) * TILE_COLUMNS;
    return (panels){arena_take(from, ceil_div(columns, TILE_COLUMNS) * stride * 4), operand_dtype(dtype), stride};
}

// Rows are padded for whole vectors, and one cache line more so that they do not all fall into one cache set.
static inline matrix take_matrix(arena *from, rille_dtype dtype, int64_t rows, int64_t columns) {
    int64_t stride = round_up(columns, 32) + 64 / dtype_size(dtype);
    return (matrix){arena_take(from, rows * stride * dtype_size(dtype)), dtype, stride};
}

static inline matrix take_left(arena *from, rille_dtype dtype, int64_t rows, int64_t depth) {
    return take_matrix(from, operand_dtype(dtype), rows, depth);
}

// Each line is a row, or each line is a column, of the operand. Of a right one, the first `kept` lines may be left as
// they are.
#define pack_left_rows JOIN(RILLE_ISA, pack_left_rows)
#define pack_left_columns JOIN(RILLE_ISA, pack_left_columns)
#define pack_right_rows JOIN(RILLE_ISA, pack_right_rows)
#define pack_right_columns JOIN(RILLE_ISA, pack_right_columns)
void pack_left_rows(matrix to, lines from);
void pack_left_columns(matrix to, lines from);
void pack_right_rows(panels to, lines from, int64_t kept);
void pack_right_columns(panels to, lines from, int64_t kept);

// Some columns of the matrix that starts at this offset of a tensor, with a stride of 1 along its rows or its columns.
static inline void pack_right_part(panels to, tensor t, int64_t offset, int64_t column, int64_t columns) {
    const int64_t *strides = t->strides + t->rank - 2, depth = t->shape[t->rank - 2];
    const void *data = element_address(t, offset + column * strides[1]);
    if (strides[1] == 1 || last_size(t) == 1)
        pack_right_rows(to, (lines){data, t->dtype, strides[0], depth, columns, NULL}, 0);
    else
        pack_right_columns(to, (lines){data, t->dtype, strides[1], columns, depth, NULL}, 0);
}

// Full tiles while two or more are left, then two halves: a tile of one or two rows would wait on its own sums.
static inline int64_t next_tile_rows(int64_t left) {
    return left >= (int64_t)2 * TILE_ROWS ? TILE_ROWS : left > TILE_ROWS ? (left + 1) / 2 : left;
}

// The processor does not fetch short rows that lie far apart by itself.
static inline void prefetch_rows(matrix m, int64_t rows, int64_t width) {
    int64_t size = dtype_size(m.dtype);
    for (int64_t i = 0; m.data && i < rows; i++) {
        for (int64_t at = 0; at < width * size; at += CACHE_LINE)
            __builtin_prefetch((const char *)m.data + i * m.stride * size + at);
    }
}

// Memory that the caller will read after this product.
typedef struct {
    const char *data;
    int64_t bytes;
} upcoming;

// `multiply` for one panel. Given `next`, it takes its operands to be far from the cache, and fetches ahead.
#define multiply_panel JOIN(RILLE_ISA, multiply_panel)
void multiply_panel(matrix out, matrix addend, matrix left, panels right, int64_t rows, int64_t width, int64_t depth,
                    const upcoming *next);

// out = addend + left · right, where an addend with no data is 0. At an odd depth in bf16, left holds one 0 more.
static inline void multiply(matrix out, matrix addend, matrix left, panels right, int64_t rows, int64_t columns,
                            int64_t depth) {
    for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
        multiply_panel(matrix_from(out, 0, column), matrix_from(addend, 0, column), left, panels_from(right, 0, column),
                       rows, min_i64(TILE_COLUMNS, columns - column), depth, NULL);
}
