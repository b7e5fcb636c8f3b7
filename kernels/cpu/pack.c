// Brings operands into the layouts of tile.h.
#include "kernels/cpu/tile.h"

ALWAYS_INLINE int64_t line_start(const lines *from, int64_t line) {
    return (from->index ? from->index[line] : line) * from->stride;
}

// LANES elements of a line; 0 past its end and past the last line.
ALWAYS_INLINE vec load_line(const lines *from, int64_t line, int64_t at) {
    if (line >= from->count || at >= from->length)
        return vec_of(0);
    return vec_load_as(from->dtype, from->data, line_start(from, line) + at, from->length - at);
}

// Where lines follow each other in depth: word number `word` of LANES adjacent places.
ALWAYS_INLINE vec words_across(const lines *from, rille_dtype dtype, int64_t word, int64_t at) {
    if (dtype == RILLE_F32)
        return load_line(from, word, at);
    return (vec)((vec_bits)load_line(from, 2 * word, at) >> 16 | (vec_bits)load_line(from, 2 * word + 1, at));
}

// Where a line runs along the depth: LANES words of it, from word number `word`.
ALWAYS_INLINE vec words_along(const lines *from, int64_t line, int64_t word) {
    vec words = {0};
    if (line >= from->count)
        return words;
    int64_t size = dtype_size(from->dtype), bytes = from->length * size - word * 4;
    const char *start = (const char *)from->data + line_start(from, line) * size + word * 4;
    if (bytes >= (int64_t)sizeof words)
        return vec_read(start);
    memcpy(&words, start, (size_t)bytes);
    return words;
}

void pack_left_rows(matrix to, lines from) {
    for (int64_t line = 0; line < from.count; line++) {
        for (int64_t at = 0; at < from.length; at += LANES)
            vec_store_as(to.dtype, to.data, line * to.stride + at, LANES, load_line(&from, line, at));
    }
}

void pack_left_columns(matrix to, lines from) {
    for (int64_t word = 0; word < words_in(to.dtype, from.count); word += LANES) {
        for (int64_t row = 0; row < from.length; row += LANES) {
            vec block[LANES];
            for (int i = 0; i < LANES; i++)
                block[i] = words_across(&from, to.dtype, word + i, row);
            vec_transpose(block);
            for (int i = 0; i < LANES; i++) {
                if (row + i < from.length)
                    vec_write((uint32_t *)matrix_from(to, row + i, 0).data + word, block[i]);
            }
        }
    }
}

ALWAYS_INLINE uint32_t *panel_word(panels p, int64_t word, int64_t column) {
    return p.words + (uint64_t)column / TILE_COLUMNS * p.stride + word * TILE_COLUMNS + (uint64_t)column % TILE_COLUMNS;
}

void pack_right_rows(panels to, lines from) {
    int64_t columns = round_up(from.length, TILE_COLUMNS);
    for (int64_t word = 0; word < words_in(to.dtype, from.count); word++) {
        for (int64_t column = 0; column < columns; column += LANES)
            vec_write(panel_word(to, word, column), words_across(&from, to.dtype, word, column));
    }
}

void pack_right_columns(panels to, lines from) {
    int64_t words = words_in(to.dtype, from.length), columns = round_up(from.count, TILE_COLUMNS);
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t word = 0; word < words; word += LANES) {
            vec block[LANES];
            for (int i = 0; i < LANES; i++)
                block[i] = words_along(&from, column + i, word);
            vec_transpose(block);
            for (int i = 0; i < LANES; i++) {
                if (word + i < words)
                    vec_write(panel_word(to, word + i, column), block[i]);
            }
        }
    }
}

void widen_panel(panels to, panels from, int64_t depth) {
    for (int64_t word = 0; word < words_in(RILLE_BF16, depth); word++) {
        for (int64_t column = 0; column < TILE_COLUMNS; column += LANES) {
            vec_bits pairs = (vec_bits)vec_read(panel_word(from, word, column));
            vec_write(panel_word(to, 2 * word, column), (vec)(pairs << 16));
            vec_write(panel_word(to, 2 * word + 1, column), (vec)(pairs & 0xffff0000));
        }
    }
}
