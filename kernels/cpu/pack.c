// Brings operands into the layouts of tile.h.
#include "kernels/cpu/tile.h"

// NULL past the last line.
ALWAYS_INLINE const char *line_at(const lines *from, int64_t line) {
    if (line >= from->count)
        return NULL;
    int64_t size = from->dtype == RILLE_BF16 ? 2 : 4;
    return (const char *)from->data + (from->index ? from->index[line] : line) * from->stride * size;
}

// Lines are often too short and too far apart for the processor to fetch them ahead by itself.
ALWAYS_INLINE void prefetch_line(const lines *from, int64_t line, int cache_lines) {
    const char *start = line_at(from, min_i64(line, from->count - 1));
    UNROLLED for (int i = 0; i < cache_lines; i++) {
        __builtin_prefetch(start + (int64_t)i * CACHE_LINE);
    }
}

// The one or two lines that make up a word, where lines follow each other in depth.
typedef struct {
    const char *low, *high;
} word_lines;

ALWAYS_INLINE word_lines lines_of_word(const lines *from, bool pairs, int64_t word) {
    return (word_lines){line_at(from, pairs ? 2 * word : word), pairs ? line_at(from, 2 * word + 1) : NULL};
}

ALWAYS_INLINE vec whole_pairs(word_lines of, int64_t at) {
    return (vec)(vec_widen((const uint16_t *)of.low + at) | vec_widen((const uint16_t *)of.high + at) << 16);
}

// The words of LANES adjacent places; 0 past the end of a line and past the last line.
ALWAYS_INLINE vec words_across(const lines *from, bool pairs, word_lines of, int64_t at) {
    int64_t count = from->length - at;
    if (pairs && of.high && count >= LANES)
        return whole_pairs(of, at);
    vec low = of.low && count > 0 ? vec_load_as(from->dtype, of.low, at, count) : vec_of(0);
    vec high = of.high && count > 0 ? vec_load_as(from->dtype, of.high, at, count) : vec_of(0);
    return pairs ? (vec)((vec_bits)low >> 16 | (vec_bits)high) : low;
}

// Writes the first `count` columns of a block as rows. Given LANES as a constant, the block stays in registers.
ALWAYS_INLINE void write_transposed(uint32_t *to, int64_t stride, vec block[LANES], int64_t count) {
    vec_transpose(block);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < count)
            vec_write(to + i * stride, block[i]);
    }
}

void pack_left_rows(matrix to, lines from) {
    int64_t bytes = from.length * dtype_size(from.dtype);
    for (int64_t line = 0; line < from.count; line++) {
        const char *source = line_at(&from, line);
        char *row = (char *)to.data + line * to.stride * dtype_size(to.dtype);
        prefetch_line(&from, line + 2, 4);
        if (to.dtype == from.dtype) {
            memcpy(row, source, (size_t)bytes);
            memset(row + bytes, 0, 2);
            continue;
        }
        for (int64_t at = 0; at < from.length; at += LANES)
            vec_write((float *)row + at, vec_load_as(RILLE_BF16, source, at, from.length - at));
    }
}

ALWAYS_INLINE void pack_left_columns_as(bool pairs, matrix to, lines from) {
    for (int64_t word = 0; word < words_in(to.dtype, from.count); word += LANES) {
        word_lines sources[LANES];
        for (int i = 0; i < LANES; i++)
            sources[i] = lines_of_word(&from, pairs, word + i);
        for (int64_t i = 0; i < (pairs ? 2 * LANES : LANES); i++)
            prefetch_line(&from, (word + LANES) * (pairs ? 2 : 1) + i, 4);
        bool has_all_lines = (word + LANES) * (pairs ? 2 : 1) <= from.count;
        int64_t stride = to.stride / (pairs ? 2 : 1);
        for (int64_t row = 0; row < from.length; row += LANES) {
            uint32_t *target = (uint32_t *)to.data + row * stride + word;
            vec block[LANES];
            if (pairs && has_all_lines && row + LANES <= from.length) {
                UNROLLED for (int i = 0; i < LANES; i++) {
                    block[i] = whole_pairs(sources[i], row);
                }
                write_transposed(target, stride, block, LANES);
                continue;
            }
            for (int i = 0; i < LANES; i++)
                block[i] = words_across(&from, pairs, sources[i], row);
            write_transposed(target, stride, block, from.length - row);
        }
    }
}

void pack_left_columns(matrix to, lines from) {
    if (to.dtype == RILLE_BF16)
        pack_left_columns_as(true, to, from);
    else
        pack_left_columns_as(false, to, from);
}

ALWAYS_INLINE uint32_t *panel_word(panels p, int64_t word, int64_t column) {
    return p.words + (uint64_t)column / TILE_COLUMNS * p.stride + word * TILE_COLUMNS + (uint64_t)column % TILE_COLUMNS;
}

ALWAYS_INLINE void pack_right_rows_as(bool pairs, panels to, lines from, int64_t kept) {
    for (int64_t word = pairs ? kept / 2 : kept; word < words_in(to.dtype, from.count); word++) {
        word_lines source = lines_of_word(&from, pairs, word);
        for (int64_t i = 0; i < (pairs ? 2 : 1); i++)
            prefetch_line(&from, (word + 8) * (pairs ? 2 : 1) + i, 2);
        int64_t column = 0;
        for (; pairs && source.low && source.high && column + TILE_COLUMNS <= from.length; column += TILE_COLUMNS) {
            UNROLLED for (int64_t at = 0; at < TILE_COLUMNS; at += LANES) {
                vec_write(panel_word(to, word, column) + at, whole_pairs(source, column + at));
            }
        }
        for (; !pairs && source.low && from.dtype == RILLE_BF16 && column + LANES <= from.length; column += LANES)
            vec_write(panel_word(to, word, column), vec_load_as(RILLE_BF16, source.low, column, LANES));
        for (; column < from.length; column += LANES)
            vec_write(panel_word(to, word, column), words_across(&from, pairs, source, column));
    }
}

void pack_right_rows(panels to, lines from, int64_t kept) {
    if (to.dtype == RILLE_BF16)
        pack_right_rows_as(true, to, from, kept);
    else
        pack_right_rows_as(false, to, from, kept);
}

// As write_transposed, from a panel's word on. Pairs of bf16 become two rows of an f32 panel.
ALWAYS_INLINE void write_words(uint32_t *to, bool widens, int64_t word, vec block[LANES], int64_t count) {
    if (!widens) {
        write_transposed(to + word * TILE_COLUMNS, TILE_COLUMNS, block, count);
        return;
    }
    vec_transpose(block);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < count) {
            vec_write(to + 2 * (word + i) * TILE_COLUMNS, (vec)((vec_bits)block[i] << 16));
            vec_write(to + (2 * (word + i) + 1) * TILE_COLUMNS, (vec)((vec_bits)block[i] & 0xffff0000));
        }
    }
}

void pack_right_columns(panels to, lines from, int64_t kept) {
    const int64_t words = words_in(from.dtype, from.length), bytes = from.length * dtype_size(from.dtype);
    const bool widens = operand_dtype(from.dtype) != from.dtype;
    for (int64_t column = kept / LANES * LANES; column < from.count; column += LANES) {
        const char *sources[LANES];
        for (int i = 0; i < LANES; i++) {
            sources[i] = line_at(&from, min_i64(column + i, from.count - 1));
            prefetch_line(&from, column + LANES + i, 2);
        }
        vec block[LANES];
        int64_t word = 0;
        for (; (word + LANES) * 4 <= bytes; word += LANES) {
            UNROLLED for (int i = 0; i < LANES; i++) {
                block[i] = vec_read(sources[i] + word * 4);
            }
            write_words(panel_word(to, 0, column), widens, word, block, LANES);
        }
        if (word < words) {
            UNROLLED for (int i = 0; i < LANES; i++) {
                block[i] = vec_read_bytes(sources[i] + word * 4, bytes - word * 4);
            }
            write_words(panel_word(to, 0, column), widens, word, block, words - word);
        }
    }
}
