// The integer micro-kernel. `rows` is a constant wherever it is inlined, so its sums stay in registers.
#include "kernels/cpu/int8.h"

typedef vec_mask tile[TILE_ROWS][TILE_VECTORS];

ALWAYS_INLINE vec_bits broadcast_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vec_bits){0} + word;
}

// Four places of the depth.
ALWAYS_INLINE void add_word(tile sums, int rows, const uint8_t *left, int64_t stride, const vec_bits *codes) {
    UNROLLED for (int i = 0; i < rows; i++) {
        vec_bits values = broadcast_word(left + i * stride);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = vec_byte_dot(codes[j], values, sums[i][j]);
        }
    }
}

typedef struct {
    float *totals;
    quantized_rows left; // from the tile's first row and first span on
    const uint8_t *codes;
    int64_t depth;
    const char *ahead; // fetched into the second-level cache, `ahead_step` bytes for each place of the depth
    int64_t ahead_step;
} tile_task;

ALWAYS_INLINE void multiply_tile(int rows, tile_task t) {
    for (int64_t at = 0; at < t.depth; t.left.spans++) {
        tile sums;
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                sums[i][j] = (vec_mask){0} + t.left.spans[i * t.left.spans_per_row].start;
            }
        }
        for (int64_t end = min_i64(t.depth, at + t.left.span_length); at < end; at += 4) {
            __builtin_prefetch(t.ahead, 0, 2);
            t.ahead += t.ahead_step;
            add_word(sums, rows, t.left.values + at, t.left.stride, (const vec_bits *)(t.codes + at * INT8_BLOCK));
        }
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            vec scale = vec_of(t.left.spans[i * t.left.spans_per_row].scale),
                *totals = (vec *)(t.totals + i * INT8_BLOCK);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                totals[j] = vec_fma(__builtin_convertvector(sums[i][j], vec), scale, totals[j]);
            }
        }
    }
}

// Not inlined, so that the loops above have every register to themselves.
static __attribute__((noinline)) void multiply_int8_tile(int64_t rows, const tile_task *task) {
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows == constant)
            multiply_tile(constant, *task);
    }
}

void multiply_codes(float *totals, quantized_rows left, int64_t rows, int64_t first, int64_t depth,
                    const uint8_t *codes, upcoming next) {
    int64_t words = ceil_div(rows, TILE_ROWS) * (INT8_BLOCK / TILE_COLUMNS) * (depth / 4);
    tile_task task = {.left = left, .depth = depth, .ahead = next.data};
    task.ahead_step = min_i64(CACHE_LINE, next.bytes / words);
    for (int64_t row = 0, height = 0; row < rows; row += height) {
        height = next_tile_rows(rows - row);
        task.left.values = left.values + row * left.stride + first;
        task.left.spans = left.spans + row * left.spans_per_row + first / left.span_length;
        for (int64_t column = 0; column < INT8_BLOCK; column += TILE_COLUMNS) {
            task.totals = totals + row * INT8_BLOCK + column;
            task.codes = codes + column * 4;
            multiply_int8_tile(height, &task);
            task.ahead += depth / 4 * task.ahead_step;
        }
    }
}
