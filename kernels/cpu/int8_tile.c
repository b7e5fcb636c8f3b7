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

ALWAYS_INLINE void add_span(float *totals, bool is_added, tile sums, int rows, const span *spans, int64_t stride) {
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        vec scale = vec_of(spans[i * stride].scale), *row = (vec *)(totals + i * INT8_BLOCK);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            vec sum = __builtin_convertvector(sums[i][j], vec);
            row[j] = is_added ? vec_fma(sum, scale, row[j]) : sum * scale;
        }
    }
    // Or else the compiler keeps a second copy of the totals, on the stack.
    __asm__ volatile("" ::: "memory");
}

// The TILE_COLUMNS columns from `column` on.
ALWAYS_INLINE void multiply_tile(int rows, int8_tile t, int64_t column) {
    const char *ahead = t.next.data + t.next.bytes * column / INT8_BLOCK;
    const int64_t ahead_step = min_i64(CACHE_LINE, t.next.bytes * TILE_COLUMNS / INT8_BLOCK / (t.depth / 4));
    for (int64_t at = 0; at < t.depth; t.left.spans++) {
        tile sums;
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                sums[i][j] = (vec_mask){0} + t.left.spans[i * t.left.spans_per_row].start;
            }
        }
        for (int64_t end = min_i64(t.depth, at + t.left.span_length); at < end; at += 4, ahead += ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            const vec_bits *codes = (const vec_bits *)(t.codes + at * INT8_BLOCK + column * 4);
            add_word(sums, rows, t.left.values + at, t.left.stride, codes);
        }
        if (t.is_added || at > t.left.span_length)
            add_span(t.totals + column, true, sums, rows, t.left.spans, t.left.spans_per_row);
        else
            add_span(t.totals + column, false, sums, rows, t.left.spans, t.left.spans_per_row);
    }
}

// Not inlined, so that the loops above have every register to themselves.
static __attribute__((noinline)) void multiply_int8_tile(const int8_tile *t, int64_t column) {
    UNROLLED for (int rows = 1; rows <= TILE_ROWS; rows++) {
        if (t->rows == rows)
            multiply_tile(rows, *t, column);
    }
}

void multiply_codes(const int8_tile *t) {
    for (int64_t column = 0; column < INT8_BLOCK; column += TILE_COLUMNS)
        multiply_int8_tile(t, column);
}
